"""One sample's way from its own thread to the run's event loop, where the backstage lives."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from baton.errors import BatonError, Code

T = TypeVar("T")


class Hotline:
    def __init__(self) -> None:
        """Make it on the run's loop."""
        self.fatal: BatonError | None = None  # A fault of the run, which no environment can make up for.
        self._loop = asyncio.get_running_loop()
        self._calls: set[Future[Any]] = set()
        self._closed = False

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        call = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._calls.add(call)
        try:
            if self._closed:
                call.cancel()
            return await asyncio.wrap_future(call)
        except BatonError as error:
            if error.code not in (Code.INVALID_REQUEST, Code.TOO_LARGE):
                self.fatal = error
            raise
        finally:
            self._calls.discard(call)

    def close(self) -> None:
        """Stops what the sample left running, even if its own thread is stuck."""
        self._closed = True
        for call in list(self._calls):
            call.cancel()
