"""Sending weights to the replicas and, with `colocate`, handing GPUs between them and the trainer."""

import asyncio
from collections.abc import Awaitable, Callable

from baton import BatonError, FleetClient, UpdateReport
from baton.clients.fleet import SleepLease
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_trainer.types import Backend

Clock = Callable[[], float]
_LAST_UPDATE_SECONDS = 5  # A run that stops waits this long for its last update. Slurm allows 30 s in all.


class FleetUpdates:
    def __init__(self, backend: Backend, interrupt: str, say: Callable[[str], None], clock: Clock) -> None:
        self.version = 0
        # Once this is set, no update starts. A checkpoint must not wait for replicas that the same signal has ended.
        self.stopping = asyncio.Event()
        self._backend, self._interrupt, self._say, self._clock = backend, interrupt, say, clock
        self._latest: asyncio.Task[int] | None = None

    async def start(
        self, step: int, has_changed: bool, on_end: Callable[[UpdateReport | None], None] = lambda _: None
    ) -> "asyncio.Future[int]":
        """Starts a weight update after the previous one, and returns once the trainer may change its weights again.

        The future gives the weight version. `on_end` gets the `UpdateReport`, or None if it failed or was not needed.
        """
        earlier, captured = self._latest, asyncio.Event()

        async def update() -> int:
            report = None
            try:
                if earlier is not None:
                    await earlier
                if has_changed and not self.stopping.is_set():
                    report = await self._publish(step, captured)
                    self.version = report.version
                return self.version
            finally:
                on_end(report)

        self._latest = latest = tasks.detached(update())
        await tasks.race(captured.wait(), asyncio.shield(latest), self.stopping.wait())
        return latest

    async def committed(self) -> None:
        if self._latest is not None:
            await asyncio.shield(self._latest)

    async def stop(self) -> None:
        if self._latest is not None:
            await asyncio.wait([self._latest], timeout=_LAST_UPDATE_SECONDS)
            await tasks.cancel(self._latest)

    async def _publish(self, step: int, captured: asyncio.Event) -> UpdateReport:
        """Retries for long enough that the coordinator, or every replica, can restart."""

        async def attempt() -> UpdateReport:
            committed = await self._backend.publish(step, self._interrupt, captured.is_set())
            captured.set()
            return await asyncio.shield(committed)

        def should_retry(error: BatonError) -> bool:
            if retry := error.retryable and not self.stopping.is_set():
                self._say(f"the update failed, and will be tried again: {error}")
            return retry

        return await tasks.retried(attempt, timeouts().startup, should_retry, timeouts().settle, self._clock)


class Colocation:
    """Hands the GPUs between trainer and replicas. A handover is idempotent, and cannot be cancelled."""

    def __init__(self, coordinator: str) -> None:
        self._fleet = FleetClient(coordinator)
        self._lease: SleepLease | None = None
        self._lock = asyncio.Lock()

    async def to_trainer(self) -> None:
        """Frees the GPUs for the trainer by putting the replicas to sleep. Their requests resume on waking."""

        async def change() -> None:
            if self._lease is None:
                self._lease = SleepLease(self._fleet)
                await tasks.in_daemon_thread(self._lease.take)

        await tasks.in_turn(self._lock, change)

    async def to_replicas(self, offload: Callable[[], Awaitable[None]]) -> None:
        async def change() -> None:
            if (lease := self._lease) is not None:
                await offload()
                self._lease = None
                await tasks.in_daemon_thread(lease.end)

        await tasks.in_turn(self._lock, change)

    def close(self) -> None:
        """Stops keeping the replicas asleep. They are not woken, since they end with the run."""
        if self._lease is not None:
            self._lease.stop_renewing()
