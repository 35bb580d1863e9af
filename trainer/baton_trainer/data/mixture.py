"""A run's position in its datasets, which are shuffled separately and mixed in integer ratios."""

import base64
import math
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_trainer.config import TrainingConfig
from baton_trainer.data.retirement import Retirement


class Cursor:
    """Hands out each row once an epoch, also after a resume on other rows or in another order."""

    def __init__(self, size: int, epochs: int | None, seed: int, shuffle: bool) -> None:
        self._size = size
        self._end = None if epochs is None else size * epochs
        self._seed = seed
        self._shuffle = shuffle
        self._next = 0
        self._pending: set[int] = set()
        self._replay: deque[int] = deque()
        self._orders: dict[int, Any] = {}
        # After such a resume, this marks the positions from `_done_from` on whose rows were consumed before it.
        self._done = np.zeros(0, bool)
        self._done_from = 0

    def take(self) -> int | None:
        """Returns the next row's position, counted from the first epoch's start, or None after the last epoch."""
        if self._replay:
            return self._replay.popleft()
        while self._next - self._done_from < len(self._done) and self._done[self._next - self._done_from]:
            self._next += 1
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
        return epoch, int(self._order(epoch)[offset]) if self._shuffle else offset

    def left(self, epochs: int) -> int:
        """Returns how many rows are still to be consumed before so many epochs are complete."""
        ahead = max(self._size * epochs - self._next, 0)
        return ahead - int(self._done[self._next - self._done_from :][:ahead].sum()) + len(self._pending)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"size": self._size, "seed": self._seed, "shuffle": self._shuffle}
        state |= {"next": self._next, "unsettled": sorted(self._pending)}
        if self._next - self._done_from < len(self._done):
            bits = zlib.compress(np.packbits(self._done).tobytes())
            state["done"] = {"from": self._done_from, "count": len(self._done), "bits": base64.b64encode(bits).decode()}
        return state

    def restore(self, state: Mapping[str, Any], old_rows: NDArray[np.int64] | None = None) -> bool:
        """Resumes from `state`. If rows have changed, `old_rows` has each one's earlier index, or -1 for a new row.

        Returns False if the size has changed and `old_rows` is not known. The epoch then starts again.
        """
        if old_rows is None and state["size"] != self._size:
            self._next = min([state["next"], *state["unsettled"]]) // state["size"] * self._size
            return False
        if old_rows is None and (state["seed"], state["shuffle"]) == (self._seed, self._shuffle):
            self._load(state)
            return True
        old = Cursor(state["size"], None, state["seed"], state["shuffle"])
        old._load(state)
        self._take_over(old, np.arange(self._size) if old_rows is None else old_rows)
        return True

    def _load(self, state: Mapping[str, Any]) -> None:
        self._next = state["next"]
        self._pending = set(state["unsettled"])
        self._replay = deque(state["unsettled"])
        if "done" in state:
            bits = np.frombuffer(zlib.decompress(base64.b64decode(state["done"]["bits"])), np.uint8)
            self._done = np.unpackbits(bits, count=state["done"]["count"]).astype(bool)
            self._done_from = state["done"]["from"]

    def _take_over(self, old: "Cursor", old_rows: NDArray[np.int64]) -> None:
        """Goes back to the start of the epoch that `old` was in, and marks the rows that it consumed since."""
        # An epoch that has only just ended is opened again, so that it also trains the rows that are new.
        last_settled = max(min([old._next, *old._pending]) - 1, old._done_from)
        first_epoch = last_settled // old._size
        end_epoch = math.ceil(max(old._next, old._done_from + len(old._done)) / old._size)
        done = [np.zeros(0, bool)]
        for epoch in range(first_epoch, end_epoch):
            by_row = old._consumed_rows(epoch)[old_rows] & (old_rows >= 0)
            done.append(by_row[self._order(epoch)])
        self._done = np.concatenate(done)
        self._done_from = first_epoch * self._size
        self._next = self._done_from

    def _consumed_rows(self, epoch: int) -> NDArray[np.bool_]:
        positions = np.arange(epoch * self._size, (epoch + 1) * self._size)
        by_position = (positions < self._next) & ~np.isin(positions, list(self._pending))
        done = self._done[epoch * self._size - self._done_from :][: self._size]
        by_position[: len(done)] |= done
        by_row = np.empty(self._size, bool)
        by_row[self._order(epoch)] = by_position
        return by_row

    def _order(self, epoch: int) -> Any:
        if not self._shuffle:
            return np.arange(self._size)
        if epoch not in self._orders:
            self._orders.pop(epoch - 2, None)
            # RandomState, unlike numpy's newer generators, promises the same order in every release.
            self._orders[epoch] = np.random.RandomState([self._seed, epoch]).permutation(self._size)
        return self._orders[epoch]


class Mixture:
    """Holds a cursor for each dataset, and says how many prompts each gives to a step."""

    def __init__(self, config: TrainingConfig, sizes: Mapping[str, int]) -> None:
        self._ratios = {name: dataset.ratio for name, dataset in config.trained_sources.items()}
        self._step_size = config.batch.prompts
        self._is_single = not config.datasets
        # In a mixture the smaller datasets repeat, until every dataset has finished its epochs.
        passes = config.passes if self._is_single else None
        self.cursors = {
            name: Cursor(sizes[name], passes, config.seed, dataset.data.shuffle)
            for name, dataset in config.trained_sources.items()
        }
        retire_after = config.filter.retire_after
        self.retirements = {name: Retirement(size, retire_after) for name, size in sizes.items() if retire_after}
        by_data = config.passes and max(self._steps_to_use(name, size * config.passes) for name, size in sizes.items())
        # `total_steps` is an upper bound: the data runs out sooner if some prompt groups are dropped.
        self.total_steps: int = min(limit for limit in (config.steps, by_data) if limit)
        self.last_step: float = (config.steps or math.inf) if self._is_single else self.total_steps

    def quota(self, after_step: int, steps: int) -> dict[str, int]:
        """Returns how many prompts each dataset gives to the `steps` steps after `after_step`."""
        start = after_step * self._step_size
        end = (after_step + steps) * self._step_size
        return {name: self._count(name, end) - self._count(name, start) for name in self._ratios}

    def quota_of_first(self, prompts: int, after_step: int, steps: int) -> dict[str, int]:
        """Returns the quota of only the first `prompts` places in each of those steps."""
        starts = [step * self._step_size for step in range(after_step, after_step + steps)]
        return {
            name: sum(self._count(name, start + prompts) - self._count(name, start) for start in starts)
            for name in self._ratios
        }

    def take(self, name: str, count: int) -> list[int]:
        """Returns the dataset's next `count` positions, or fewer at its end. It passes over retired prompts."""
        cursor = self.cursors[name]
        retirement = self.retirements.get(name)
        positions: list[int] = []
        while len(positions) < count:
            position = cursor.take()
            if position is None:
                break
            if retirement and retirement.passes_over(*cursor.locate(position)):
                cursor.consume(position)
            else:
                positions.append(position)
        return positions

    def state(self) -> dict[str, Any]:
        states = {name: cursor.state() for name, cursor in self.cursors.items()}
        return states[""] if self._is_single else {"datasets": states}

    @staticmethod
    def cursor_states(state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns each dataset's part of what `state` returned."""
        states: Mapping[str, Any] = state.get("datasets", {"": state})
        return states

    def _offset(self, name: str) -> int:
        return sum(list(self._ratios.values())[: list(self._ratios).index(name)])

    def _count(self, name: str, prompts: int) -> int:
        """Returns how many of the run's first `prompts` prompts come from this dataset."""
        rounds, rest = divmod(prompts, sum(self._ratios.values()))
        return rounds * self._ratios[name] + min(max(rest - self._offset(name), 0), self._ratios[name])

    def _steps_to_use(self, name: str, prompts: int) -> int:
        rounds, rest = divmod(prompts - 1, self._ratios[name])
        return math.ceil((rounds * sum(self._ratios.values()) + self._offset(name) + rest + 1) / self._step_size)
