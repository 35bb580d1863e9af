"""An object in a child process, so that work which hangs or crashes can be killed without harming the parent."""

import asyncio
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, Protocol

from baton.errors import one_line
from baton.runtime import reaper
from baton.runtime.limits import timeouts
from baton.runtime.user_code import ending_forks

ResultTest = Callable[[Any], bool]


class WorkerLost(Exception):
    """The worker process died or timed out. It has already been killed and reaped."""


class WorkerTimedOut(WorkerLost):
    """The worker process was killed because a call took too long."""


class WorkerRaised(Exception):
    """A method called in the worker process raised an exception. The process is still running."""


class WorkerProcess:
    """A child process that runs an instance of `module:Class`.

    Only one thread at a time may use `call`, but any thread may use `kill`.

    A worker for a user's code is given an `environment` in place of this process's. Whatever such a worker starts is
    killed with it.
    """

    def __init__(self, target: str, environment: Mapping[str, str] | None = None) -> None:
        self._mark: str | None = None
        if environment is not None:
            self._mark = reaper.new_mark()
            environment = {**environment, self._mark: "1"}
        self._killing = threading.Lock()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, target, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=self._mark is not None,
            )
        self._connection = Connection(ours.detach())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *args: Any, timeout: float, fd: int | None = None) -> Any:
        """Calls a method in the child process. If `fd` is given, the method gets a copy of it, and must close that."""
        try:
            self._connection.send((method, args, fd is not None))
            if fd is not None:
                with _socket_of(self._connection) as ours:
                    socket.send_fds(ours, [b"."], [fd])
            if not self._connection.poll(timeout):
                self.kill()
                raise WorkerTimedOut(f"did not finish `{method}` within {timeout:g} s")
            result, failure = self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            raise WorkerLost(f"exited with status {self._process.returncode} during `{method}`") from None
        if failure is not None:
            raise WorkerRaised(failure)
        return result

    def kill(self) -> None:
        with self._killing:
            # Once the process has been waited for, its id may be another's.
            if self._mark is not None and self._process.returncode is None:
                reaper.kill_with_descendants(self._process.pid, self._mark)
            self._process.kill()
            self._process.wait(timeout=60)
        assert self._process.stdin is not None
        self._process.stdin.close()


class Worker(Protocol):
    """What a pool needs of a worker: calls with a deadline, and a way to end it."""

    def call(self, method: str, *args: Any, timeout: float) -> Any: ...

    def kill(self) -> None: ...


class WorkerPool:
    """Up to `size` workers that each take one call at a time. Any thread's event loop may call.

    A worker starts on first use and runs its `load(*settings)` method. A dead worker is replaced at the next call.
    """

    def __init__(self, create: Callable[[], Worker], size: int, *settings: Any) -> None:
        self._create = create
        self._settings = settings
        self._workers: set[Worker] = set()
        self._idle: list[Worker] = []
        self._threads = ThreadPoolExecutor(size, "baton-worker")

    async def start_one(self) -> Any:
        """Starts a worker and returns the result of its `load`. A failed start raises ValueError."""
        worker, loaded = await asyncio.wrap_future(self._threads.submit(self._start))
        self._idle.append(worker)
        return loaded

    async def call(self, method: str, *args: Any, seconds: float, replace_if: ResultTest | None = None) -> Any:
        """`replace_if` tells from the result whether the call left work behind, which then ends with its worker."""
        return await asyncio.wrap_future(self._threads.submit(self._call, method, args, seconds, replace_if))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers):
            self._discard(worker)

    def _start(self) -> tuple[Worker, Any]:
        worker = self._create()
        self._workers.add(worker)
        try:
            return worker, worker.call("load", *self._settings, timeout=timeouts().startup)
        except (WorkerLost, WorkerRaised) as error:
            self._discard(worker)
            raise ValueError(str(error)) from None

    def _call(self, method: str, args: tuple[Any, ...], seconds: float, replace_if: ResultTest | None) -> Any:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker, _ = self._start()
        try:
            result = worker.call(method, *args, timeout=seconds)
        except BaseException:
            self._discard(worker)
            raise
        if replace_if is not None and replace_if(result):
            self._discard(worker)
        else:
            self._idle.append(worker)
        return result

    def _discard(self, worker: Worker) -> None:
        self._workers.discard(worker)
        worker.kill()


def _socket_of(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))


def _exit_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(0)


def _serve(target: str, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and then ends its workers.
    threading.Thread(target=_exit_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # No child gets the connection. It could write to it, or hold it open and so hide this process's death.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    instance = pkgutil.resolve_name(target)()
    while True:
        try:
            method, args, has_fd = connection.recv()
            if has_fd:
                with _socket_of(connection) as theirs:
                    args = (*socket.recv_fds(theirs, 1, 1)[1], *args)
        except (EOFError, OSError):
            os._exit(0)
        try:
            with ending_forks():
                result = getattr(instance, method)(*args)
            connection.send((result, None))
        except Exception as error:
            connection.send((None, one_line(error)))


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
