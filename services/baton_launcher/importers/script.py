"""Finds the commands that a launch script starts, by having bash run it with stand-ins for its programs.

This keeps an ordinary script from starting or changing anything. It is no sandbox: a script can still name a program
by its full path, or redirect output to a new file.
"""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from baton.runtime.access import environment_without_keys
from baton.runtime.text import read_text

# A stand-in prints this mark and its name, so that a value which depends on its output can be told from others.
UNKNOWN = "\N{REPLACEMENT CHARACTER}"
SECONDS = 20

_HARMLESS_TOOLS = (
    "bash basename bc cat cut date dirname expr grep head id ls nproc paste readlink realpath seq tail tr uname wc"
)
# Any other missing program gets the stand-in too. These are also files, for `exec` and `command -v` to find.
_STAND_INS = "conda env hf huggingface-cli mkdir nohup nvidia-smi python python3 ray srun tee torchrun uv"
_ERROR_BYTES = 4096


@dataclass(frozen=True)
class Command:
    """One call of a stand-in."""

    words: list[str]
    is_output_read: bool


@dataclass(frozen=True)
class ScriptRun:
    """What a script tried to start. `failure` is what bash said last, if the script ended with an error."""

    commands: list[Command]
    failure: str | None


def run_script(path: Path, arguments: list[str], seconds: float = SECONDS, output_lines: int = 1) -> ScriptRun:
    """Where the script reads a stand-in's output, it gets `output_lines` lines."""
    with tempfile.TemporaryDirectory(prefix="baton-import-") as name:
        folder = Path(name).resolve()
        for part in ("tools", "records", "work"):
            (folder / part).mkdir()
        _provide_tools(folder)
        script = _with_plain_lines(path, folder)
        status = _run_bash(script, arguments, folder, _environment(folder, output_lines), seconds)
        commands = [_read_record(record, folder) for record in sorted((folder / "records").iterdir())]
        return ScriptRun(commands, _last_error(folder / "errors", status) if status else None)


def _provide_tools(folder: Path) -> None:
    package = resources.files(__package__)
    bash = shutil.which("bash")
    if bash is None:
        raise ValueError("bash is not installed; give the script's settings as key=value")
    for name in ("prelude.sh", "source.sh"):
        (folder / name).write_bytes(package.joinpath(name).read_bytes())
    stand_in = folder / "stand_in.sh"
    stand_in.write_bytes(f"#!{bash}\n".encode() + package.joinpath("stand_in.sh").read_bytes())
    stand_in.chmod(0o700)
    for name in _STAND_INS.split():
        (folder / "tools" / name).symlink_to(stand_in)
    for name in _HARMLESS_TOOLS.split():
        program = shutil.which(name)
        if program is not None:
            (folder / "tools" / name).symlink_to(program)


def _with_plain_lines(path: Path, folder: Path) -> Path:
    """bash cannot run a script with Windows's line ends or a byte order mark, so such a script runs as a copy."""
    plain = read_text(path).replace("\r\n", "\n").encode()
    if plain == path.read_bytes():
        return path.absolute()
    copy = folder / "script.sh"
    copy.write_bytes(plain)
    return copy


def _run_bash(script: Path, arguments: list[str], folder: Path, env: dict[str, str], seconds: float) -> int:
    """Returns bash's exit status once all that it started has ended, in the background too."""
    # Each of the script's processes inherits the writing end, so the pipe closes when the last one ends.
    reading_end, writing_end = os.pipe()
    with os.fdopen(reading_end, "rb") as all_ended, (folder / "errors").open("wb") as errors:
        try:
            bash = subprocess.Popen(
                [folder / "tools" / "bash", script, *arguments],
                cwd=folder / "work",
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                pass_fds=[writing_end],
                start_new_session=True,
            )
        finally:
            os.close(writing_end)
        try:
            has_ended, _, _ = select.select([all_ended], [], [], seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)
            status = bash.wait()
    if not has_ended:
        raise ValueError(f"the script did not end within {seconds:g} s; it may wait for a program that was not run")
    return status


def _environment(folder: Path, output_lines: int) -> dict[str, str]:
    """The user's variables are kept, since scripts take their defaults from them. Exported functions are not."""
    inherited = {name: value for name, value in environment_without_keys().items() if not name.startswith("BASH_")}
    return inherited | {
        "PATH": str(folder / "tools"),
        "BASH_ENV": str(folder / "prelude.sh"),
        "BATON_IMPORT_FOLDER": str(folder),
        "BATON_IMPORT_MARK": UNKNOWN,
        "BATON_IMPORT_LINES": str(output_lines),
        "BATON_IMPORT_USERS_FOLDER": str(Path.cwd()),
        "BATON_IMPORT_MKDIR": shutil.which("mkdir") or "",
        "BATON_IMPORT_NVIDIA_SMI": shutil.which("nvidia-smi") or "",
    }


def _read_record(record: Path, folder: Path) -> Command:
    """A path that the script built on its working folder is put into the folder that the user is in."""
    text = os.fsdecode(record.read_bytes()).replace(str(folder / "work"), str(Path.cwd()))
    output, *words = text.removesuffix("\0").split("\0")
    return Command(words, is_output_read=output == "read")


def _last_error(errors: Path, status: int) -> str:
    with errors.open("rb") as file:
        file.seek(max(errors.stat().st_size - _ERROR_BYTES, 0))
        lines = file.read().decode(errors="replace").splitlines()
    # Under `set -x`, bash also writes each command there, after a plus sign.
    messages = [line for line in lines if line.strip() and not line.startswith("+")]
    return messages[-1] if messages else f"exit status {status}"
