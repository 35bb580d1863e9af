"""When a run scores its held-out data, and the order of what that takes."""

from collections.abc import Awaitable, Callable, Sequence

from baton_trainer.config import TrainingConfig
from baton_trainer.run.records import Records
from baton_trainer.run.updates import FleetUpdates
from baton_trainer.types import Group, Validation, by_set


class Validations:
    """Validates each step at most once, also across resumes, and always on one version of the weights."""

    def __init__(
        self,
        config: TrainingConfig,
        weights: FleetUpdates,
        validate: Callable[[int, int], Awaitable[Validation]],
        held_out_loss: Callable[[Sequence[Group]], Awaitable[float]],
    ) -> None:
        """`validate` runs the held-out tasks for the given step and version."""
        self._config = config
        self._weights = weights
        self._validate = validate
        self._held_out_loss = held_out_loss
        self._done: set[int] = set()

    def resume(self, records: Records) -> None:
        self._done = {row["step"] for row in records.rows("validation")}

    def is_scheduled(self, step: int) -> bool:
        rules = self._config.validation
        if step == 0:
            return rules.before
        return rules.every is not None and step % rules.every == 0

    def is_missing(self, step: int) -> bool:
        has_data = any(dataset.data.validation for dataset in self._config.sources.values())
        return has_data and step not in self._done

    async def run(self, step: int) -> Validation:
        version = await self._weights.committed_version()
        await self._weights.wake_replicas()
        result = await self._validate(step, version)
        if self._config.has_held_out_loss and any(group.scored for group in result.groups):
            await self._weights.give_turn_to_trainer()
            result.metrics["loss"] = await self._held_out_loss(result.groups)
            for name, groups in by_set(result.groups).items():
                if any(group.scored for group in groups):
                    result.metrics[f"sets/{name}/loss"] = await self._held_out_loss(groups)
        self._done.add(step)
        return result
