"""Tracks weight versions, the floor (the lowest version that may be served), and the running update.

Nothing is persisted: a restarted coordinator learns from what replicas and balancers report. Version numbers come from
the clock, so a restart never reuses one.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from baton.errors import BatonError, Code
from baton.runtime.limits import timeouts
from baton.v1 import coordinator_pb2


@dataclass
class Update:
    """The update that is running, from its begin to the end of its commit."""

    version: int
    began_at: float
    renewed_at: float
    committing: bool = False


class Ledger:
    """Hands out versions that only rise, and lets one update run at a time."""

    def __init__(self, unix_time: Callable[[], float] = time.time, clock: Callable[[], float] = time.monotonic) -> None:
        self._unix_time = unix_time
        self._clock = clock
        self._highest = 0
        self._committed = 0
        self._floor = 0
        self._update: Update | None = None

    @property
    def update(self) -> Update | None:
        update = self._update
        if update and not update.committing and self._clock() - update.renewed_at > timeouts().update_idle:
            self._update = None
        return self._update

    @property
    def floor(self) -> int:
        """The oldest weight version that may be served: that of the last update which all replicas have finished."""
        if not (self._update and self._update.committing and self._committed == self._update.version):
            self._floor = self._committed
        return self._floor

    @property
    def settled(self) -> int:
        """The highest version such that no update at or below it is still running."""
        return self._update.version - 1 if self.update and self._update else self._highest

    def learn(self, committed: int, heard_of: int = 0) -> None:
        self._committed = max(self._committed, committed)
        self._highest = max(self._highest, committed, heard_of)

    def begin(self) -> Update:
        running = self.update
        if running:
            age = self._clock() - running.began_at
            message = f"busy: another publisher's update (version {running.version}) has run for {age:.1f} s"
            raise BatonError(message, Code.BUSY)
        self._highest = max(self._highest + 1, int(self._unix_time() * 1000))
        self._update = Update(self._highest, began_at=self._clock(), renewed_at=self._clock())
        return self._update

    def renew(self, version: int) -> Update:
        update = self.update
        if update is None or update.version != version or update.committing:
            message = f"update {version} is no longer open: it expired, or the coordinator restarted"
            raise BatonError(message, Code.SUPERSEDED)
        update.renewed_at = self._clock()
        return update

    def start_commit(self, version: int) -> Update:
        update = self.renew(version)
        self._floor = self._committed
        update.committing = True
        return update

    def cancel(self, version: int) -> None:
        """Ends an update, unless its commit has begun."""
        if self._update and not self._update.committing:
            self.end(version)

    def end(self, version: int) -> None:
        if self._update and self._update.version == version:
            self._update = None


class UnheardReplicas:
    """Counts the replicas that have not reported since the coordinator restarted, and may hold newer weights."""

    def __init__(self) -> None:
        self._knows_floor = False
        # These replicas and balancers have reported since the restart, and must not be counted as returned twice.
        self._seen: set[str] = set()
        self._expected = 0
        self._returned = 0
        self._deadline = time.monotonic() + timeouts().reconnect

    @property
    def unheard(self) -> int:
        return 0 if self._knows_floor else max(self._expected - self._returned, 0)

    @property
    def is_waiting(self) -> bool:
        """Whether requests must wait for the missing replicas. They may never return, so the wait has a deadline."""
        return bool(self.unheard) and time.monotonic() < self._deadline

    def on_replica_heartbeat(self, request: coordinator_pb2.HeartbeatRequest) -> None:
        if self._is_first(request.status.id) and request.fleet_size:
            self._returned += 1
            self._expected = max(self._expected, request.fleet_size)
            self._knows_floor = not request.was_cut_off

    def on_balancer(self, request: coordinator_pb2.WatchRequest) -> None:
        """Ends the wait for replicas if the balancer predates the restart, and so knows the latest version."""
        if self._is_first(request.address) and request.revision:
            self._knows_floor = True

    def note_commit(self) -> None:
        self._knows_floor = True

    def _is_first(self, name: str) -> bool:
        if self._knows_floor or name in self._seen:
            return False
        self._seen.add(name)
        return True
