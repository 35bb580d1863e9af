"""A run's source of scored groups: its datasets, their environments, and the buffer between them and the trainer."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

from baton import BatonError
from baton_trainer.config import TrainingConfig
from baton_trainer.data.mixture import Mixture
from baton_trainer.rollouts import excerpts, summaries
from baton_trainer.rollouts.buffer import Buffer
from baton_trainer.rollouts.environments.runner import Environment
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.rollouts.validation import validate
from baton_trainer.types import Group, Place, Prompts, StepGroups, StepRecord, Task, Validation

# A run fails if its data ends in a whole batch of groups without a reward, and in at least this many.
_MIN_UNSCORED_GROUPS = 4


class Rollouts:
    def __init__(self, config: TrainingConfig, inputs: Inputs, environments: Mapping[str, Environment]) -> None:
        self._config, self._inputs, self._environments = config, inputs, environments
        self._mixture = Mixture(config, inputs.sizes)
        self._buffer = Buffer(config, self._mixture, self._play, lambda place: len(self._task_at(place).prompt_ids))
        self._step = 0
        self.total_steps = self._mixture.total_steps
        self.dropped_at_end: Prompts = {}  # Those after the last step. They stay unsettled, since no step holds them.

    async def aclose(self) -> None:
        await self._buffer.close()

    def state(self) -> dict[str, Any]:
        return {
            "cursor": self._mixture.state(),
            "data": {name: each.digest for name, each in self._inputs.train.items()},
        }

    def restore(self, notes: Mapping[str, Any]) -> list[str]:
        same_data = self._mixture.restore(notes["cursor"])
        remarks = [] if same_data else ["the data's size or order changed, so this epoch starts again"]
        if same_data and notes.get("data") not in (None, self.state()["data"]):
            remarks.append(
                "the data has as many rows as before, but other prompts or answers; it goes on at the same place"
            )
        if notes["step"] >= self.total_steps:
            remarks.append(
                f"the run has {self.total_steps} steps, so nothing is left to train; raise steps or epochs to go on"
            )
        return remarks

    def advance(self, committed: "asyncio.Future[int]", step: int) -> None:
        """`step` is trained. Its weights count against `max_staleness` only once `committed` gives their version.

        Nothing is generated before the first commit.
        """

        def note(_: object) -> None:
            if not committed.cancelled():
                error = committed.exception()
                self._buffer.fail(error) if error else self._buffer.advance(committed.result(), step)

        self._step = step
        note(committed) if committed.done() else committed.add_done_callback(note)

    async def batches(self, before_waiting: Callable[[], Awaitable[None]]) -> AsyncIterator[StepGroups]:
        """Each step's groups, until the run's steps or its data end. No token is older than `max_staleness`.

        `before_waiting` is called whenever a batch is not whole yet.
        """
        while self._step < self._mixture.last_step:
            groups = await self._buffer.take(before_waiting)
            if not groups.trained:
                self._require_a_sound_end(groups)
                self.dropped_at_end = self._prompts_of(groups)
                return
            yield groups

    def settle(self, groups: StepGroups, advantages: Sequence[float]) -> StepRecord:
        """Marks the groups' prompts as done for this epoch, so that a resumed run does not play them again.

        `advantages` has one for each scored trajectory of the trained groups.
        """
        for name, position in (*groups.trained, *groups.dropped):
            self._mixture.cursors[name].settle(position)
        metrics = summaries.of_step(groups) | {"time/replica_wait": self._buffer.take_idle_seconds()}
        trained, count = list(groups.trained.values()), self._config.logging.samples
        samples = excerpts.samples(trained, advantages, count, self._inputs.promptings, self._buffer.versions.step_of)
        return StepRecord(metrics, self._prompts_of(groups), samples)

    async def validate(self, version: int) -> Validation:
        return await validate(self._config, self._inputs.held_out, self._environments, version)

    def _prompts_of(self, groups: StepGroups) -> Prompts:
        def entry(place: Place, group: Group) -> dict[str, Any]:
            name, position = place
            epoch, _ = self._mixture.cursors[name].locate(position)
            return ({"dataset": name} if name else {}) | {"epoch": epoch, "row": group.task.row_number}

        return {
            "trained": [entry(place, group) for place, group in groups.trained.items()],
            "dropped": [
                entry(place, group) | {"reason": reason, "lengths": [each.length for each in group.trajectories]}
                for place, (group, reason) in groups.dropped.items()
            ],
        }

    def _require_a_sound_end(self, leftovers: StepGroups) -> None:
        """A reward that gives only None or NaN can use up a small dataset before `filter.patience` notices."""
        if self._step == 0:
            reasons = ", ".join(sorted({reason for _, reason in leftovers.dropped.values()}))
            raise BatonError(f"every group was dropped ({reasons}): there is nothing to learn from")
        if (count := self._buffer.unscored_in_a_row) >= max(self._config.batch.prompts, _MIN_UNSCORED_GROUPS):
            raise BatonError(f"the last {count} groups had no reward but None or NaN: there is nothing to learn from")

    def _task_at(self, place: Place) -> Task:
        name, position = place
        return self._inputs.train[name][self._mixture.cursors[name].locate(position)[1]]

    async def _play(self, place: Place, min_version: int) -> Group:
        name, position = place
        return await self._environments[name].training_group(self._config, self._task_at(place), position, min_version)
