"""Which replica gets a request: the least loaded, unless its session has a home that is nearly as free."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

from baton.v1 import common_pb2

# How many more requests than the freest replica a session's home may have.
STICKY_SLACK = 4
_MAX_SESSIONS = 100_000


class Candidate(Protocol):
    id: str
    status: common_pb2.ReplicaStatus

    @property
    def load(self) -> int: ...


C = TypeVar("C", bound=Candidate)


class Routing:
    def __init__(self) -> None:
        self._homes: OrderedDict[int, str] = OrderedDict()
        self._turn = 0

    def pick(self, candidates: Sequence[C], session_id: str) -> C:
        running = [each for each in candidates if not each.status.paused] or list(candidates)
        self._turn += 1
        first = self._turn % len(running)  # Ties go round.
        choice = min(running[first:] + running[:first], key=lambda each: each.load)
        if not session_id:
            return choice
        session = hash(session_id)
        home_id = self._homes.pop(session, None)
        home = next((each for each in running if each.id == home_id), choice)
        if home.load <= choice.load + STICKY_SLACK:
            choice = home
        self._homes[session] = choice.id
        if len(self._homes) > _MAX_SESSIONS:
            self._homes.popitem(last=False)
        return choice
