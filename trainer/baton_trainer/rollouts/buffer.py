"""Rollout groups that wait for the trainer. No trained token is older than `max_staleness` steps.

Only as many groups start as the steps within that limit will train on. By default a step waits for a running group
that would be too old for any later step, since dropping slow groups biases training against long responses. With
`slow_groups: drop` it does not wait, and a group is dropped once its oldest token is too old.
"""

import asyncio
import bisect
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

from baton.errors import BatonError
from baton.runtime import tasks
from baton_trainer.config import TrainingConfig
from baton_trainer.data.mixture import Mixture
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
        # Each running group maps to its prompt and the weight version at which it started.
        self._generating: dict[asyncio.Task[Group], tuple[PromptIndex, int]] = {}
        self._ready = {name: list[tuple[PromptIndex, Group]]() for name in mixture.cursors}
        self._held: Counter[str] = Counter()  # This counts each dataset's running and ready groups.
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

    async def take(
        self, before_waiting: Callable[[], Awaitable[None]] | None = None, check: ReplicaCheck | None = None
    ) -> StepGroups:
        """Returns the next step's groups. The batch is short or empty only when the data has run out."""
        quota = self._mixture.quota(self._taken, 1)
        self._drop_ready(self._is_stale, "stale")
        await self._wait_for(quota, before_waiting)
        while check is not None and await self._drop_distrusted(check):
            await self._wait_for(quota, before_waiting)
        counts = {name: min(count, len(self._ready[name])) for name, count in quota.items()}
        groups = dict(sorted(self._ready[name].pop(0) for name, count in counts.items() for _ in range(count)))
        self._held.subtract(counts)
        batch = StepGroups(groups, [self._age(group) for group in groups.values()], self._dropped)
        if groups and self._published == self._taken:
            batch.fresh_version = self.versions.latest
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
        await tasks.cancel(*self._generating)

    async def _wait_for(self, quota: Mapping[str, int], before_waiting: Callable[[], Awaitable[None]] | None) -> None:
        self._fill()

        def is_full() -> bool:
            return all(
                len(self._ready[name]) >= count and self._rest_fits(name, count) for name, count in quota.items()
            )

        def is_exhausted() -> bool:
            # The data has not run out while a weight update is pending, since more groups start when that ends.
            return not self._generating and self._published == self._taken

        if before_waiting is not None and not is_full():
            await before_waiting()
        # This wait needs no timeout: rollouts and updates time out, and too many dropped groups end the run.
        await self._changed.until(lambda: self._failure or is_full() or is_exhausted(), None)
        if self._failure:
            raise self._failure

    async def _drop_distrusted(self, check: ReplicaCheck) -> bool:
        """Drops whole groups, since one faulty sample's reward changes the advantages of the others."""

        def is_distrusted(group: Group) -> bool:
            return any(check.distrusts(span) for trajectory in group.trajectories for span in trajectory.spans)

        await check.before_training()
        return self._drop_ready(is_distrusted, "faulty replica")

    def _drop_ready(self, is_unfit: Callable[[Group], bool], reason: str) -> bool:
        """Returns whether it dropped a group."""
        dropped_before = len(self._dropped)
        for ready in self._ready.values():
            for index, group in list(ready):
                if is_unfit(group):
                    ready.remove((index, group))
                    self._drop(index, group, reason)
        return len(self._dropped) > dropped_before

    def _count_idleness(self) -> None:
        now = time.monotonic()
        self._idle_seconds += now - (self._idle_since or now)
        self._idle_since = None if self._generating else now

    def _age(self, group: Group) -> int:
        """Returns how many steps old the group's oldest token will be in the next batch."""
        return self._taken - self.versions.step_of(min(group.versions))

    def _rest_fits(self, name: str, taken: int) -> bool:
        """Returns whether this step can take only `taken` of the dataset's groups.

        It can if later steps will use all the others before they exceed `max_staleness`.
        """
        if self._config.slow_groups == "drop":
            return True
        versions = [min(group.versions) for _, group in self._ready[name][taken:]]
        versions += [version for index, version in self._generating.values() if index[0] == name]
        left = 0
        for version, count in sorted(Counter(versions).items()):
            left += count
            later_steps = max(self.versions.step_of(version) + self._config.max_staleness - self._taken, 0)
            if left > self._mixture.quota(self._taken + 1, later_steps)[name]:
                return False
        return True

    def _is_stale(self, group: Group) -> bool:
        return bool(group.versions) and self._age(group) > self._config.max_staleness

    def _fill(self) -> None:
        last_step = int(min(self._published + self._config.max_staleness + 1, self._mixture.last_step))
        for steps in range(1, 0 if self._failure else last_step - self._taken + 1):
            indices = []
            for name, count in self._mixture.quota(self._taken, steps).items():
                positions = self._mixture.cursors[name].take_up_to(count - self._held[name])
                indices += [(name, position) for position in positions]
            if self._config.batch.longest_first:
                indices.sort(key=self._prompt_length, reverse=True)
            for index in indices:
                task = asyncio.ensure_future(self._generate_group(index, self.versions.latest))
                self._generating[task] = index, self.versions.latest
                self._held[index[0]] += 1
                task.add_done_callback(self._on_done)
        self._count_idleness()

    def _drop(self, index: PromptIndex, group: Group, reason: str) -> None:
        self._dropped[index] = group, reason
        self._held[index[0]] -= 1

    def _on_done(self, task: "asyncio.Task[Group]") -> None:
        index, _ = self._generating.pop(task)
        if task.cancelled():
            return
        error = task.exception()
        if error:
            self._failure = self._failure or error
        else:
            self._admit(index, task.result())
            self._fill()
        self._changed.notify()

    def _admit(self, index: PromptIndex, group: Group) -> None:
        reason = "stale" if self._is_stale(group) else self._drop_reason(group)
        self.unscored_in_a_row = self.unscored_in_a_row + 1 if reason == "unscored" else 0
        if reason is None:
            # Groups are sorted by weight version, or a slow group would wait behind newer ones until it was stale.
            bisect.insort(self._ready[index[0]], (index, group), key=lambda ready: min(ready[1].versions))
            self._drops_in_a_row = 0
            return
        self._drop(index, group, reason)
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
