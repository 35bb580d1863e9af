"""Keeps prompts that teach nothing from being generated in every epoch."""

import base64
import zlib

import numpy as np
from numpy.typing import NDArray

LONGEST_STREAK = 255
RETRY_EPOCHS = 8  # A retired prompt is tried in one of so many epochs.


class Retirement:
    """Counts for each row of a dataset how many times in a row its rewards were all equal."""

    def __init__(self, size: int, retire_after: int) -> None:
        self._retire_after = retire_after
        self._streaks = np.zeros(size, np.uint8)

    def count_retired(self) -> int:
        return int(np.count_nonzero(self._streaks >= self._retire_after))

    def passes_over(self, epoch: int, row: int) -> bool:
        """The rows take turns, so that every epoch tries the same share of the retired ones."""
        return bool(self._streaks[row] >= self._retire_after and (epoch + row) % RETRY_EPOCHS)

    def record(self, row: int, has_equal_rewards: bool) -> None:
        self._streaks[row] = min(int(self._streaks[row]) + 1, LONGEST_STREAK) if has_equal_rewards else 0

    def state(self) -> str:
        return base64.b64encode(zlib.compress(self._streaks.tobytes())).decode()

    def restore(self, state: str, old_rows: NDArray[np.int64] | None) -> None:
        """If rows have changed, `old_rows` has each one's earlier index, or -1 for a new row."""
        saved = np.frombuffer(zlib.decompress(base64.b64decode(state)), np.uint8)
        if old_rows is None:
            self._streaks[:] = saved
        else:
            self._streaks[:] = np.where(old_rows >= 0, saved[old_rows], 0)
