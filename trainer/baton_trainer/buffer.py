"""Groups between the environment and the trainer. No trained token is older than `max_staleness` steps.

A group is started only if it can be trained on in time. Its age, by its oldest token, is checked when it
arrives and again when it is taken.
"""

import asyncio
import bisect
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from baton import tasks
from baton.errors import BatonError
from baton_trainer.config import TrainingConfig
from baton_trainer.data.cursor import Cursor
from baton_trainer.environment import Group


class VersionSteps:
    """Which step each version's weights are from."""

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
        """A version that we did not publish, such as the trainer's repeat, counts as the one before it."""
        index = bisect.bisect_right(self._versions, version) - 1
        assert index >= 0, "every request carries min_version"
        return self._steps[index]


@dataclass
class Batch:
    groups: dict[int, Group] = field(default_factory=dict)  # By position.
    ages: list[int] = field(default_factory=list)
    dropped: dict[int, tuple[Group, str]] = field(default_factory=dict)  # With the reason.


class Buffer:
    def __init__(self, config: TrainingConfig, cursor: Cursor, play: Callable[[int, int], Awaitable[Group]]) -> None:
        """`play` makes the group at a position, on a version or a later one."""
        self.versions = VersionSteps()
        self._config = config
        self._cursor = cursor
        self._play = play
        self._published = self._taken = 0  # Both count steps.
        self._playing: dict[asyncio.Task[Group], int] = {}
        self._ready: deque[tuple[int, Group]] = deque()
        self._dropped: dict[int, tuple[Group, str]] = {}
        self._drops_in_a_row = 0
        self._failure: BaseException | None = None
        self._changed = tasks.Signal()
        self._idle_since: float | None = None
        self._idle_seconds = 0.0

    def advance(self, version: int, step: int) -> None:
        """The fleet now serves `step` as `version`, which makes room for more groups."""
        self.versions.record(version, step)
        self._published = self._taken = step
        self._fill()

    async def take(self) -> Batch:
        """The next step's groups. Fewer, or none, only when the data has run out."""
        size = self._config.batch.prompts
        for position, group in [each for each in self._ready if self._is_stale(each[1])]:
            self._ready.remove((position, group))
            self._dropped[position] = group, "stale"
        self._fill()
        # Each request has a deadline of its own, and `patience` bounds the drops.
        await self._changed.until(lambda: self._failure or len(self._ready) >= size or not self._playing, None)
        if self._failure:
            raise self._failure
        groups = dict(sorted(self._ready.popleft() for _ in range(min(size, len(self._ready)))))
        batch = Batch(groups, [self._age(group) for group in groups.values()], self._dropped)
        self._dropped = {}
        self._taken += 1
        return batch

    def take_idle_seconds(self) -> float:
        """How long, since the last call, nothing was being generated."""
        self._count_idleness()
        seconds, self._idle_seconds = self._idle_seconds, 0.0
        return seconds

    async def close(self) -> None:
        self._failure = self._failure or asyncio.CancelledError()
        await tasks.cancel(*self._playing)

    def _count_idleness(self) -> None:
        now = time.monotonic()
        self._idle_seconds += now - (self._idle_since or now)
        self._idle_since = None if self._playing else now

    def _age(self, group: Group) -> int:
        """How many steps old its oldest token will be in the next batch."""
        return self._taken - self.versions.step_of(min(group.versions))

    def _is_stale(self, group: Group) -> bool:
        return self._age(group) > self._config.max_staleness

    def _fill(self) -> None:
        last_step = self._published + self._config.max_staleness + 1
        steps = min(last_step, self._config.steps or last_step) - self._taken
        while not self._failure and len(self._playing) + len(self._ready) < steps * self._config.batch.prompts:
            position = self._cursor.take()
            if position is None:
                break
            task = asyncio.ensure_future(self._play(position, self.versions.latest))
            self._playing[task] = position
            task.add_done_callback(self._arrive)
        self._count_idleness()

    def _arrive(self, task: "asyncio.Task[Group]") -> None:
        position = self._playing.pop(task)
        if task.cancelled():
            return
        if error := task.exception():
            self._failure = self._failure or error
        else:
            self._admit(position, task.result())
            self._fill()
        self._changed.notify()

    def _admit(self, position: int, group: Group) -> None:
        reason = "stale" if self._is_stale(group) else self._unfit(group)
        if reason is None:
            self._ready.append((position, group))
            self._drops_in_a_row = 0
            return
        self._dropped[position] = group, reason
        self._drops_in_a_row += reason != "stale"
        if self._drops_in_a_row >= self._config.filter.patience * self._config.batch.prompts:
            scores = [each.score.overall for each in group.trajectories]
            message = f"{self._drops_in_a_row} groups in a row were dropped, the last as {reason} with rewards {scores}"
            self._failure = self._failure or BatonError(f"{message}: there is nothing to learn from (filter.patience)")

    def _unfit(self, group: Group) -> str | None:
        rule = self._config.filter
        if not group.scored or (self._config.advantage.function == "remax" and group.greedy_score is None):
            return "unscored"
        if not rule.equal_rewards and rule.low is None and rule.high is None:
            return None
        fields = [each.score.others | {"overall": each.score.overall or 0.0} for each in group.scored]
        values = [each[rule.key] for each in fields if rule.key in each]
        if not values:
            return f"without the key {rule.key!r}"
        mean = sum(values) / len(values)
        outside = (rule.low is not None and mean <= rule.low) or (rule.high is not None and mean >= rule.high)
        return "filtered" if outside or (rule.equal_rewards and min(values) == max(values)) else None
