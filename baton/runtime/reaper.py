"""Kills a process's descendants after it exits, for whatever reason.

vLLM and Ray start processes that survive their parent's SIGKILL. Descendants are recognised by an
environment variable that they inherit, since their parent links are gone by then. This file also runs
as a script, and imports nothing of Baton's so that it stays small.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
import uuid

import psutil

_GRACE_SECONDS = 5


def new_mark() -> str:
    """Returns the name of an environment variable by which one process's descendants can be found."""
    return f"BATON_OWNER_{uuid.uuid4().hex}"


@functools.cache
def reap_descendants_on_exit() -> "subprocess.Popen[bytes]":
    """Starts a watcher that, when this process exits, kills the descendants started after this call."""
    mark = new_mark()
    reaper = subprocess.Popen(
        [sys.executable, "-P", __file__, mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.environ[mark] = "1"
    # Without this, setproctitle erases the environment variable that the reaper uses to find child processes.
    os.environ["SPT_NOENV"] = "1"
    return reaper


def kill_with_descendants(pid: int, mark: str) -> None:
    """Kills a child that leads a process group and has not been waited for, and all that it started.

    A descendant may leave the group, lose its parent or clear its environment, so it is looked for in all three ways.
    """
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGSTOP)  # This keeps the parent links as they are while they are read.
    survivors = []
    with contextlib.suppress(psutil.Error):
        survivors = psutil.Process(pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    killed: set[psutil.Process] = set()
    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline:
        found = {*survivors, *_marked(mark)} - killed
        if not found:
            return
        for process in found:
            with contextlib.suppress(psutil.Error):
                process.kill()
        killed |= found


def _marked(mark: str) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ", "cmdline"])
    return [process for process in processes if mark in (process.info["environ"] or ())]


def _is_tracker(process: psutil.Process) -> bool:
    """Python's resource tracker is killed last, since it removes the other processes' shared-memory files."""
    return "multiprocessing.resource_tracker" in " ".join(process.info["cmdline"] or ())


def _reap(mark: str) -> None:
    # A signal to all of a run's processes must leave this one to clean up after the others.
    for ignored in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    sys.stdin.buffer.read()  # This blocks until the parent exits and its end of the pipe closes.
    for number, spare_tracker in ((signal.SIGTERM, True), (signal.SIGKILL, True), (signal.SIGKILL, False)):
        deadline = time.monotonic() + _GRACE_SECONDS
        signalled = set[psutil.Process]()
        while time.monotonic() < deadline:
            survivors = _marked(mark)
            if not survivors:
                break
            for process in set(survivors) - signalled:
                with contextlib.suppress(psutil.Error):
                    if not (spare_tracker and _is_tracker(process)):
                        process.send_signal(number)
            signalled.update(survivors)
            time.sleep(0.1)


if __name__ == "__main__":
    _reap(sys.argv[1])
