"""A Python that has imported libraries, and forks to run commands. `tests.support.forks` starts and uses it.

It imports nothing of Baton's, so each command reads its own settings and can be hooked.
"""

import _posixsubprocess
import ctypes
import fcntl
import gc
import importlib
import importlib.machinery
import importlib.util
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
import types
from pathlib import Path

# In a command's environment, this names the server that it is forked from. With "none" it starts afresh.
CHOICE = "TESTS_FORK_FROM"
ROOM = 1 << 16  # For a command's arguments, and again for its environment.

_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)
_real_fork_exec = _posixsubprocess.fork_exec
_lock = threading.RLock()


def extended(server, modules, env):
    """A fork of `server` that has imported these modules too, with these variables set."""
    ours, theirs = socket_pair()
    with theirs:
        socket.send_fds(server, [pickle.dumps({"modules": modules, "env": env})], [theirs.fileno()])
    assert ours.recv(64), f"the fork server died while it imported {modules}"
    return ours


def redirect(choose):
    """From now on, `python -m` and `python -c` are forked by the server that `choose(words, env)` gives, if any."""

    def fork_exec(*arguments):
        argv, _, _, kept, cwd, env, stdin, _, _, stdout, _, stderr, _, error_pipe, _, new_session = arguments[:16]
        argv = [os.fsdecode(each) for each in argv]
        env = dict(os.environ if env is None else (os.fsdecode(each).split("=", 1) for each in env))
        words = argv[1:]
        while words and words[0] in ("-B", "-P", "-u"):
            words = words[1:]
        is_python = argv[0] == sys.executable and words[:1] in (["-m"], ["-c"])
        if not is_python or env.get(CHOICE) == "none" or any(map(callable, arguments)):
            return _real_fork_exec(*arguments)
        fds = {number: number if fd == -1 else fd for number, fd in enumerate([stdin, stdout, stderr])}
        fds |= {fd: fd for fd in kept if fd != error_pipe}
        request = {"argv": argv, "words": words, "env": env, "fds": list(fds), "new_session": new_session}
        request["cwd"] = Path(os.fsdecode(cwd or ".")).absolute()
        with _lock:
            if not (server := choose(words, env)):
                return _real_fork_exec(*arguments)
            # The server descends from us and orphans the command. We adopt it, so it can be waited for as a child.
            _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(server, [pickle.dumps(request)], list(fds.values()))
                return int(server.recv(64))
            finally:
                _libc.prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    subprocess._fork_exec = _posixsubprocess.fork_exec = fork_exec


def socket_pair():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _serve(connection):
    """Ends when its client does. It returns only in a new command's process, with the request."""
    while True:
        message, fds, _, _ = socket.recv_fds(connection, 3 * ROOM, 64)
        if not message:
            os._exit(0)
        request = pickle.loads(message)
        if "modules" in request:
            if os.fork() == 0:
                connection.close()
                connection = socket.socket(fileno=fds.pop())
                _import(request["modules"], request["env"])
                connection.send(b"ready")
        elif (pid := _fork_an_orphan()) != 0:
            connection.send(b"%d" % pid)
        else:
            connection.close()
            if request["new_session"]:
                os.setsid()
            # The command gets a server of its own, so that what it starts descends from it.
            ours, connection = socket_pair()
            if os.fork() != 0:
                connection.close()
                return request, fds, ours
            ours.close()
        for fd in fds:
            os.close(fd)


def _import(modules, env):
    os.environ.update(env)
    gc.disable()
    for name in modules:
        try:
            importlib.import_module(name)
        except ImportError as error:  # It costs only time: a command that needs the module imports it.
            print(f"the fork server lacks {name}: {error}", file=sys.stderr)
    if "setproctitle" in sys.modules:  # It finds the arguments through the environment, which commands replace.
        sys.modules["setproctitle"].getproctitle()
    gc.freeze()  # Or the collector would touch, and so copy, every page in every command.
    gc.enable()


def _fork_an_orphan():
    """As `os.fork`, but the child's parent has ended by the time this returns its id."""
    reading, writing = os.pipe()
    if (middle := os.fork()) == 0:
        if pid := os.fork():
            os.write(writing, b"%d" % pid)
            os._exit(0)
        pid = 0
    else:
        os.waitpid(middle, 0)
        pid = int(os.read(reading, 64))
    os.close(reading)
    os.close(writing)
    return pid


def _take_descriptors(numbers, fds, server):
    """Returns the server's socket, moved out of their way."""
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1) for fd in [*fds, server.fileno()]]
    server.close()
    for fd in fds:
        os.close(fd)
    for number, fd in zip(numbers, moved, strict=False):
        os.dup2(fd, number)
        os.close(fd)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", 1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    return socket.socket(fileno=moved[-1])


def _take_identity(argv, env):
    """Also in /proc, where Baton's reaper and the tests look for processes."""
    os.environ.clear()
    _libc.clearenv()
    os.environ.update(env)
    bounds = [int(each) for each in Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:49]]
    for (start, end), strings in ((bounds[:2], argv), (bounds[2:], map("=".join, env.items()))):
        text = os.fsencode("\0".join(strings))[: end - start - 2]
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def _run(request, fds, server):
    server = _take_descriptors(request["fds"], fds, server)
    _take_identity(request["argv"], request["env"])
    redirect(lambda *_: server)
    os.chdir(request["cwd"])
    paths = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    sys.path[:0] = [str(request["cwd"])] * ("-P" not in request["argv"]) + paths
    if hooks := importlib.machinery.PathFinder.find_spec("sitecustomize", paths):
        hooks.loader.exec_module(importlib.util.module_from_spec(hooks))
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    flag, target, *arguments = request["words"]
    sys.argv = [flag, *arguments]
    if flag == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(target, vars(main))


if __name__ == "__main__":
    _this = sys.modules["__main__"]  # It must outlive a command that takes its place.
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
