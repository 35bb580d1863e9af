"""A simulated trainer behind the real loop. It skips and packs samples as the real one does, and computes nothing."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from baton import UpdateReport
from baton.runtime import tasks
from baton.types import ReplicaOutcome
from baton_trainer.algorithms import skipping
from baton_trainer.backend.packing import TokenSequence, plan_packed, sorted_by_tokens
from baton_trainer.config import TrainingConfig
from baton_trainer.run.updates import Colocation
from baton_trainer.types import Loss, Metrics, TokenBatch
from benchmarks.simulation.node import NodeCosts, Split
from benchmarks.simulation.replicas import TimedFleet
from benchmarks.simulation.workloads import BLOCK


class TimedBackend:
    """Sleeps for as long as the ranks would work. They run in lockstep, so a round lasts as long as its slowest."""

    def __init__(self, config: TrainingConfig, split: Split, costs: NodeCosts, fleet: TimedFleet) -> None:
        self.busy_seconds = 0.0
        self.even_seconds = 0.0  # What the same work would take if no rank waited for another.
        self._budget = config.trainer.micro_batch_tokens // BLOCK
        self._split = split
        self._costs = costs.training
        self._hidden = costs.hidden
        self._fleet = fleet
        self._optimizer_steps = 0
        self._has_gradients = False
        self._is_offloaded = False

    async def forward_backward(self, batch: TokenBatch, loss: Loss) -> Metrics:
        needed = [batch.segments[index] for index in skipping.needed_sequences(batch, loss)]
        sequences = [TokenSequence.of(segment.prompt_ids, segment.response_ids, (), None) for segment in needed]
        seconds = 0.0
        plan = plan_packed(sequences, self._split.ranks, self._budget, self._hidden // BLOCK)
        for micro_batches in zip(*plan, strict=True):
            by_rank = [self._seconds_of([sequences[index] for index in indices]) for indices in micro_batches]
            seconds += max(by_rank)
            self.even_seconds += sum(by_rank) / len(by_rank)
        await self._work(seconds)
        self._has_gradients = True
        tokens = int(batch.columns["loss_mask"].sum())
        return {"loss": 0.0, "tokens": tokens, "logprob_gap/mean": 0.0, "ratio/mean": 1.0}

    async def optim_step(self, learning_rate: float, role: str = "policy", divisor: float | None = None) -> Metrics:
        self.even_seconds += self._costs.optimizer_seconds()
        await self._work(self._costs.optimizer_seconds())
        self._has_gradients = False
        self._optimizer_steps += 1
        return {"skipped": 0.0}

    async def discard_gradient(self) -> None:
        self._has_gradients = False

    async def publish(self, global_steps: int | None, interrupt: str, again: bool = False) -> Awaitable[UpdateReport]:
        async def send() -> UpdateReport:
            await asyncio.sleep(self._costs.staging_seconds(self._split.replicas))
            version = await self._fleet.commit(interrupt)
            return UpdateReport(version, global_steps, 0, "shared", [ReplicaOutcome("all", "committed", "", 0, 0)], [])

        await self._work(self._costs.capture_seconds())
        return tasks.detached(send())

    async def offload(self) -> None:
        if not self._is_offloaded:
            await asyncio.sleep(self._costs.handover_seconds(self._has_gradients))
        self._is_offloaded = True

    async def count_optimizer_steps(self) -> int:
        return self._optimizer_steps

    async def save(self, folder, notes) -> Awaitable[None]:
        return tasks.detached(asyncio.sleep(0))

    async def save_model(self, folder) -> None:
        """There are no weights to save."""

    async def _work(self, seconds: float) -> None:
        if not all(replica.is_asleep for replica in self._fleet.sleepers):
            raise RuntimeError("the trainer works on a GPU whose replica is awake")
        if self._is_offloaded:
            self._is_offloaded = False
            await asyncio.sleep(self._costs.handover_seconds(self._has_gradients))
        await asyncio.sleep(seconds)
        self.busy_seconds += seconds

    def _seconds_of(self, micro_batch: list[TokenSequence]) -> float:
        """Returns the time of one rank, which computes a shared prefix once."""
        ordered = [micro_batch[index] for index in sorted_by_tokens(micro_batch)]
        seconds = sum(self._seconds_of_sample(len(sequence)) for sequence in ordered)
        for earlier, later in itertools.pairwise(ordered):
            seconds -= self._seconds_of_sample(later.shared_with(earlier))
        return seconds

    def _seconds_of_sample(self, blocks: int) -> float:
        tokens = BLOCK * blocks
        return self._costs.training_seconds(self._split.ranks * tokens, tokens) if blocks else 0.0


class TimedColocation(Colocation):
    """Hands over the GPUs that the trainer shares with replicas, without a coordinator or its leases."""

    def __init__(self, fleet: TimedFleet) -> None:
        super().__init__("127.0.0.1:1")  # It is never called.
        self.is_partial = len(fleet.sleepers) < len(fleet.replicas)
        self.handovers = 0
        self._timed_fleet = fleet
        self._is_trainers_turn = False

    async def to_trainer(self) -> None:
        async def change() -> None:
            if not self._is_trainers_turn:
                self._is_trainers_turn = True
                self.handovers += 1
                await self._timed_fleet.sleep()

        await tasks.in_turn(self._lock, change)

    async def to_replicas(self, offload: Callable[[], Awaitable[None]]) -> None:
        async def change() -> None:
            if self._is_trainers_turn:
                await offload()
                self._is_trainers_turn = False
                await self._timed_fleet.wake()

        await tasks.in_turn(self._lock, change)
