"""The first process of a sandbox. It runs commands for the run, and ends the sandbox when a limit is passed.

The kernel kills every process of the sandbox when this one exits, which it does once its input closes. They cannot
signal it or look into it. It runs on the sandbox's own Python, so it needs only the standard library of 3.8.

A frame is two lengths, a JSON message and bytes. The run sends:

    run      with the command's input; `done` answers, with its two outputs
    listen   for connections to forward; `done` answers, with the port
    data     bytes for a forwarded connection, or none to close it

The keeper also sends `ready`, `connected`, `data`, and `ended` with the cause.
"""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import itertools
import json
import os
import resource
import signal
import struct
import subprocess
import sys
from pathlib import Path
from typing import IO, Any

HEADER = struct.Struct("!II")
CHUNK_BYTES = 1 << 16
OMISSION = b"\n[...]\n"

_MEGABYTE = 1 << 20
_WATCH_SECONDS = 0.05
_MAX_CONNECTIONS = 64
_INODE_BYTES = 1024  # About what the kernel holds for an empty file.
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4


def frame(message: dict[str, Any], payload: bytes = b"") -> bytes:
    encoded = json.dumps(message).encode()
    return HEADER.pack(len(encoded), len(payload)) + encoded + payload


async def read_frame(reader: asyncio.StreamReader) -> tuple[dict[str, Any], bytes]:
    message_bytes, payload_bytes = HEADER.unpack(await reader.readexactly(HEADER.size))
    message = json.loads(await reader.readexactly(message_bytes))
    return message, await reader.readexactly(payload_bytes)


class Output:
    """Reads a pipe, and keeps its beginning and its end: at most `limit` bytes together."""

    def __init__(self, pipe: IO[bytes], limit: int) -> None:
        self.is_truncated = False
        self._pipe = pipe
        self._limit = limit
        self._kept = bytearray()
        self._loop = asyncio.get_running_loop()
        os.set_blocking(pipe.fileno(), False)
        self._loop.add_reader(pipe, self._read)

    def take(self) -> bytes:
        """Returns what has been written so far. What a background process writes later is read and dropped."""
        for _ in range(_MEGABYTE // CHUNK_BYTES):  # A pipe holds no more than this.
            if not self._read():
                break
        self._trim()
        kept = bytes(self._kept)
        middle = self._limit // 2
        self._limit = 0
        self._kept.clear()
        return kept[:middle] + OMISSION + kept[middle:] if self.is_truncated else kept

    def close(self) -> None:
        if not self._pipe.closed:
            self._loop.remove_reader(self._pipe)
            self._pipe.close()

    def _read(self) -> bool:
        if self._pipe.closed:
            return False
        try:
            data = os.read(self._pipe.fileno(), CHUNK_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self.close()
        self._kept += data
        if len(self._kept) > 2 * self._limit:
            self._trim()
        return bool(data)

    def _trim(self) -> None:
        excess = len(self._kept) - self._limit
        if excess > 0:
            middle = self._limit // 2
            del self._kept[middle : middle + excess]
            self.is_truncated = True


def exceeded_limit(settings: dict[str, Any]) -> str | None:
    """Names the limit that the sandbox is past, if any."""
    processes = [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]  # noqa: PTH208
    statuses = {pid: _status(pid) for pid in processes}
    if sum(status.get("Threads", 0) for status in statuses.values()) > settings["processes"]:
        return f"it used more than {settings['processes']} processes and threads (sandbox.processes)"
    resident = {pid: status.get("RssAnon", 0) + status.get("RssShmem", 0) for pid, status in statuses.items()}
    kilobytes = settings["memory_megabytes"] * 1024
    # Forked processes share pages. Counting each page once is slow, so that is done only when it matters.
    if sum(resident.values()) > kilobytes and sum(_own_share(pid, resident[pid]) for pid in processes) > kilobytes:
        return f"it used more than {settings['memory_megabytes']} MB of memory (sandbox.memory_megabytes)"
    used_bytes = 0
    for folder in settings["writable"]:
        usage = os.statvfs(folder)
        used_bytes += (usage.f_blocks - usage.f_bfree) * usage.f_frsize
        used_bytes += (usage.f_files - usage.f_ffree) * _INODE_BYTES
    if used_bytes >= settings["disk_megabytes"] * _MEGABYTE:
        return f"it wrote more than {settings['disk_megabytes']} MB of files (sandbox.disk_megabytes)"
    return None


def _status(pid: str) -> dict[str, int]:
    status = _numbers(f"/proc/{pid}/status")
    if "RssAnon" not in status and status.get("Threads", 0) > 1:  # Its first thread has ended, and others go on.
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                status.update(_numbers(f"{thread}/status"))
    return status


def _own_share(pid: str, resident: int) -> int:
    shares = _numbers(f"/proc/{pid}/smaps_rollup")
    return shares["Pss_Anon"] + shares["Pss_Shmem"] if "Pss_Anon" in shares else resident


def _numbers(path: str) -> dict[str, int]:
    try:
        lines = Path(path).read_bytes().split(b"\n")
    except OSError:  # The process has ended.
        return {}
    rows = [line.split() for line in lines if line.startswith((b"Threads:", b"Rss", b"Pss_"))]
    return {row[0].rstrip(b":").decode(): int(row[1]) for row in rows}


class Keeper:
    """Serves the run's frames."""

    def __init__(self, settings: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        self._settings = settings
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._sending = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._has_processes = asyncio.Event()
        self._connections: dict[int, asyncio.StreamWriter] = {}
        self._connection_numbers = itertools.count()
        self._connection_slots = asyncio.Semaphore(_MAX_CONNECTIONS)

    async def serve(self, reader: asyncio.StreamReader) -> None:
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        self._loop.call_later(self._settings["lifetime_seconds"], os._exit, 1)
        self._spawn(self._watch())
        await self._send({"kind": "ready"})
        while True:
            message, payload = await read_frame(reader)
            if message["kind"] == "run":
                self._spawn(self._run(message, payload))
            elif message["kind"] == "listen":
                await self._listen(message)
            elif message["connection"] in self._connections:
                await pass_on(payload, self._connections[message["connection"]])

    def _spawn(self, work: Any) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if task.exception() is not None:  # Without its watch, the sandbox would have no limits.
            print(repr(task.exception()), file=sys.stderr, flush=True)
            os._exit(1)

    async def _send(self, message: dict[str, Any], payload: bytes = b"") -> None:
        async with self._sending:
            self._writer.write(frame(message, payload))
            await self._writer.drain()

    async def _run(self, request: dict[str, Any], input: bytes) -> None:
        done = {"kind": "done", "id": request["id"], "timed_out": False, "truncated": False, "stdout_bytes": 0}
        try:
            process = subprocess.Popen(  # noqa: ASYNC220
                request["words"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**os.environ, **request["env"]},
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            await self._check_limits()
            await self._send({**done, "status": 127}, str(error).encode(errors="replace"))
            return
        assert process.stdin and process.stdout and process.stderr
        process.returncode = 0  # `_reap` waits for it, so `subprocess` must not.
        status = self._exits[process.pid] = self._loop.create_future()
        self._has_processes.set()
        outputs = [Output(pipe, request["output_bytes"]) for pipe in (process.stdout, process.stderr)]
        feeder, _ = await self._loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        feeder.write(input)
        feeder.write_eof()
        await asyncio.wait([status], timeout=request["seconds"])
        if not status.done():
            done["timed_out"] = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        done["status"] = await status
        await self._check_limits()
        stdout, stderr = (output.take() for output in outputs)
        done["truncated"] = any(output.is_truncated for output in outputs)
        done["stdout_bytes"] = len(stdout)
        await self._send(done, stdout + stderr)

    def _reap(self) -> None:
        """Waits for the commands that have ended, and for the orphans, whose parent this process becomes."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                self._has_processes.clear()
                return
            if not pid:
                return
            if pid in self._exits:
                self._exits.pop(pid).set_result(os.WEXITSTATUS(status) or -os.WTERMSIG(status))

    async def _watch(self) -> None:
        while True:
            await self._has_processes.wait()
            await asyncio.sleep(_WATCH_SECONDS)
            await self._check_limits()

    async def _check_limits(self) -> None:
        cause = exceeded_limit(self._settings)
        if cause is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)
            await self._send({"kind": "ended", "cause": cause})
            os._exit(1)

    async def _listen(self, request: dict[str, Any]) -> None:
        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            number = next(self._connection_numbers)
            data = {"kind": "data", "connection": number}
            async with self._connection_slots:
                self._connections[number] = writer
                await self._send({"kind": "connected", "connection": number, "port": request["port"]})
                with contextlib.suppress(OSError):
                    while chunk := await reader.read(CHUNK_BYTES):
                        await self._send(data, chunk)
                await self._send(data)
                self._connections.pop(number).close()

        server = await asyncio.start_server(relay, "127.0.0.1", 0)
        await self._send({"kind": "done", "id": request["id"], "port": server.sockets[0].getsockname()[1]})


async def pass_on(payload: bytes, connection: asyncio.StreamWriter) -> None:
    """Writes the bytes of a `data` frame to a connection, or closes it if there are none."""
    if not payload:
        connection.close()
    elif not connection.is_closing():
        connection.write(payload)
        with contextlib.suppress(OSError):
            await connection.drain()


def _confine_self(settings: dict[str, Any]) -> None:
    """Commands inherit the user and the limits that are set here."""
    if os.getpid() != 1:
        sys.exit("the keeper must be the first process of a PID namespace")
    # If the machine runs out of memory all the same, the kernel picks these processes first.
    Path("/proc/self/oom_score_adj").write_text("1000")
    if os.getuid() == 0:
        user = settings["user"]
        for folder in settings["writable"]:
            os.chown(folder, user, user)
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if settings["process_rlimit"]:
        resource.setrlimit(resource.RLIMIT_NPROC, (settings["process_rlimit"],) * 2)
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # A change of user has cleared this.
    # The first process gets only the signals for which it has a handler, and Python has one for this.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for path in settings["mounts"]:
        if not os.access(path, os.R_OK):
            sys.exit(f"sandbox.mounts: only its owner may read {path}; let others read it, with chmod -R o+rX")


async def main(settings: dict[str, Any]) -> None:
    _confine_self(settings)
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    transport, protocol = await loop.connect_write_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdout)
    with contextlib.suppress(asyncio.IncompleteReadError):
        await Keeper(settings, asyncio.StreamWriter(transport, protocol, None, loop)).serve(reader)
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(json.loads(sys.argv[1])))
