"""The source of a supervised run: each row of the data is a group of one trajectory, and nothing is generated."""

import asyncio
import statistics
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from baton_trainer.data.demonstrations import Demonstrations
from baton_trainer.data.tasks import Tasks
from baton_trainer.rollouts.source import Source
from baton_trainer.types import Group, Score, StepGroups, StepRecord, Trajectory, Validation


class DemonstrationSource(Source):
    async def batches(self, before_waiting: Callable[[], Awaitable[None]]) -> AsyncIterator[StepGroups]:
        while self._step < self._mixture.last_step and (groups := await asyncio.to_thread(self._take)).trained:
            yield groups

    def settle(self, groups: StepGroups, advantages: Sequence[float]) -> StepRecord:
        length = statistics.fmean(group.trajectories[0].length for group in groups.trained.values())
        return StepRecord({"response/length": length}, self._settle_prompts(groups), samples=[])

    async def validate(self, version: int) -> Validation:
        def read() -> list[Group]:
            limit, held_out = self._config.validation.limit, self._inputs.held_out
            return [_group(name, own, index) for name, own in held_out.items() for index in range(len(own))[:limit]]

        return Validation(version, {}, [], await asyncio.to_thread(read))

    def _take(self) -> StepGroups:
        groups = StepGroups(ages=[0])
        for name, count in self._mixture.quota(self._step, 1).items():
            cursor = self._mixture.cursors[name]
            for position in [each for _ in range(count) if (each := cursor.take()) is not None]:
                groups.trained[name, position] = _group(name, self._inputs.train[name], cursor.locate(position)[1])
        return groups


def _group(dataset: str, rows: Tasks, index: int) -> Group:
    assert isinstance(rows, Demonstrations)
    task = rows[index]
    return Group(task, [Trajectory(rows.segments(task), None, Score(0.0))], dataset=dataset)
