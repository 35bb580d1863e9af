"""The run's side of a sandbox whose first process is the `keeper`."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import json
from abc import abstractmethod
from pathlib import Path
from typing import Any

from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_trainer.rollouts.sandboxes import keeper
from baton_trainer.rollouts.sandboxes.base import (
    FOLDER,
    Command,
    Completed,
    Sandbox,
    SandboxEnded,
    SandboxSpec,
    SandboxUnavailable,
)

USER = 1000
HOME = "/home/sandbox"
WRITABLE = (FOLDER, HOME, "/tmp", "/dev/shm")
# Numerical libraries would start a thread for each core of the machine, and threads count as processes.
VARIABLES = {"HOME": HOME, "USER": "sandbox", "LANG": "C.UTF-8", "TERM": "dumb", "OMP_NUM_THREADS": "1"}
# The kernel's limit is a little above the stated one, so that the keeper sees that one passed.
SPARE_PROCESSES = 8
_ANSWER_SECONDS = 60  # The keeper may be this late with an answer, since a busy machine slows it.
_CLOSE_SECONDS = 5

Frame = tuple[dict[str, Any], bytes]


@dataclasses.dataclass(frozen=True)
class Channel:
    """The keeper's output and input."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    process: asyncio.subprocess.Process | None = None  # The process that holds the sandbox, if this one started it.

    @classmethod
    async def to_command(cls, words: list[str], **options: Any) -> "Channel":
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *words, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True, **options
        )
        assert process.stdout is not None and process.stdin is not None
        return cls(process.stdout, process.stdin, process)

    async def errors(self) -> str:
        """Returns what the process wrote to stderr, once it has closed its output."""
        if self.process is None or self.process.stderr is None:
            return ""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                return (await self.process.stderr.read()).decode(errors="replace").strip()
        return ""

    async def close(self) -> None:
        if not self.writer.is_closing():
            self.writer.transport.abort()
        if self.process is None:
            return
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.process.communicate(), _CLOSE_SECONDS)
        finally:
            if self.process.returncode is None:
                self.process.kill()
                await self.process.wait()


class KeptSandbox(Sandbox):
    """Sends commands to the keeper, and relays the connections that it accepts. A subclass starts the keeper."""

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._channel: Channel | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[Frame | None]] = {}
        self._forwarded_ports: set[int] = set()
        self._connections: dict[int, asyncio.StreamWriter] = {}
        self._why_ended: str | None = None

    @abstractmethod
    async def open_channel(self) -> Channel:
        """Runs `keeper_command` in a new sandbox."""

    def explain(self, errors: str) -> str:
        """Returns the cause and the fix, given what a start that failed wrote to stderr."""
        return errors

    def keeper_command(self, python: str, has_own_user_namespace: bool) -> list[str]:
        """The keeper's source is the first line of its input, so the sandbox needs no file of Baton's."""
        settings = self.config.model_dump(mode="json", include={"processes", "memory_megabytes", "disk_megabytes"})
        settings["mounts"] = [str(path) for path in self.config.mounts]
        settings["lifetime_seconds"] = self.spec.lifetime_seconds
        settings["writable"] = WRITABLE
        settings["user"] = USER
        # Without a user namespace, the kernel would count the processes of all sandboxes together.
        settings["process_rlimit"] = self.config.processes + SPARE_PROCESSES if has_own_user_namespace else None
        return [python, "-I", "-S", "-c", "import json; exec(json.loads(input()))", json.dumps(settings)]

    async def start(self) -> None:
        self._channel = channel = await self.open_channel()
        channel.writer.write(_keeper_source())
        try:
            async with asyncio.timeout(timeouts().startup):
                message, _ = await keeper.read_frame(channel.reader)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise SandboxUnavailable(self.explain(await channel.errors())) from None
        except TimeoutError:
            raise SandboxUnavailable(f"it did not start within {timeouts().startup:g} s") from None
        if message["kind"] != "ready":
            raise SandboxUnavailable(message["cause"])
        self._spawn(self._receive(channel))

    async def execute(self, command: Command) -> Completed:
        request = {
            "kind": "run",
            "words": list(command.words),
            "env": dict(command.env),
            "seconds": command.seconds,
            "output_bytes": command.output_bytes,
        }
        done, outputs = await self._ask(request, command.input, command.seconds)
        stdout = outputs[: done["stdout_bytes"]]
        stderr = outputs[done["stdout_bytes"] :]
        return Completed(done["status"], stdout, stderr, done["timed_out"], done["truncated"])

    async def forward(self, port: int) -> int:
        self._forwarded_ports.add(port)
        done, _ = await self._ask({"kind": "listen", "port": port})
        return int(done["port"])

    async def close(self) -> None:
        self._end("it was closed")
        for connection in self._connections.values():
            connection.close()
        await tasks.cancel(*self._tasks)
        if self._channel is not None:
            await self._channel.close()

    async def _ask(self, request: dict[str, Any], payload: bytes = b"", seconds: float = 0) -> Frame:
        number = next(self._ids)
        answer: asyncio.Future[Frame | None] = asyncio.get_running_loop().create_future()
        self._answers[number] = answer
        try:
            async with asyncio.timeout(seconds + _ANSWER_SECONDS):
                if self._why_ended is None:
                    await self._send(request | {"id": number}, payload)
                    frame = await answer
                    if frame is not None:
                        return frame
        except TimeoutError:
            self._end("it stopped answering")
        finally:
            del self._answers[number]
        raise SandboxEnded(f"the sandbox ended: {self._why_ended}")

    async def _send(self, message: dict[str, Any], payload: bytes = b"") -> None:
        assert self._channel is not None
        await keeper.pass_on(keeper.frame(message, payload), self._channel.writer)

    async def _receive(self, channel: Channel) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                message, payload = await keeper.read_frame(channel.reader)
                if message["kind"] == "ended":
                    self._end(message["cause"])
                elif message["kind"] == "done":
                    answer = self._answers.get(message["id"])
                    if answer is not None and not answer.done():
                        answer.set_result((message, payload))
                elif message["kind"] == "connected":
                    await self._connect(message["connection"], message["port"])
                elif message["connection"] in self._connections:
                    await keeper.pass_on(payload, self._connections[message["connection"]])
        self._end(f"its first process exited. {await channel.errors()}".rstrip())

    async def _connect(self, number: int, port: int) -> None:
        if port in self._forwarded_ports:
            with contextlib.suppress(OSError):
                reader, self._connections[number] = await asyncio.open_connection("127.0.0.1", port)
                self._spawn(self._relay(number, reader))
                return
        await self._send({"kind": "data", "connection": number})

    async def _relay(self, number: int, reader: asyncio.StreamReader) -> None:
        data = {"kind": "data", "connection": number}
        with contextlib.suppress(OSError):
            while chunk := await reader.read(keeper.CHUNK_BYTES):
                await self._send(data, chunk)
        await self._send(data)
        self._connections.pop(number).close()

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _end(self, cause: str) -> None:
        self._why_ended = self._why_ended or cause
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(None)


@functools.cache
def _keeper_source() -> bytes:
    return json.dumps(Path(keeper.__file__).read_text()).encode() + b"\n"
