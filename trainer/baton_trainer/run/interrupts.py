"""Lets a run finish its step when it is told to stop, so that weights, data position and logs agree."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator


class Interrupts:
    """Cancels a piece of work at once, or if it is inside `deferred`, when it leaves that block."""

    def __init__(self, on_interrupt: Callable[[], None]) -> None:
        self._on_interrupt = on_interrupt
        self._is_deferring = False
        self._is_interrupted = False

    async def guard(self, work: Awaitable[None]) -> None:
        """Runs `work`. If the caller is cancelled, this raises only once `work` has ended."""
        task = asyncio.ensure_future(work)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            self._is_interrupted = True
            self._on_interrupt()
            if not self._is_deferring:
                task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            raise

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False
        if self._is_interrupted:
            raise asyncio.CancelledError
