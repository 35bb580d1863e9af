"""Every deadline, in seconds. `BATON_<NAME>_SECONDS` in the environment overrides one."""

import functools
import math
from dataclasses import dataclass

from baton.overridable import with_environment

GOODBYE_SECONDS = 1  # A service that is shutting down tells the coordinator so.


@dataclass(frozen=True)
class Timeouts:
    heartbeat: float = 10  # Silence after which a peer counts as lost.
    settle: float = 2  # A new coordinator listens this long before it says anything.
    control: float = 15  # A call that does no real work.
    replica_wait: float = 30  # A request or an update waits for a replica.
    queue: float = 3600  # A request waits for room on replicas that are full.
    reconnect: float = 60  # A client waits for its server.
    rendezvous: float = 60  # Helper processes start and form a group.
    transfer: float = 30  # One bucket arrives, or the next part of an HTTP body.
    update_idle: float = 120  # An update that makes no progress expires.
    drain: float = 60  # `interrupt="drain"` turns into "abort".
    load: float = 600  # A replica verifies a snapshot, or loads it.
    sleep: float = 120  # The fleet sleeps on after its sleeper has died.
    stall: float = 120  # An engine has requests and makes no token.
    placement: float = 120  # Ray finds room for a pool.
    startup: float = 1800  # A model is downloaded and loaded.
    trainer: float = 3600  # One call to the trainer.

    @property
    def heartbeat_interval(self) -> float:
        return min(self.heartbeat / 10, 0.5)

    @property
    def missed_heartbeats(self) -> int:
        """Silence is counted in intervals, so a watcher that was itself frozen blames nobody."""
        return math.ceil(self.heartbeat / self.heartbeat_interval)


@functools.cache
def timeouts() -> Timeouts:
    return with_environment(Timeouts(), "BATON_{}_SECONDS", "a number of seconds")
