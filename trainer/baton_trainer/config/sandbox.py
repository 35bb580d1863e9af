"""The settings of the sandbox in which a model's code runs."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from baton_trainer.config.section import ONE_OR_MANY, Section, builtin_or_file
from baton_trainer.parts import SANDBOXES


def _shown(path: Path) -> Path:
    path = path.expanduser().absolute()
    if not path.exists():
        raise ValueError(f"there is no {path}")
    if path.resolve() == Path("/"):
        raise ValueError("/ would show the whole machine; name the folders that are needed")
    return path


class SandboxConfig(Section):
    """Where a model's code runs, and the limits of each [sandbox](sandbox.md)."""

    function: Annotated[str, builtin_or_file(*SANDBOXES)] = "bubblewrap"
    """`bubblewrap`, `docker` or `file.py:Class`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """The provider's own settings."""
    mounts: Annotated[list[Annotated[Path, AfterValidator(_shown)]], ONE_OR_MANY] = Field(default_factory=list)
    """Files and folders of this machine that it shows, read-only, at the same paths."""
    memory_megabytes: PositiveInt = 2048
    """For all its processes together."""
    disk_megabytes: PositiveInt = 1024
    """For all its files together. They are held in memory."""
    processes: PositiveInt = 512
    """Processes and threads at once."""
    command_timeout: PositiveFloat = 60
    """Seconds for a command that is given no limit of its own."""
    output_megabytes: Annotated[float, Field(gt=0, le=1024)] = 4
    """For each output of a command, and for a file that is read. A longer output loses its middle."""
