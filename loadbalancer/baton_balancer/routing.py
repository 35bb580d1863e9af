"""Which replica gets a request: one that has its session or its prefix cached, unless it is loaded past a bound.

Load is counted in tokens. The bound grows with what the cache would save, so a group stays together
while a short system prompt pulls at nobody.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol, TypeVar

from baton.serving.load import SPARE_REQUESTS, weight_of
from baton.v1 import common_pb2, rollout_pb2
from baton_balancer.prefixes import prefixes_of

# For a prompt that is wholly cached, a replica may be ahead of the freest by this many such requests,
STICKY_REQUESTS = 8
# and by this share of the freest one's load.
STICKY_SHARE = 0.25
_HOLDERS_KEPT = 4
_KEYS_KEPT = 200_000


class Candidate(Protocol):
    id: str
    status: common_pb2.ReplicaStatus

    @property
    def tokens(self) -> int: ...

    @property
    def room(self) -> int:
        """How many more requests it takes."""


C = TypeVar("C", bound=Candidate)


class _Holders:
    """The replicas that last had each key. The keys least lately used are forgotten."""

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._ids: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def of(self, key: int) -> tuple[str, ...]:
        return self._ids.get(key, ())

    def note(self, key: int, replica_id: str) -> None:
        others = [each for each in self._ids.pop(key, ()) if each != replica_id]
        self._ids[key] = (replica_id, *others[: self._kept - 1])
        if len(self._ids) > _KEYS_KEPT:
            self._ids.popitem(last=False)


class Routing:
    def __init__(self) -> None:
        self._sessions = _Holders(1)
        self._prefixes = _Holders(_HOLDERS_KEPT)
        self._turn = 0
        self._last: tuple[object, list[tuple[int, float]]] = None, []  # The queue's head is tried at every frame.

    def pick(self, candidates: Sequence[C], request: rollout_pb2.GenerateRequest) -> C | None:
        """From replicas that have room. None if what room they have is kept for requests that they have cached."""
        running = [each for each in candidates if not each.status.paused] or list(candidates)
        if self._last[0] is not request:
            self._last = request, prefixes_of(request)
        session, prefixes = hash(request.session_id or request.request_id), self._last[1]
        cached = [(self._sessions.of(session), 1.0), *((self._prefixes.of(key), share) for key, share in prefixes)]
        choice = self._stickiest(running, cached, weight_of(request)) or self._freest(running)
        if choice is not None:
            self._sessions.note(session, choice.id)
            for key, _ in prefixes:
                self._prefixes.note(key, choice.id)
        return choice

    def _stickiest(self, running: list[C], cached: list[tuple[tuple[str, ...], float]], weight: int) -> C | None:
        least, by_id = min(each.tokens for each in running), {each.id: each for each in running}
        for ids, share in cached:
            bound = least + share * (STICKY_REQUESTS * weight + STICKY_SHARE * least)
            holders = [by_id[name] for name in ids if name in by_id and by_id[name].tokens < bound]
            if fit := [each for each in holders if share > 0.5 or _takes_strangers(each)]:
                return min(fit, key=lambda each: each.tokens)
        return None

    def _freest(self, running: list[C]) -> C | None:
        if not (fit := [each for each in running if _takes_strangers(each)]):
            return None
        self._turn += 1
        first = self._turn % len(fit)  # Ties go round.
        return min(fit[first:] + fit[:first], key=lambda each: each.tokens)


def _takes_strangers(replica: Candidate) -> bool:
    """Else, while the queue is long, each place that came free would get one member of a group."""
    return replica.room > min(SPARE_REQUESTS, replica.status.max_requests // SPARE_REQUESTS)
