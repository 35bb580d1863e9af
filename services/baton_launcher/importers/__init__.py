"""`baton import-config`: another framework's settings as a Baton config with the same meaning."""

from collections.abc import Sequence
from pathlib import Path

from baton_launcher.importers import easyr1, verl
from baton_launcher.importers.conversion import Conversion


def convert(arguments: Sequence[str]) -> Conversion:
    """The first argument may be a file: EasyR1's YAML, or a shell script that starts verl. The rest are overrides."""
    path = Path(arguments[0])
    if "=" in arguments[0] and not path.is_file():
        conversion = verl.read(None, arguments)
    else:
        conversion = (easyr1 if path.suffix.lower() in (".yaml", ".yml") else verl).read(path, arguments[1:])
    try:
        conversion.run()
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        conversion.refusals = conversion.refusals or [f"a value has the wrong type: {error}"]
    return conversion
