"""The groups that compete for the same places in each step's batch."""

import asyncio
import bisect
from collections import Counter
from collections.abc import Callable

from baton_trainer.types import Group, PromptIndex

Entry = tuple[PromptIndex, Group]


class Lane:
    """The groups of one dataset that are meant for a step's first mini-batch, or those that are meant for its others.

    A group's lane is fixed when it starts, so its mini-batch does not depend on how long its responses are.
    """

    def __init__(self, dataset: str, is_first: bool) -> None:
        self.dataset = dataset
        self.is_first = is_first
        # Each running group maps to the weight version at which it started.
        self.running: dict[asyncio.Task[Group], int] = {}
        self.ready: list[Entry] = []  # The oldest come first, or a slow group would wait behind newer ones.
        self.claimed: list[Entry] = []  # These have a place in the next step.

    def __len__(self) -> int:
        return len(self.running) + len(self.ready) + len(self.claimed)

    def add(self, index: PromptIndex, group: Group) -> None:
        bisect.insort(self.ready, (index, group), key=lambda entry: entry[1].oldest_version)

    def claimable(self, places: int, later_places: Callable[[int], float]) -> int:
        """Returns how many more ready groups can have one of the next step's `places`.

        `later_places(version)` is how many groups the steps after it take before that version is too old. A running
        group that will find no place there keeps one in this step.
        """
        free = places - len(self.claimed)
        ready_versions = [group.oldest_version for _, group in self.ready]
        running_by_version = Counter(self.running.values())
        count = min(free, len(ready_versions))
        running = 0
        for version in sorted(running_by_version):
            running += running_by_version[version]
            as_old = bisect.bisect_right(ready_versions, version)
            # A younger group may take only a place that none of these needs.
            count = min(count, int(max(as_old, min(free, free + later_places(version) - running))))
        return count

    def claim(self, count: int) -> list[Entry]:
        entries = self.ready[:count]
        self.ready = self.ready[count:]
        self.claimed += entries
        return entries

    def remove_unfit(self, is_unfit: Callable[[Group], bool]) -> list[Entry]:
        """Removes finished groups, claimed ones too, and returns them."""
        unfit = {index: group for index, group in (*self.claimed, *self.ready) if is_unfit(group)}
        self.claimed = [entry for entry in self.claimed if entry[0] not in unfit]
        self.ready = [entry for entry in self.ready if entry[0] not in unfit]
        return list(unfit.items())
