"""`baton sandboxes`: starts bubblewrap sandboxes for a run that may not start its own.

A container with GPUs is such a place: NVIDIA's runtime mounts over parts of its /proc, and the kernel then refuses it a
new one. A connection begins with a frame that holds the sandbox's spec. After that it is the keeper's input and output.
"""

import asyncio
import contextlib
from pathlib import Path

from baton.errors import one_line
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_trainer.config import SandboxConfig
from baton_trainer.rollouts.sandboxes import keeper
from baton_trainer.rollouts.sandboxes.base import SandboxSpec, SandboxUnavailable
from baton_trainer.rollouts.sandboxes.bubblewrap import Bubblewrap

_BACKLOG = 4096


async def serve(socket_path: Path) -> None:
    serving: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(_serve_one(reader, writer))
        serving.add(task)
        task.add_done_callback(serving.discard)

    server = await asyncio.start_unix_server(accept, socket_path, backlog=_BACKLOG, start_serving=False)
    socket_path.chmod(0o600)
    try:
        await server.start_serving()
        await asyncio.Event().wait()
    finally:
        server.close()
        await tasks.cancel(*serving)


async def _serve_one(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, OSError):
        request, _ = await asyncio.wait_for(keeper.read_frame(reader), timeouts().transfer)
        try:
            config = SandboxConfig.model_validate(request["config"])
            sandbox = Bubblewrap(SandboxSpec(config, tuple(map(Path, request["hidden"])), request["lifetime_seconds"]))
            channel = await sandbox.start_here()
        except (SandboxUnavailable, ValueError) as error:
            writer.write(keeper.frame({"kind": "ended", "cause": one_line(error)}))
            return
        try:
            async with tasks.background(_copy(reader, channel.writer)):
                await _copy(channel.reader, writer, closes=False)
            errors = await channel.errors()
            if errors:
                writer.write(keeper.frame({"kind": "ended", "cause": sandbox.explain(errors)}))
        finally:
            await channel.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, closes: bool = True) -> None:
    with contextlib.suppress(OSError):
        while chunk := await reader.read(keeper.CHUNK_BYTES):
            await keeper.pass_on(chunk, writer)
    if closes:
        writer.close()
