"""Runs an agent that is not in a sandbox, behind a sandbox's interface. It protects nothing but the run's keys."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO, Self

from baton.runtime.access import environment_without_keys
from baton_trainer.rollouts.sandboxes.base import Command, Completed, Sandbox, SandboxSpec
from baton_trainer.rollouts.sandboxes.keeper import Output


class Unconfined(Sandbox):
    """Commands start in the run's working folder. `folder` is the episode's own, and is removed with it."""

    def __init__(self) -> None:
        super().__init__(SandboxSpec())
        self._temporary = tempfile.TemporaryDirectory(prefix="baton-episode-", ignore_cleanup_errors=True)
        self.exchange = self._temporary.name
        self.folder = str(Path(self.exchange, "folder"))

    @classmethod
    @contextlib.asynccontextmanager
    async def opened(cls) -> AsyncIterator[Self]:
        place = cls()
        try:
            await place.start()
            yield place
        finally:
            await place.close()

    async def start(self) -> None:
        Path(self.folder).mkdir()

    async def close(self) -> None:
        self._temporary.cleanup()

    async def forward(self, port: int) -> int:
        return port

    async def execute(self, command: Command) -> Completed:
        variables = environment_without_keys() | dict(command.env)
        not_proxied = variables.get("no_proxy") or variables.get("NO_PROXY", "")
        variables |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"127.0.0.1,{not_proxied}")
        with contextlib.ExitStack() as exits:

            def piped() -> tuple[Output, IO[bytes]]:
                reader, writer = os.pipe()
                output = Output(os.fdopen(reader, "rb"), command.output_bytes)
                exits.callback(output.close)
                return output, exits.enter_context(os.fdopen(writer, "wb"))

            stdin = exits.enter_context(tempfile.TemporaryFile())
            os.pwrite(stdin.fileno(), command.input, 0)
            output, stdout = piped()
            errors, stderr = piped()
            process = await asyncio.create_subprocess_exec(
                *command.words, stdin=stdin, stdout=stdout, stderr=stderr, env=variables, start_new_session=True
            )
            timed_out = False
            try:
                await asyncio.wait_for(process.wait(), command.seconds)
            except TimeoutError:
                timed_out = True
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                status = await process.wait()
            return Completed(status, output.take(), errors.take(), timed_out, output.is_truncated)
