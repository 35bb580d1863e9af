"""How a `baton` process starts and ends: logs, signals, one-line errors, and no process left behind."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, NoReturn

from baton.errors import printable
from baton.runtime import access
from baton.runtime.limits import limits, timeouts
from baton.runtime.reaper import reap_descendants_on_exit

_DESCRIPTORS = 1 << 17
# One request to stop may arrive twice: `timeout`, for one, signals its child and then the child's group.
_ECHO_SECONDS = 1


def run(
    work: Coroutine[Any, Any, None],
    *,
    spawns: bool = False,
    service: bool = True,
    new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop,
) -> None:
    """SIGINT, SIGTERM or SIGHUP cancels `work`, which may clean up. A later SIGINT or SIGTERM ends the process at once.

    A stopped service exits with 0, and any other stopped command with 128 plus the signal's number.
    """
    try:
        timeouts()
        limits()
        level = _log_level(service)
    except ValueError:
        work.close()
        raise
    # Skipping unused log fields speeds up per-request logging. `logProcesses` stays on, since libraries print the pid.
    logging.logThreads = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_LineFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    for package in ("baton", "baton_balancer", "baton_coordinator", "baton_launcher", "baton_rollout", "baton_trainer"):
        logging.getLogger(package).setLevel(level)
    _allow_many_connections()
    if spawns:
        reap_descendants_on_exit()
    loop = new_loop()
    task = loop.create_task(work)
    stopping = _Stopping(lambda: loop.call_soon_threadsafe(task.cancel))
    # This no-op handler installs asyncio's wake-up pipe, so a signal on another thread still wakes the loop.
    loop.add_signal_handler(signal.SIGWINCH, lambda: None)
    try:
        loop.run_until_complete(task)
    except asyncio.CancelledError:
        if stopping.number is None:
            raise
        exit_now(0 if service else 128 + stopping.number)


class _Stopping:
    """Handles the signals that ask this process to stop."""

    def __init__(self, cancel: Callable[[], object]) -> None:
        self.number: int | None = None  # This is the first signal that came.
        self._cancel = cancel
        self._began = 0.0
        self._terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under `nohup` it stays ignored.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, self._handle)
        # A process that a Ray worker starts inherits them as blocked.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM, signal.SIGHUP])

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGHUP:
            self._leave_closed_terminal()
        if self.number is None:
            self.number = number
            self._began = time.monotonic()
            self._cancel()
        elif number != signal.SIGHUP and time.monotonic() - self._began > _ECHO_SECONDS:
            exit_now(128 + number)

    def _leave_closed_terminal(self) -> None:
        """Every write to a closed terminal raises, which would end the clean-up."""
        for descriptor in self._terminals:
            if not os.isatty(descriptor):
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), descriptor)


def own_environment() -> dict[str, str]:
    """Returns the `BATON_` variables, which a Ray worker does not inherit."""
    environment = access.environment_with_keys()
    return {name: value for name, value in environment.items() if name.startswith("BATON_") and "_OWNER_" not in name}


class _LineFormatter(logging.Formatter):
    """Escapes control characters, and starts each line of a message with the time and the level."""

    def formatException(self, ei: Any) -> str:
        return printable(super().formatException(ei))

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record)).replace("\n", f"\n{record.asctime} {record.levelname} ")


def _log_level(service: bool) -> str:
    level = os.environ.get("BATON_LOG_LEVEL", "").upper() or ("INFO" if service else "WARNING")
    if level not in logging.getLevelNamesMapping():
        raise ValueError(f"BATON_LOG_LEVEL must be debug, info, warning or error, not {level.lower()!r}")
    return level


def _allow_many_connections() -> None:
    """Each open request needs a file descriptor, and the default limit is often only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


def exit_now(status: int) -> NoReturn:
    """Exits without waiting for threads, since one may be stuck in a load or a dead collective."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
