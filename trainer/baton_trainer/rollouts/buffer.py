"""Rollout groups that wait for the trainer.

Only as many groups start as the steps within `max_staleness` will train on. By default a step waits for a running group
that would be too old for any later step, since dropping slow groups biases training against long responses. With
`slow_groups: carry` a group may grow `max_carry` steps old before a step waits for it. With `drop` no step waits, and a
group is dropped once its oldest token is too old.
"""

import asyncio
import bisect
import functools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from baton.errors import BatonError
from baton.runtime import tasks
from baton_trainer.config import TrainingConfig
from baton_trainer.data.mixture import Mixture
from baton_trainer.rollouts.lane import Entry, Lane
from baton_trainer.types import Group, PromptIndex, ReplicaCheck, StepGroups


class VersionSteps:
    """Which training step made each weight version."""

    def __init__(self) -> None:
        self._versions: list[int] = []
        self._steps: list[int] = []

    @property
    def latest(self) -> int:
        return self._versions[-1]

    def record(self, version: int, step: int) -> None:
        self._versions.append(version)
        self._steps.append(step)

    def step_of(self, version: int) -> int:
        """Returns the training step of the newest recorded weight version that is at most `version`."""
        index = bisect.bisect_right(self._versions, version) - 1
        assert index >= 0, "every request carries min_version"
        return self._steps[index]


class Buffer:
    """Starts groups as far ahead as staleness allows, filters them, and hands each step its share."""

    def __init__(
        self,
        config: TrainingConfig,
        mixture: Mixture,
        generate_group: Callable[[PromptIndex, int], Awaitable[Group]],
        prompt_length: Callable[[PromptIndex], int],
    ) -> None:
        """`generate_group(index, min_version)` returns the scored group of one prompt."""
        self.versions = VersionSteps()
        self.unscored_in_a_row = 0
        self._config = config
        self._mixture = mixture
        self._generate_group = generate_group
        self._prompt_length = prompt_length
        # `_published` is the step whose weights the replicas serve; `_taken`, the last step whose batch was taken.
        self._published = self._taken = 0
        batch = config.batch
        self._trains_on_arrival = config.trains_on_arrival
        # Only training on arrival needs to know the first mini-batch beforehand. Otherwise all groups share a lane.
        self._first_size = batch.prompts
        if self._trains_on_arrival and batch.mini_batch_prompts:
            self._first_size = min(batch.mini_batch_prompts, batch.prompts)
        self._lanes = [Lane(name, is_first) for is_first in (True, False) for name in mixture.cursors]
        self._dropped: dict[PromptIndex, tuple[Group, str]] = {}
        self._drops_in_a_row = 0
        self._failure: BaseException | None = None
        self._changed = tasks.Signal()
        self._idle_since: float | None = None
        self._idle_seconds = 0.0

    def advance(self, version: int, step: int) -> None:
        """Records that the replicas serve the weights of `step` as weight version `version`, and starts more groups."""
        self.versions.record(version, step)
        self._published = step
        self._taken = max(self._taken, step)
        self._fill()
        self._changed.notify()

    def fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._changed.notify()

    async def arriving(
        self, least_share: float, before_waiting: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[StepGroups]:
        """Yields the next step's groups, `least_share` of a batch or more at a time, until `take` would not wait."""
        if not self._trains_on_arrival:
            return
        least = math.ceil(least_share * self._config.batch.prompts)
        self._drop_finished(self._is_stale, "stale")
        self._fill()

        def has_enough() -> bool:
            return sum(map(self._claimable, self._lanes)) >= least or self._is_complete()

        while True:
            if not has_enough():
                await before_waiting()
            await self._until(has_enough)
            if self._is_complete():
                return
            yield self._as_step({lane: lane.claim(self._claimable(lane)) for lane in self._lanes})

    async def take(
        self, before_waiting: Callable[[], Awaitable[None]] | None = None, check: ReplicaCheck | None = None
    ) -> StepGroups:
        """Returns all of the next step's groups. The batch is short or empty only when the data has run out."""
        self._drop_finished(self._is_stale, "stale")
        await self._wait_for_batch(before_waiting)
        while check is not None and await self._drop_distrusted(check):
            await self._wait_for_batch(before_waiting)
        taken = {}
        for lane in self._lanes:
            lane.claim(self._claimable(lane))
            taken[lane] = lane.claimed
            lane.claimed = []
        batch = self._as_step(taken)
        batch.dropped = self._dropped
        self._dropped = {}
        self._taken += 1
        return batch

    def take_idle_seconds(self) -> float:
        self._count_idleness()
        seconds = self._idle_seconds
        self._idle_seconds = 0.0
        return seconds

    async def close(self) -> None:
        self._failure = self._failure or asyncio.CancelledError()
        await tasks.cancel(*(task for lane in self._lanes for task in lane.running))

    @property
    def is_generating(self) -> bool:
        return any(lane.running for lane in self._lanes)

    def _as_step(self, entries: dict[Lane, list[Entry]]) -> StepGroups:
        groups = dict(sorted(entry for own in entries.values() for entry in own))
        step = StepGroups(groups, [self._age(group) for group in groups.values()])
        if groups and self._published == self._taken:
            step.fresh_version = self.versions.latest
        if self._trains_on_arrival:
            step.first = {index for lane, own in entries.items() if lane.is_first for index, _ in own}
        return step

    async def _wait_for_batch(self, before_waiting: Callable[[], Awaitable[None]] | None) -> None:
        self._fill()
        if before_waiting is not None and not self._is_complete():
            await before_waiting()
        await self._until(self._is_complete)

    async def _until(self, holds: Callable[[], bool]) -> None:
        # This wait needs no timeout: rollouts and updates time out, and too many dropped groups end the run.
        await self._changed.until(lambda: self._failure or holds(), None)
        if self._failure:
            raise self._failure

    def _is_complete(self) -> bool:
        """Returns whether the next step has all of its groups, or all that it will get."""
        # The data has not run out while a weight update is pending, since more groups start when that ends.
        if not self.is_generating and self._published == self._taken:
            return True
        found = sum(len(lane.claimed) + self._claimable(lane) for lane in self._lanes)
        return found == self._config.batch.prompts

    def _places(self, lane: Lane, after_step: int, steps: int) -> int:
        """Returns how many of the lane's groups the `steps` steps after `after_step` train on."""
        first = self._mixture.quota_of_first(self._first_size, after_step, steps)[lane.dataset]
        return first if lane.is_first else self._mixture.quota(after_step, steps)[lane.dataset] - first

    def _claimable(self, lane: Lane) -> int:
        def later_places(version: int) -> float:
            if self._config.slow_groups == "drop":
                return math.inf
            later_steps = max(self.versions.step_of(version) + self._config.max_age - self._taken, 0)
            return self._places(lane, self._taken + 1, later_steps)

        return lane.claimable(self._places(lane, self._taken, 1), later_places)

    async def _drop_distrusted(self, check: ReplicaCheck) -> bool:
        """Drops whole groups, since one faulty sample's reward changes the advantages of the others."""

        def is_distrusted(group: Group) -> bool:
            return any(check.distrusts(span) for trajectory in group.trajectories for span in trajectory.spans)

        await check.before_training()
        return self._drop_finished(is_distrusted, "faulty replica")

    def _drop_finished(self, is_unfit: Callable[[Group], bool], reason: str) -> bool:
        """Returns whether it dropped a group."""
        unfit = [entry for lane in self._lanes for entry in lane.remove_unfit(is_unfit)]
        for index, group in unfit:
            self._dropped[index] = group, reason
        return bool(unfit)

    def _count_idleness(self) -> None:
        now = time.monotonic()
        self._idle_seconds += now - (self._idle_since or now)
        self._idle_since = None if self.is_generating else now

    def _age(self, group: Group) -> int:
        """Returns how many steps old the group's oldest token will be in the next batch."""
        return self._taken - self.versions.step_of(group.oldest_version)

    def _is_stale(self, group: Group) -> bool:
        return bool(group.versions) and self._age(group) > self._config.max_age

    def _fill(self) -> None:
        last_step = int(min(self._published + self._config.max_staleness + 1, self._mixture.last_step))
        for steps in range(1, 0 if self._failure else last_step - self._taken + 1):
            starts: list[tuple[Lane, PromptIndex]] = []
            for lane in self._lanes:
                positions = self._mixture.take(lane.dataset, self._places(lane, self._taken, steps) - len(lane))
                starts += [(lane, (lane.dataset, position)) for position in positions]
            if self._config.batch.longest_first:
                starts.sort(key=lambda start: self._prompt_length(start[1]), reverse=True)
            for lane, index in starts:
                task = asyncio.ensure_future(self._generate_group(index, self.versions.latest))
                lane.running[task] = self.versions.latest
                task.add_done_callback(functools.partial(self._on_done, lane, index))
        self._count_idleness()

    def _on_done(self, lane: Lane, index: PromptIndex, task: "asyncio.Task[Group]") -> None:
        del lane.running[task]
        if task.cancelled():
            return
        error = task.exception()
        if error:
            self._failure = self._failure or error
        else:
            self._admit(lane, index, task.result())
            self._fill()
        self._changed.notify()

    def _admit(self, lane: Lane, index: PromptIndex, group: Group) -> None:
        reason = "stale" if self._is_stale(group) else self._drop_reason(group)
        self.unscored_in_a_row = self.unscored_in_a_row + 1 if reason == "unscored" else 0
        if reason is None:
            lane.add(index, group)
            self._drops_in_a_row = 0
            return
        self._dropped[index] = group, reason
        if reason != "stale":
            self._drops_in_a_row += 1
        if self._drops_in_a_row >= self._config.filter.patience * self._config.batch.prompts:
            scores = [trajectory.reward for trajectory in group.trajectories]
            message = f"{self._drops_in_a_row} groups in a row were dropped, the last as {reason} with rewards {scores}"
            self._failure = self._failure or BatonError(f"{message}: there is nothing to learn from (filter.patience)")

    def _drop_reason(self, group: Group) -> str | None:
        rule = self._config.filter
        lacks_baseline = any(sample.role not in group.greedy_scores for sample in group.scored)
        needs_baseline = self._config.advantage.part_class.needs_greedy_baseline
        if not (group.scored and group.versions) or (needs_baseline and lacks_baseline):
            return "unscored"
        if not rule.equal_rewards and rule.low is None and rule.high is None:
            return None
        values = [trajectory.rewards[rule.key] for trajectory in group.scored if rule.key in trajectory.rewards]
        if not values:
            return f"without the key {rule.key!r}"
        mean = sum(values) / len(values)
        outside = (rule.low is not None and mean <= rule.low) or (rule.high is not None and mean >= rule.high)
        return "filtered" if outside or (rule.equal_rewards and group.has_equal_rewards(rule.key)) else None
