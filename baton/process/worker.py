"""An object in a child process, for work that may hang or crash: it can be killed, and takes nobody with it."""

import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

from baton.errors import one_line


class WorkerLost(Exception):
    """The process died or missed its deadline. It has been killed and reaped."""


class WorkerRaised(Exception):
    """The method raised. The process lives on."""

    def __init__(self, summary: str, remote_traceback: str) -> None:
        super().__init__(summary)
        self.remote_traceback = remote_traceback


class WorkerProcess:
    """Runs an instance of `module:Class`. One thread calls at a time; any thread may `kill`."""

    def __init__(self, target: str, env: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, target, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(env or {})},
            )
        self._connection = Connection(ours.detach())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *args: Any, timeout: float, fd: int | None = None) -> Any:
        """A duplicate of `fd` becomes the method's first argument, and is the method's to close."""
        try:
            self._connection.send((method, args, fd is not None))
            if fd is not None:
                with _socket_of(self._connection) as ours:
                    socket.send_fds(ours, [b"."], [fd])
            if not self._connection.poll(timeout):
                self.kill()
                raise WorkerLost(f"did not finish `{method}` within {timeout:g} s")
            result, failure = self._connection.recv()
        except (EOFError, OSError):
            self.kill()
            raise WorkerLost(f"exited with status {self._process.returncode} during `{method}`") from None
        if failure:
            raise WorkerRaised(*failure)
        return result

    def kill(self) -> None:
        self._process.kill()
        self._process.wait(timeout=60)
        assert self._process.stdin is not None
        self._process.stdin.close()


def _socket_of(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))


def _exit_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(0)


def _serve(target: str, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent.
    threading.Thread(target=_exit_with_parent, args=(os.dup(0),), daemon=True).start()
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
            connection.send((getattr(instance, method)(*args), None))
        except Exception as error:
            connection.send((None, (one_line(error), traceback.format_exc())))


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
