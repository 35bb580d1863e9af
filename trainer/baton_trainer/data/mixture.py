"""A run's datasets, mixed by whole ratios. Each has a cursor, and so an order, of its own.

The steps' prompts follow one repeating pattern, such as AAABB for 3:2, so what a step leaves over goes to the next.
"""

import math
from collections.abc import Mapping
from typing import Any

from baton_trainer.config import TrainingConfig
from baton_trainer.data.cursor import Cursor


class Mixture:
    def __init__(self, config: TrainingConfig, sizes: Mapping[str, int]) -> None:
        self._ratios = {name: dataset.ratio for name, dataset in config.sources.items()}
        self._step_size = config.batch.prompts
        self._is_plain = not config.datasets
        # In a mixture the smaller datasets repeat, until the last one has made its passes.
        passes = config.passes if self._is_plain else None
        self.cursors = {
            name: Cursor(sizes[name], passes, config.seed, dataset.data.shuffle)
            for name, dataset in config.sources.items()
        }
        by_data = config.passes and max(self._steps_to_use(name, size * config.passes) for name, size in sizes.items())
        # For the schedule and the display. Dropped groups use up data too, so a plain run may end sooner.
        self.total_steps: int = min(limit for limit in (config.steps, by_data) if limit)
        self.last_step: float = (config.steps or math.inf) if self._is_plain else self.total_steps

    def quota(self, after_step: int, steps: int) -> dict[str, int]:
        """How many prompts of each dataset those steps take."""
        start, end = after_step * self._step_size, (after_step + steps) * self._step_size
        return {name: self._count(name, end) - self._count(name, start) for name in self._ratios}

    def state(self) -> dict[str, Any]:
        states = {name: cursor.state() for name, cursor in self.cursors.items()}
        return states[""] if self._is_plain else {"datasets": states}

    def restore(self, state: Mapping[str, Any]) -> bool:
        """False if some dataset is new, or has changed and starts its epoch again."""
        states = state.get("datasets", {"": state})
        restored = [name in states and cursor.restore(states[name]) for name, cursor in self.cursors.items()]
        return all(restored)

    def _offset(self, name: str) -> int:
        return sum(list(self._ratios.values())[: list(self._ratios).index(name)])

    def _count(self, name: str, prompts: int) -> int:
        """Among the run's first so many prompts."""
        rounds, rest = divmod(prompts, sum(self._ratios.values()))
        return rounds * self._ratios[name] + min(max(rest - self._offset(name), 0), self._ratios[name])

    def _steps_to_use(self, name: str, prompts: int) -> int:
        rounds, rest = divmod(prompts - 1, self._ratios[name])
        return math.ceil((rounds * sum(self._ratios.values()) + self._offset(name) + rest + 1) / self._step_size)
