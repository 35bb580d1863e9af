"""A run's place in its data. Each prompt is settled (trained or dropped) exactly once an epoch.

A position counts prompts from the start of the run. Those handed out and not yet settled are part of
the state, and come first after a restart.
"""

from collections import deque
from typing import Any

import numpy as np


class Cursor:
    def __init__(self, size: int, epochs: int | None, seed: int, shuffle: bool) -> None:
        self._size = size
        self._end = None if epochs is None else size * epochs
        self._seed = seed
        self._shuffle = shuffle
        self._next = 0
        self._unsettled: set[int] = set()
        self._again: deque[int] = deque()
        self._orders: dict[int, Any] = {}

    def take(self) -> int | None:
        """The next position, or None after the last epoch."""
        if self._again:
            return self._again.popleft()
        if self._end is not None and self._next >= self._end:
            return None
        self._unsettled.add(self._next)
        self._next += 1
        return self._next - 1

    def settle(self, position: int) -> None:
        self._unsettled.remove(position)

    def locate(self, position: int) -> tuple[int, int]:
        """Its epoch, and its index in the dataset."""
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
        return {**order, "next": self._next, "unsettled": sorted(self._unsettled)}

    def restore(self, state: dict[str, Any]) -> bool:
        """False if the data's size or order has changed, in which case the epoch starts again."""
        if any(state[key] != self.state()[key] for key in ("size", "seed", "shuffle")):
            self._next = min([state["next"], *state["unsettled"]]) // state["size"] * self._size
            return False
        self._next, self._unsettled, self._again = (state["next"], set(state["unsettled"]), deque(state["unsettled"]))
        return True
