"""Which replicas the fleet has lost and not got back, for the live page. One that left on purpose is not missed."""

import time


class Vacancies:
    """A lost replica is replaced by one with its id, or else by any that joined after it was last heard."""

    def __init__(self) -> None:
        self._lost: dict[str, float] = {}  # When each was last heard.
        self._heard: dict[str, float] = {}
        self._newcomers: dict[str, float] = {}  # When each joined. They have replaced nobody yet.

    @property
    def ids(self) -> list[str]:
        return list(self._lost)

    def on_heard(self, replica_id: str) -> None:
        now = time.monotonic()
        if replica_id in self._lost:
            del self._lost[replica_id]
        elif replica_id not in self._heard:
            self._newcomers[replica_id] = now
            self._fill()
        self._heard[replica_id] = now

    def on_lost(self, replica_id: str) -> None:
        self._lost[replica_id] = self._heard[replica_id]
        self.on_left(replica_id)
        self._fill()

    def on_left(self, replica_id: str) -> None:
        self._heard.pop(replica_id, None)
        self._newcomers.pop(replica_id, None)

    def _fill(self) -> None:
        for lost, last_heard in list(self._lost.items()):
            newcomer = next((name for name, joined in self._newcomers.items() if joined > last_heard), None)
            if newcomer is not None:
                del self._lost[lost], self._newcomers[newcomer]
