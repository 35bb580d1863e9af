"""Records what the trainer and each replica did when, for the run page."""

import time
from collections import defaultdict
from collections.abc import Iterable

# A lane is a replica's id, or one of these two.
TRAINER = "the trainer"
EVERY_REPLICA = "every replica"
# What a replica may be doing. Where several hold at once, the first counts.
ASLEEP = "asleep, while the trainer has its GPUs"
LOADING = "loading weights"
GENERATING = "generating"
# What the trainer may be doing.
WAITING = "waiting for rollouts"
TRAINING = "training"
PUBLISHING = "sending weights"
COMPARING = "checking the replicas"
VALIDATING = "validating"
SAVING = "saving"

_JOIN_SECONDS = 0.01

Interval = tuple[float, float]


class Timeline:
    """Holds intervals, in seconds since the epoch, until they are taken for a step's row."""

    def __init__(self) -> None:
        self._intervals: defaultdict[tuple[str, str], list[Interval]] = defaultdict(list)
        self._current: dict[str, tuple[str, float]] = {}

    def add(self, lane: str, activity: str, began: float, ended: float) -> None:
        self._intervals[lane, activity].append((began, ended))

    def switch(self, lane: str, activity: str | None) -> None:
        """Ends what the lane was doing, and begins `activity` unless that is None."""
        now = time.time()
        if lane in self._current:
            self.add(lane, *self._current.pop(lane), now)
        if activity is not None:
            self._current[lane] = (activity, now)

    def take(self) -> list[list[str | float]]:
        """Returns `[lane, activity, began, ended]` for all that has happened since the last call."""
        for lane, (activity, _) in list(self._current.items()):
            self.switch(lane, activity)
        taken: list[list[str | float]] = []
        for (lane, activity), intervals in self._intervals.items():
            taken += [[lane, activity, round(began, 3), round(ended, 3)] for began, ended in joined(intervals)]
        self._intervals.clear()
        return taken


def joined(intervals: Iterable[Interval]) -> list[Interval]:
    """Returns the union of the intervals, in order."""
    union: list[Interval] = []
    for began, ended in sorted(intervals):
        if union and began <= union[-1][1] + _JOIN_SECONDS:
            union[-1] = (union[-1][0], max(union[-1][1], ended))
        else:
            union.append((began, ended))
    return union
