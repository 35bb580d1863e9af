"""`baton import-config`: another framework's settings as a Baton config with the same meaning."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from baton_launcher.importers import easyr1, verl, verl_script
from baton_launcher.importers.conversion import Conversion


def convert(arguments: Sequence[str], may_run: bool = False) -> Conversion:
    """The first argument may be a file: EasyR1's YAML, or a shell script that starts verl. The rest are overrides."""
    path = Path(arguments[0])
    if "=" in arguments[0] and not path.is_file():
        conversion = verl.read_overrides(arguments)
    elif path.suffix.lower() in (".yaml", ".yml"):
        conversion = easyr1.read(path, arguments[1:])
    elif may_run:
        conversion = verl_script.read_script(path, arguments[1:])
    else:
        command = shlex.join(["baton", "import-config", *arguments, "--run"])
        raise ValueError(
            f"only running {path} tells its settings. If you trust it, use `{command}`: "
            "bash then runs it in an empty folder, with stand-ins for its programs"
        )
    try:
        conversion.run()
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        conversion.refusals = conversion.refusals or [f"a value has the wrong type: {error}"]
    return conversion
