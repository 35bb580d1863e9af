"""A run's source of scored groups: its datasets, their environments, and the buffer between them and the trainer."""

import asyncio
import bisect
import functools
import statistics
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton import BatonError
from baton_trainer.config import TrainingConfig
from baton_trainer.data.contents import Change
from baton_trainer.data.demonstrations import Demonstrations
from baton_trainer.data.mixture import Mixture
from baton_trainer.data.tasks import Tasks
from baton_trainer.rollouts import summaries
from baton_trainer.rollouts.buffer import Buffer
from baton_trainer.rollouts.describing import Describer
from baton_trainer.rollouts.environments.runner import Environment
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.rollouts.validation import held_out_rows, validate
from baton_trainer.types import (
    Group,
    PromptIndex,
    Prompts,
    ReplicaCheck,
    RolloutRows,
    Score,
    StepGroups,
    StepRecord,
    Task,
    Trajectory,
    Validation,
)

# A run fails if none of its last max(batch.prompts, this many) groups got a reward.
_MIN_UNSCORED_GROUPS = 4


class Source(ABC):
    """Gives the training loop its groups, and keeps the run's position in the data."""

    def __init__(self, config: TrainingConfig, inputs: Inputs) -> None:
        self.tokenizer = inputs.encoder.tokenizer
        self._config = config
        self._inputs = inputs
        self._mixture = Mixture(config, inputs.sizes)
        self._step = 0
        self.total_steps = self._mixture.total_steps
        self.dropped_at_end = StepRecord({}, {})

    @property
    def has_steps_left(self) -> bool:
        return self._step < self._mixture.last_step

    async def arriving(
        self, least_share: float, before_waiting: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[StepGroups]:
        """Yields some of the next step's groups at a time, for as long as its others are still being generated."""
        return
        yield

    @abstractmethod
    async def take(self, before_waiting: Callable[[], Awaitable[None]], check: ReplicaCheck) -> StepGroups:
        """Returns the next step's whole batch, which is empty at the data's end.

        `before_waiting` is awaited if the batch is not ready yet.
        """

    @abstractmethod
    def consume(self, groups: StepGroups, advantages: Mapping[int, float]) -> StepRecord:
        """Marks the groups' prompts as done for this epoch, so that a resumed run does not take them again.

        `advantages` has the mean advantage of each trained trajectory, by its `id`.
        """

    @abstractmethod
    async def validate(self, step: int, version: int) -> Validation: ...

    def advance(self, committed: "asyncio.Future[int]", step: int) -> None:
        """Records that `step` is trained. `committed` resolves to its weight version once the fleet serves it."""
        self._step = step

    async def aclose(self) -> None:  # noqa: B027
        """Cancels running rollouts."""

    def state(self) -> dict[str, Any]:
        contents = {name: rows.contents.save(self._config.run_dir) for name, rows in self._inputs.train.items()}
        return {
            "cursor": self._mixture.state(),
            "contents": contents,
            "held_out": self._held_out_digests(),
            "total_steps": self.total_steps,
            "retirement": {name: retirement.state() for name, retirement in self._mixture.retirements.items()},
        }

    def restore(self, notes: Mapping[str, Any]) -> list[str]:
        remarks = []
        same_data = True
        states = Mixture.cursor_states(notes["cursor"])
        for name, cursor in self._mixture.cursors.items():
            title = f"the dataset {name}" if name else "the data"
            if name not in states:
                remarks.append(f"{title} is new to this run, and starts at its first row")
                same_data = False
                continue
            change = self._change_in(name, notes)
            if not cursor.restore(states[name], change.old_rows):
                remarks.append(f"{title} has another size, and its earlier rows are unknown, so its epoch starts again")
                same_data = False
                continue
            if change.description:
                remarks.append(f"{title} changed: {change.description}")
            if name in self._mixture.retirements and name in notes.get("retirement", {}):
                self._mixture.retirements[name].restore(notes["retirement"][name], change.old_rows)
            same_data = same_data and change.has_same_prompts
        if notes.get("held_out") not in (None, self._held_out_digests()):
            remarks.append("the held-out data changed, so later validations do not compare with the earlier ones")
        planned = self.total_steps
        self.total_steps = self._total_after_resume(notes, same_data)
        if self._config.datasets:  # A mixture's data never runs out, so only this number ends it.
            self._mixture.last_step = self.total_steps
        if self.total_steps != planned and notes["step"] < self.total_steps:
            remarks.append(f"the data that is left lasts until step {self.total_steps}, where the schedule now ends")
        if notes["step"] >= self.total_steps:
            remarks.append(
                f"the run has {self.total_steps} steps, so nothing is left to train; raise steps or epochs to go on"
            )
        return remarks

    def _change_in(self, name: str, notes: Mapping[str, Any]) -> Change:
        contents = self._inputs.train[name].contents
        if "contents" in notes:
            # The checkpoint may be a link to another run's, or a copy of it.
            run_dirs = [self._config.run_dir, Path(notes["config"]["run_dir"])]
            return contents.change_since(notes["contents"][name], run_dirs)
        return contents.change_since_format_2(notes.get("data", {}).get(name))

    def _held_out_digests(self) -> dict[str, str]:
        return {name: rows.contents.digest for name, rows in self._inputs.held_out.items()}

    def _total_after_resume(self, notes: Mapping[str, Any], same_data: bool) -> int:
        """Returns the run's last step. The steps so far may have had another size, or other data."""
        config = self._config
        if config.passes is None:
            return self.total_steps
        total: int = notes["step"] + self._steps_left(notes["step"], config.passes)
        if same_data and _pace(notes.get("config", {})) == _pace(config.model_dump(mode="json")):
            # Dropped groups use up data too, but a resume alone must not change the schedule.
            total = notes.get("total_steps", max(total, self.total_steps))
        return min(total, config.steps or total)

    def _steps_left(self, step: int, passes: int) -> int:
        """Returns how many steps after `step` it takes until every dataset has finished its epochs."""
        prompts_left = {name: cursor.left(passes) for name, cursor in self._mixture.cursors.items()}

        def is_enough(steps: int) -> bool:
            quota = self._mixture.quota(step, steps)
            return all(quota[name] >= count for name, count in prompts_left.items())

        ratios = sum(dataset.ratio for dataset in self._config.trained_sources.values())
        return bisect.bisect_left(range(max(prompts_left.values()) * ratios), True, key=is_enough)

    def _consume_prompts(self, groups: StepGroups) -> Prompts:
        for name, position in (*groups.trained, *groups.dropped):
            self._mixture.cursors[name].consume(position)
        return self._prompts_of(groups)

    def _prompts_of(self, groups: StepGroups) -> Prompts:
        def entry(index: PromptIndex, group: Group) -> dict[str, Any]:
            name, position = index
            epoch, _ = self._mixture.cursors[name].locate(position)
            return ({"dataset": name} if name else {}) | {"epoch": epoch, "row": group.task.row_number}

        return {
            "trained": [entry(index, group) for index, group in groups.trained.items()],
            "dropped": [
                entry(index, group) | {"reason": reason, "lengths": [sample.length for sample in group.trajectories]}
                for index, (group, reason) in groups.dropped.items()
            ],
        }


class Rollouts(Source):
    """A source of generated and scored groups, which generates ahead of the trainer."""

    def __init__(self, config: TrainingConfig, inputs: Inputs, environments: Mapping[str, Environment]) -> None:
        super().__init__(config, inputs)
        self._environments = environments
        self._buffer = Buffer(
            config, self._mixture, self._generate_group, lambda index: len(self._task_at(index).prompt_ids)
        )

    async def aclose(self) -> None:
        await self._buffer.close()

    def advance(self, committed: "asyncio.Future[int]", step: int) -> None:
        """Lets more prompt groups start once the replicas serve this step's weights, to limit staleness."""

        def on_commit(_: object) -> None:
            if committed.cancelled():
                return
            error = committed.exception()
            if error:
                self._buffer.fail(error)
            else:
                self._buffer.advance(committed.result(), step)

        super().advance(committed, step)
        for pool in self._inputs.rewards.values():
            pool.progress = {"step": step, "total_steps": self.total_steps}
        if committed.done():
            on_commit(committed)
        else:
            committed.add_done_callback(on_commit)

    def arriving(self, least_share: float, before_waiting: Callable[[], Awaitable[None]]) -> AsyncIterator[StepGroups]:
        return self._buffer.arriving(least_share, before_waiting)

    async def take(self, before_waiting: Callable[[], Awaitable[None]], check: ReplicaCheck) -> StepGroups:
        groups = await self._buffer.take(before_waiting, check)
        if not groups.trained:
            self._check_data_end(groups)
            self.dropped_at_end = StepRecord({}, self._prompts_of(groups), self._rows_of(groups, {}))
        return groups

    def consume(self, groups: StepGroups, advantages: Mapping[int, float]) -> StepRecord:
        metrics = summaries.step_metrics(groups) | {"time/replica_wait": self._buffer.take_idle_seconds()}
        metrics |= summaries.age_metrics(groups, self._buffer.versions.step_of, self._step, self._config.max_staleness)
        if self._mixture.retirements:
            self._record_equal_rewards(groups)
            metrics["prompts/retired"] = sum(own.count_retired() for own in self._mixture.retirements.values())
        metrics = metrics if self._config.has_reward else summaries.without_rewards(metrics)
        return StepRecord(metrics, self._consume_prompts(groups), self._rows_of(groups, advantages))

    async def validate(self, step: int, version: int) -> Validation:
        result = await validate(self._config, self._inputs.held_out, self._environments, version)
        describer = Describer(self._inputs.formatters, lambda _: step, {})
        return replace(result, rollouts=functools.partial(describer.rows, [(group, None) for group in result.groups]))

    def _rows_of(self, groups: StepGroups, advantages: Mapping[int, float]) -> RolloutRows:
        describer = Describer(self._inputs.formatters, self._buffer.versions.step_of, advantages)
        trained = [(group, None) for group in groups.trained.values()]
        return functools.partial(describer.rows, [*trained, *groups.dropped.values()])

    def _record_equal_rewards(self, groups: StepGroups) -> None:
        key = self._config.filter.key
        for (name, position), group in summaries.counted_groups(groups).items():
            if sum(key in sample.rewards for sample in group.scored) > 1:
                _, row = self._mixture.cursors[name].locate(position)
                self._mixture.retirements[name].record(row, group.has_equal_rewards(key))

    def _check_data_end(self, leftovers: StepGroups) -> None:
        """Raises if the data ran out before any step was trained, or if the last groups all had no reward."""
        if self._step == 0:
            reasons = ", ".join(sorted({reason for _, reason in leftovers.dropped.values()}))
            raise BatonError(f"every group was dropped ({reasons}): there is nothing to learn from")
        count = self._buffer.unscored_in_a_row
        if count >= max(self._config.batch.prompts, _MIN_UNSCORED_GROUPS):
            raise BatonError(f"the last {count} groups had no reward but None or NaN: there is nothing to learn from")

    def _task_at(self, index: PromptIndex) -> Task:
        name, position = index
        return self._inputs.train[name][self._mixture.cursors[name].locate(position)[1]]

    async def _generate_group(self, index: PromptIndex, min_version: int) -> Group:
        name, position = index
        return await self._environments[name].training_group(self._config, self._task_at(index), position, min_version)


class DemonstrationSource(Source):
    """Gives each step responses that the dataset holds, so nothing is generated."""

    async def take(self, before_waiting: Callable[[], Awaitable[None]], check: ReplicaCheck) -> StepGroups:
        return await asyncio.to_thread(self._take)

    def consume(self, groups: StepGroups, advantages: Mapping[int, float]) -> StepRecord:
        length = statistics.fmean(group.trajectories[0].length for group in groups.trained.values())
        return StepRecord({"response/length": length}, self._consume_prompts(groups))

    async def validate(self, step: int, version: int) -> Validation:
        def read() -> list[Group]:
            held_out = self._inputs.held_out
            chosen = held_out_rows(held_out, self._config.validation.limit)
            return [replace(_group(name, held_out[name], index), sets=sets) for index, name, sets in chosen]

        return Validation(version, {}, [], await asyncio.to_thread(read))

    def _take(self) -> StepGroups:
        groups = StepGroups(ages=[0])
        for name, count in self._mixture.quota(self._step, 1).items():
            cursor = self._mixture.cursors[name]
            for position in self._mixture.take(name, count):
                groups.trained[name, position] = _group(name, self._inputs.train[name], cursor.locate(position)[1])
        return groups


def _pace(config: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns the settings that decide how many steps a given amount of data lasts."""
    ratios = {name: dataset.get("ratio") for name, dataset in config.get("datasets", {}).items()}
    return config.get("steps"), config.get("epochs"), config.get("batch", {}).get("prompts"), ratios


def _group(dataset: str, rows: Tasks, index: int) -> Group:
    assert isinstance(rows, Demonstrations)
    task = rows[index]
    return Group(task, [Trajectory(rows.segments(task), None, Score(0.0))], dataset=dataset)
