"""A run's weight updates. Each is captured in its step and committed behind the next, and they commit in order."""

import asyncio
from collections.abc import Callable

from baton import BatonError, UpdateReport, tasks
from baton.timeouts import timeouts
from baton_trainer.types import Backend

Clock = Callable[[], float]


class FleetUpdates:
    def __init__(self, backend: Backend, interrupt: str, say: Callable[[str], None], clock: Clock) -> None:
        self.version = 0  # The latest that is committed.
        self.is_stopping = False  # From then on a failed update is not tried again.
        self._backend, self._interrupt, self._say, self._clock = backend, interrupt, say, clock
        self._latest: asyncio.Task[int] | None = None

    async def start(
        self, step: int, has_changed: bool, on_end: Callable[[UpdateReport | None], None] = lambda _: None
    ) -> "asyncio.Future[int]":
        """Returns once the update before is committed and these weights are captured. The result is their version.

        `on_end` gets the report, or None if nothing was sent or the update failed.
        """
        earlier, captured = self._latest, asyncio.Event()

        async def update() -> int:
            report = None
            try:
                if earlier is not None:
                    await earlier
                if has_changed:
                    report = await self._publish(step, captured)
                    self.version = report.version
                return self.version
            finally:
                on_end(report)

        self._latest = latest = tasks.detached(update())
        await tasks.race(captured.wait(), asyncio.shield(latest))
        return latest

    async def committed(self) -> None:
        """Raises if the latest update failed."""
        if self._latest is not None:
            await asyncio.shield(self._latest)

    async def stop(self) -> None:
        """Gives the latest update a short while to end."""
        if self._latest is not None:
            await asyncio.wait([self._latest], timeout=timeouts().control)
            await tasks.cancel(self._latest)

    async def _publish(self, step: int, captured: asyncio.Event) -> UpdateReport:
        """Tries again for long enough that the coordinator, or every replica, can restart meanwhile."""
        deadline = self._clock() + timeouts().startup
        while True:
            try:
                committed = await self._backend.publish(step, self._interrupt, captured.is_set())
                captured.set()
                return await asyncio.shield(committed)
            except BatonError as error:
                if not error.retryable or self.is_stopping or self._clock() > deadline:
                    raise
                self._say(f"the update failed, and will be tried again: {error}")
                await asyncio.sleep(timeouts().settle)
