"""Sending weights to the replicas and, with `colocate`, handing GPUs between them and the trainer."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from baton import BatonError, FleetClient, UpdateReport
from baton.clients.fleet import SleepLease
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_trainer.config import TrainingConfig
from baton_trainer.timeline import ASLEEP, EVERY_REPLICA, Timeline
from baton_trainer.types import Backend

Clock = Callable[[], float]
_LEAST_SHARE = 1 / 8  # Smaller parts would leave some ranks without a full micro-batch.
# The replicas that never sleep finish the last few groups, while the trainer works on the others.
_LEAST_SHARE_FOR_A_TURN = 7 / 8
_LAST_UPDATE_SECONDS = 5  # A run that stops waits this long for its last update. Slurm allows 30 s in all.


@dataclass
class UpdateOutcome:
    """What became of one step's weights. `report` is None if the update failed or was not needed."""

    step: int
    version: int = 0
    report: UpdateReport | None = None
    released_at: float | None = None  # When the trainer could go on, if that was before the update ended.


class FleetUpdates:
    """Sends a run's weights to its replicas, one update at a time. Without replicas, an update sends nothing."""

    def __init__(
        self,
        config: TrainingConfig,
        backend: Backend,
        colocation: "Colocation | None",
        say: Callable[[str], None],
        clock: Clock,
        on_end: Callable[[UpdateOutcome], None],
        timeline: Timeline,
    ) -> None:
        self.is_colocated = colocation is not None
        # Once this is set, no update starts. A checkpoint must not wait for replicas that the same signal has ended.
        self.stopping = asyncio.Event()
        self._has_fleet = config.generates
        self._interrupt = config.update.interrupt
        self._backend = backend
        self._colocation = colocation
        self._say = say
        self._clock = clock
        self._on_end = on_end
        self._timeline = timeline
        self._version = 0
        self._latest: asyncio.Task[int] | None = None

    @property
    def least_share(self) -> float:
        """The least share of a batch that the trainer starts on. If its turn stops every replica, that is all."""
        if self._colocation is None:
            return _LEAST_SHARE
        return _LEAST_SHARE_FOR_A_TURN if self._colocation.is_partial else 1.0

    async def publish(self, step: int, has_changed: bool = True) -> "asyncio.Future[int]":
        """Starts an update after the previous one, and returns once the trainer may change its weights again.

        The future gives the version, once the replicas serve it.
        """
        outcome = UpdateOutcome(step)
        captured = asyncio.Event()
        latest = tasks.detached(self._update(outcome, self._latest, has_changed and self._has_fleet, captured))
        self._latest = latest
        await tasks.race(captured.wait(), asyncio.shield(latest), self.stopping.wait())
        outcome.released_at = self._clock()
        return latest

    async def committed_version(self) -> int:
        """Waits until the replicas serve the weights that were last published."""
        if self._latest is not None:
            await asyncio.shield(self._latest)
        return self._version

    async def give_turn_to_trainer(self) -> None:
        if self._colocation is not None:
            await self._colocation.to_trainer()
            self._note_sleepers(self._colocation, ASLEEP)

    async def wake_replicas(self) -> None:
        if self._colocation is not None:
            # Replicas woken during an update would load weights twice: the old version, then the new.
            await self.committed_version()
            await self._colocation.to_replicas(self._backend.offload)
            self._note_sleepers(self._colocation, None)

    def _note_sleepers(self, colocation: "Colocation", activity: str | None) -> None:
        for lane in colocation.sleepers or [EVERY_REPLICA]:
            self._timeline.switch(lane, activity)

    async def stop(self) -> None:
        self.stopping.set()
        if self._latest is not None:
            await asyncio.wait([self._latest], timeout=_LAST_UPDATE_SECONDS)
            await tasks.cancel(self._latest)

    async def _update(
        self, outcome: UpdateOutcome, earlier: "asyncio.Task[int] | None", sends: bool, captured: asyncio.Event
    ) -> int:
        try:
            if earlier is not None:
                await earlier
            if sends and not self.stopping.is_set():
                outcome.report = await self._send(outcome.step, captured)
                self._version = outcome.report.version
            return self._version
        finally:
            outcome.version = self._version
            self._on_end(outcome)

    async def _send(self, step: int, captured: asyncio.Event) -> UpdateReport:
        """Retries for long enough that the coordinator, or every replica, can restart."""

        async def attempt() -> UpdateReport:
            committed = await self._backend.publish(step, self._interrupt, captured.is_set())
            captured.set()
            return await asyncio.shield(committed)

        def should_retry(error: BatonError) -> bool:
            retry = error.retryable and not self.stopping.is_set()
            if retry:
                self._say(f"the update failed, and will be tried again: {error}")
            return retry

        return await tasks.retried(attempt, timeouts().startup, should_retry, timeouts().settle, self._clock)


class Colocation:
    """Hands the GPUs between trainer and replicas. A handover is idempotent, and cannot be cancelled."""

    def __init__(self, coordinator: str, sleepers: Sequence[str] | None = None) -> None:
        """`sleepers` names the replicas on the trainer's GPUs, if there are others too. Those never stop."""
        self.is_partial = sleepers is not None
        self.sleepers = sleepers
        self._fleet = FleetClient(coordinator)
        self._lease: SleepLease | None = None
        self._lock = asyncio.Lock()

    async def to_trainer(self) -> None:
        """Frees the GPUs for the trainer by putting their replicas to sleep. Requests move to the others, or wait."""

        async def change() -> None:
            if self._lease is None:
                self._lease = SleepLease(self._fleet, self.sleepers)
                await tasks.in_daemon_thread(self._lease.take)

        await tasks.in_turn(self._lock, change)

    async def to_replicas(self, offload: Callable[[], Awaitable[None]]) -> None:
        async def change() -> None:
            lease = self._lease
            if lease is not None:
                await offload()
                self._lease = None
                await tasks.in_daemon_thread(lease.end)

        await tasks.in_turn(self._lock, change)

    def close(self) -> None:
        """Stops keeping the replicas asleep. They are not woken, since they end with the run."""
        if self._lease is not None:
            self._lease.stop_renewing()
