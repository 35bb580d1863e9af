"""Episodes that ran out of time, of calls or of context, and whether the policy may be the cause.

Leaving such an episode out would spare it any penalty, so a policy could learn to stall instead of being wrong.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from baton_trainer.types import Trajectory


class ServiceWaits:
    """Measures how long one episode has waited for the fleet and the helper models. Calls that overlap count once."""

    def __init__(self) -> None:
        self._since = 0.0
        self._total = 0.0
        self._longest_call = 0.0
        self._call_starts: list[float] = []

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        start = time.monotonic()
        if not self._call_starts:
            self._since = start
        self._call_starts.append(start)
        try:
            yield
        finally:
            end = time.monotonic()
            self._call_starts.remove(start)
            self._longest_call = max(self._longest_call, end - start)
            if not self._call_starts:
                self._total += end - self._since

    @property
    def total(self) -> float:
        return self._total + (time.monotonic() - self._since if self._call_starts else 0)

    @property
    def longest_call(self) -> float:
        now = time.monotonic()
        return max(self._longest_call, now - min(self._call_starts, default=now))


@dataclass(frozen=True)
class Overrun:
    """An episode that was cut short. `so_far` has its replies, and a score that says why."""

    so_far: Trajectory
    # These are shares of `environment.timeout`, and 0 if the episode ran out of something else than time.
    waiting_share: float = 0
    longest_call_share: float = 0

    def settled(self, finished: Sequence[Sequence[Trajectory]]) -> Trajectory:
        """Returns the episode to be penalized, or a failed one. `finished` has the group's episodes that ended."""
        assert self.so_far.score is not None
        roles = {trajectory.role for episode in finished for trajectory in episode}
        # With several roles, nothing says which of them made each reply, or which is to blame.
        if len(roles) > 1 or self._is_services_fault(finished):
            return Trajectory.failed(self.so_far.score.failure or "")
        return replace(self.so_far, role=next(iter(roles), ""))

    def _is_services_fault(self, finished: Sequence[Sequence[Trajectory]]) -> bool:
        if self.longest_call_share > 0.5:
            return True
        # An episode that calls the model in a loop also waits most of the time, but samples far more than the others.
        lengths = [sum(trajectory.length for trajectory in episode) for episode in finished]
        is_long_winded = bool(lengths) and self.so_far.length > 2 * max(lengths)
        return self.waiting_share > 0.5 and not is_long_winded
