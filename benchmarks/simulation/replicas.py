"""Simulated replicas behind the real balancer. They speak its frames, with no network between."""

import asyncio
from collections.abc import Callable

from baton.runtime import tasks
from baton.serving.load import SPARE_REQUESTS
from baton.types import ReplicaState
from baton.v1 import common_pb2, rollout_pb2
from baton.v1.rollout_pb2 import Progress
from baton_balancer.balancer import Balancer
from baton_balancer.link import Link
from benchmarks.simulation.clock import now
from benchmarks.simulation.engine import BlockEngine, EngineCounts, Sequence
from benchmarks.simulation.node import NodeCosts, Split

_REPORT_SECONDS = 1


class TimedReplica:
    """Runs a `BlockEngine` on the clock. An update pauses or interrupts its requests, and a sleep hands them back.

    A request names its row, its sample and the prompt's length in `prompt_ids[0]`, `seed` and `top_k`, and `min_tokens`
    is the length at which the reply will end. Tokens are sent when an attempt ends or may move. Until then they are
    reported as load from elsewhere, which tells the balancer as much as a stream of them would.
    """

    def __init__(self, name: str, costs: NodeCosts, counts: EngineCounts) -> None:
        self.status = common_pb2.ReplicaStatus(id=name, address=name, state=ReplicaState.SERVING)
        self.status.max_requests = costs.batch_size + SPARE_REQUESTS
        self.on_frame: Callable[[rollout_pb2.ReplicaFrame], None] = lambda frame: None
        self._costs = costs
        self._counts = counts
        self._engine = BlockEngine(costs, counts)
        self._tick: asyncio.TimerHandle | None = None
        self._engine_lock = asyncio.Lock()
        self._reported_at = 0.0

    @property
    def is_asleep(self) -> bool:
        return self.status.state == ReplicaState.SLEEPING

    async def write(self, frame: rollout_pb2.BalancerFrame) -> None:
        arrived = [_sequence_of(attempt) for attempt in frame.starts]
        if self.is_asleep:
            self.report([Progress(attempt=sequence.attempt, end=Progress.HANDED_BACK) for sequence in arrived])
            return
        self._engine.waiting.extend(arrived)
        for attempt in frame.cancels:
            self._engine.remove(attempt)
        self._begin_tick()

    async def commit(self, version: int, interrupt: str, gpus_at_once: int) -> None:
        async with self._engine_lock:
            if not self.is_asleep:
                self.status.paused = True
                if interrupt == "keep":
                    self.send_tokens()  # They are of the old version.
                else:
                    self._end_all(Progress.INTERRUPTED)
                await asyncio.sleep(self._costs.serving.update_seconds(gpus_at_once))
            self.status.paused = False
            self.status.version = version
            self.report([])
            self._begin_tick()

    async def sleep(self) -> None:
        async with self._engine_lock:
            self.status.state = ReplicaState.SLEEPING
            self._end_all(Progress.HANDED_BACK)
            await asyncio.sleep(self._costs.serving.sleep_seconds())
            self.status.asleep = True
            self.report([])

    async def wake(self, gpus_at_once: int, before_serving: Callable[[], None]) -> None:
        async with self._engine_lock:
            self.status.asleep = False
            self.report([])
            await asyncio.sleep(self._costs.serving.wake_seconds(gpus_at_once))
            before_serving()
            self.status.state = ReplicaState.SERVING
            self.report([])

    def send_tokens(self) -> None:
        progress = [self._progress(sequence, Progress.RUNNING) for sequence in self._engine.sequences()]
        self._engine.forget_generated()
        self.report(progress)

    def report(self, progress: list[Progress]) -> None:
        self._reported_at = now()
        unsent = self._engine.generated
        self.on_frame(rollout_pb2.ReplicaFrame(status=self.status, progress=progress, other_tokens=unsent))

    def _begin_tick(self) -> None:
        if self._engine and self._tick is None and not self.status.paused:
            self._tick = asyncio.get_running_loop().call_later(self._engine.begin_tick(), self._end_tick)

    def _end_tick(self) -> None:
        self._tick = None
        ended = self._engine.end_tick()
        if ended or now() - self._reported_at >= _REPORT_SECONDS:
            self.report([self._progress(sequence, Progress.STOP) for sequence in ended])
        self._begin_tick()

    def _end_all(self, end: "Progress.End.ValueType") -> None:
        """The cache goes too, since it is of no use to another version."""
        if self._tick is not None:
            self._tick.cancel()
            self._tick = None
        ended = self._engine.sequences()
        self._engine = BlockEngine(self._costs, self._counts)
        self.report([self._progress(sequence, end) for sequence in ended])

    def _progress(self, sequence: Sequence, end: "Progress.End.ValueType") -> Progress:
        token_ids = [sequence.sample] * sequence.generated
        return Progress(attempt=sequence.attempt, version=self.status.version, token_ids=token_ids, end=end)


def _sequence_of(attempt: rollout_pb2.Attempt) -> Sequence:
    request = attempt.request
    settings = request.sampling_params
    generated = len(request.generated_ids)
    return Sequence(
        attempt=attempt.id,
        row=request.prompt_ids[0],
        sample=settings.seed,
        prompt=settings.top_k,
        own=len(request.prompt_ids) - settings.top_k + generated,
        left=settings.min_tokens - generated,
    )


class TimedFleet:
    """The replicas and their balancer. It does the coordinator's part, whose calls take no time."""

    def __init__(self, split: Split, costs: NodeCosts) -> None:
        self.counts = EngineCounts()
        self.replicas = [TimedReplica(f"replica-{number}", costs, self.counts) for number in range(split.replicas)]
        self.sleepers = self.replicas[: split.sleepers]
        self.version = 0
        self._width = split.tensor_parallel
        by_name = {replica.status.id: replica for replica in self.replicas}

        class DirectLink(Link):
            """Hands frames straight to its replica."""

            async def run(self) -> None:
                replica = by_name[self.id]
                replica.on_frame = self.on_frame
                replica.report([])
                await self._write(replica)

        self.balancer = Balancer(link_class=DirectLink)
        self._tell_balancer()

    async def commit(self, interrupt: str) -> int:
        version = self.version + 1
        awake = sum(not replica.is_asleep for replica in self.replicas)
        await tasks.all_of(replica.commit(version, interrupt, awake * self._width) for replica in self.replicas)
        self.version = version
        self._tell_balancer()
        return version

    async def sleep(self) -> None:
        await tasks.all_of(replica.sleep() for replica in self.sleepers)

    async def wake(self) -> None:
        gpus = len(self.sleepers) * self._width
        await tasks.all_of(replica.wake(gpus, self._send_all_tokens) for replica in self.sleepers)

    def _send_all_tokens(self) -> None:
        """The balancer needs them to move requests to a replica that has woken."""
        for replica in self.replicas:
            replica.send_tokens()

    def _tell_balancer(self) -> None:
        members = [replica.status for replica in self.replicas]
        self.balancer.on_fleet_status(common_pb2.FleetStatus(version=self.version, replicas=members))
