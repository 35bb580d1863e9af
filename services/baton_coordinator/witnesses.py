"""Whether a new coordinator can trust the floor that its members report.

It can as soon as one of them was in touch with the coordinator before it to the end. If all were frozen or cut off,
an update may have reached only replicas that have not reported yet.
"""

import time

from baton.timeouts import timeouts
from baton.v1 import coordinator_pb2


class Witnesses:
    def __init__(self) -> None:
        self._is_sure = False
        self._seen: set[str] = set()  # Only a member's first call speaks of the coordinator before.
        self._expected = self._returned = 0  # Both count the replicas of the fleet before.
        self._patient_until = time.monotonic() + timeouts().reconnect

    @property
    def unheard(self) -> int:
        """How many replicas may still bring a later version."""
        return 0 if self._is_sure else max(self._expected - self._returned, 0)

    @property
    def is_waiting(self) -> bool:
        """They may be gone for good, so requests wait only for a while."""
        return bool(self.unheard) and time.monotonic() < self._patient_until

    def hear_replica(self, request: coordinator_pb2.HeartbeatRequest) -> None:
        if self._is_first(request.status.id) and request.fleet_size:
            self._returned, self._expected = self._returned + 1, max(self._expected, request.fleet_size)
            self._is_sure = not request.was_cut_off

    def hear_balancer(self, request: coordinator_pb2.WatchRequest) -> None:
        """One that outlived the coordinator keeps its own floor."""
        if self._is_first(request.address) and request.revision:
            self._is_sure = True

    def note_commit(self) -> None:
        self._is_sure = True

    def _is_first(self, name: str) -> bool:
        if self._is_sure or name in self._seen:
            return False
        self._seen.add(name)
        return True
