"""A run's position in its datasets, which are shuffled separately and mixed in integer ratios."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from baton_trainer.config import TrainingConfig


class Cursor:
    def __init__(self, size: int, epochs: int | None, seed: int, shuffle: bool) -> None:
        self._size = size
        self._end = None if epochs is None else size * epochs
        self._seed = seed
        self._shuffle = shuffle
        self._next = 0
        self._pending: set[int] = set()
        self._replay: deque[int] = deque()
        self._orders: dict[int, Any] = {}

    def take(self) -> int | None:
        """Returns the next row's position, counted from the first epoch's start, or None after the last epoch."""
        if self._replay:
            return self._replay.popleft()
        if self._end is not None and self._next >= self._end:
            return None
        self._pending.add(self._next)
        self._next += 1
        return self._next - 1

    def consume(self, position: int) -> None:
        self._pending.remove(position)

    def locate(self, position: int) -> tuple[int, int]:
        """`position` counts rows across epochs. Returns its epoch and the dataset row, after any shuffling."""
        epoch, offset = divmod(position, self._size)
        if not self._shuffle:
            return epoch, offset
        if epoch not in self._orders:
            self._orders.pop(epoch - 2, None)
            # RandomState, unlike numpy's newer generators, promises the same order in every release.
            self._orders[epoch] = np.random.RandomState([self._seed, epoch]).permutation(self._size)
        return epoch, int(self._orders[epoch][offset])

    def state(self) -> dict[str, Any]:
        order = {"size": self._size, "seed": self._seed, "shuffle": self._shuffle}
        return {**order, "next": self._next, "unsettled": sorted(self._pending)}

    def restore(self, state: dict[str, Any]) -> bool:
        """Resumes from `state`. If the data's size or order has changed, restarts the epoch and returns False."""
        if any(state[key] != self.state()[key] for key in ("size", "seed", "shuffle")):
            self._next = min([state["next"], *state["unsettled"]]) // state["size"] * self._size
            return False
        self._next, self._pending, self._replay = (state["next"], set(state["unsettled"]), deque(state["unsettled"]))
        return True


class Mixture:
    def __init__(self, config: TrainingConfig, sizes: Mapping[str, int]) -> None:
        self._ratios = {name: dataset.ratio for name, dataset in config.sources.items()}
        self._step_size = config.batch.prompts
        self._is_single = not config.datasets
        # In a mixture the smaller datasets repeat, until every dataset has finished its epochs.
        passes = config.passes if self._is_single else None
        self.cursors = {
            name: Cursor(sizes[name], passes, config.seed, dataset.data.shuffle)
            for name, dataset in config.sources.items()
        }
        by_data = config.passes and max(self._steps_to_use(name, size * config.passes) for name, size in sizes.items())
        # `total_steps` is an upper bound: the data runs out sooner if some prompt groups are dropped.
        self.total_steps: int = min(limit for limit in (config.steps, by_data) if limit)
        self.last_step: float = (config.steps or math.inf) if self._is_single else self.total_steps

    def quota(self, after_step: int, steps: int) -> dict[str, int]:
        """Returns how many prompts each dataset gives to the `steps` steps after `after_step`."""
        start, end = after_step * self._step_size, (after_step + steps) * self._step_size
        return {name: self._count(name, end) - self._count(name, start) for name in self._ratios}

    def state(self) -> dict[str, Any]:
        states = {name: cursor.state() for name, cursor in self.cursors.items()}
        return states[""] if self._is_single else {"datasets": states}

    def restore(self, state: Mapping[str, Any]) -> bool:
        states = state.get("datasets", {"": state})
        restored = [name in states and cursor.restore(states[name]) for name, cursor in self.cursors.items()]
        return all(restored)

    def _offset(self, name: str) -> int:
        return sum(list(self._ratios.values())[: list(self._ratios).index(name)])

    def _count(self, name: str, prompts: int) -> int:
        """Returns how many of the run's first `prompts` prompts come from this dataset."""
        rounds, rest = divmod(prompts, sum(self._ratios.values()))
        return rounds * self._ratios[name] + min(max(rest - self._offset(name), 0), self._ratios[name])

    def _steps_to_use(self, name: str, prompts: int) -> int:
        rounds, rest = divmod(prompts - 1, self._ratios[name])
        return math.ceil((rounds * sum(self._ratios.values()) + self._offset(name) + rest + 1) / self._step_size)
