"""The interface of a sandbox. A provider implements `start`, `execute` and `close`, and gets the rest."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from baton_trainer.config import Arguments, SandboxConfig

FOLDER = "/workspace"  # The private folder, in which every command starts.
MEGABYTE = 1 << 20
_FILE_SECONDS = 60
# Whatever is at the path is removed first, since it may be a link that leads elsewhere.
_WRITE = 'mkdir -p -- "$(dirname -- "$1")" && rm -rf -- "$1" && cat > "$1"'


class SandboxUnavailable(Exception):
    """No sandbox could be started. The message names the cause and the fix."""


class SandboxEnded(Exception):
    """The code inside passed a limit or broke the sandbox, which then ended with all its processes."""


@dataclass(frozen=True)
class Command:
    """One program to run. No shell reads its words."""

    words: Sequence[str]
    input: bytes
    env: Mapping[str, str]  # These variables are added to the sandbox's own.
    seconds: float
    output_bytes: int  # For each of its two outputs.


@dataclass(frozen=True)
class Completed:
    """How a command ended. An output that was too long has lost its middle, and `truncated` is then true."""

    status: int  # A signal gives its negative number.
    stdout_bytes: bytes
    stderr_bytes: bytes
    timed_out: bool = False
    truncated: bool = False

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


@dataclass(frozen=True)
class SandboxSpec:
    """All that a provider is told."""

    config: SandboxConfig = field(default_factory=SandboxConfig)
    # The run's folder, data and keys. They must stay out of sight, even below a folder that the sandbox shows.
    hidden: tuple[Path, ...] = ()
    # The sandbox must end by itself after this long, since a run that is killed cannot close it.
    lifetime_seconds: float = 3600


class Sandbox(ABC):
    """A private folder on a read-only system, without a network. Its files and processes last until it is closed."""

    Settings: ClassVar[type[Arguments]] = Arguments  # The class that checks `sandbox.arguments`.

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec
        self.config = spec.config
        self.settings: Any = self.Settings.of(spec.config.arguments)

    @abstractmethod
    async def start(self) -> None:
        """Raises SandboxUnavailable if it cannot. `close` is called even then."""

    @abstractmethod
    async def execute(self, command: Command) -> Completed:
        """Returns when the command's first process has ended. Raises SandboxEnded once a limit has been passed."""

    @abstractmethod
    async def close(self) -> None:
        """Ends every process, and removes every file."""

    async def forward(self, port: int) -> int:
        """Lets the sandbox reach one port on this machine's loopback, and returns that port's number inside."""
        raise SandboxUnavailable(f"{type(self).__name__} has no `forward`, so an agent inside cannot reach the policy")

    async def run(
        self,
        command: str | Sequence[str],
        *,
        input: str | bytes = b"",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Completed:
        """Runs a list of words as a program, or a text with bash. At its timeout, its process group is killed."""
        words = ["bash", "-c", command] if isinstance(command, str) else command
        seconds = timeout or self.config.command_timeout
        output_bytes = int(self.config.output_megabytes * MEGABYTE)
        return await self.execute(Command(words, _as_bytes(input), env or {}, seconds, output_bytes))

    async def read(self, path: str) -> bytes:
        """Returns a file's content, or raises OSError. A file may be as large as a command's output."""
        done = await self.run(["cat", "--", path], timeout=_FILE_SECONDS)
        if done.truncated:
            raise OSError(f"{path} is larger than sandbox.output_megabytes ({self.config.output_megabytes:g})")
        if done.status:
            raise OSError(f"cannot read {path}: {done.stderr.strip()}")
        return done.stdout_bytes

    async def write(self, path: str, content: str | bytes) -> None:
        """Replaces whatever is at the path, and makes its folders. Raises OSError if it cannot."""
        done = await self.run(["sh", "-c", _WRITE, "sh", path], input=content, timeout=_FILE_SECONDS)
        if done.status:
            raise OSError(f"cannot write {path}: {done.stderr.strip()}")

    async def end_processes(self) -> None:
        """Kills all that earlier commands left running. The files stay."""
        await self.run(["sh", "-c", "kill -s KILL -- -1"])


def _as_bytes(content: str | bytes) -> bytes:
    return content.encode(errors="replace") if isinstance(content, str) else content
