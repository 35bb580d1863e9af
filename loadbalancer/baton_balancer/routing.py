"""Which replica gets a request: one that has its session or its prefix cached, unless it is much busier than others.

Load is counted in tokens. The more of the prompt is cached, the more extra load is tolerated, so samples of one prompt
stay together, while a short system prompt has little effect. In a large fleet, a request compares only a few replicas.
"""

import bisect
import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

from xxhash import xxh3_64_intdigest

from baton.serving.load import SPARE_REQUESTS, load_of
from baton.v1 import rollout_pb2

# A replica that has a request's whole prompt cached is preferred while its load is at most (1 + STICKY_SHARE) * the
# lowest replica load + STICKY_REQUESTS * the request's load.
STICKY_REQUESTS = 8
STICKY_SHARE = 0.25
COMPARED = 16
_HOLDERS_KEPT = 4
_KEYS_KEPT = 200_000


class Candidate(Protocol):
    """What routing needs to know of a replica."""

    id: str
    version: int
    paused: bool
    max_requests: int

    @property
    def tokens(self) -> int: ...

    @property
    def room(self) -> int:
        """Returns how many more concurrent requests the replica can accept."""


C = TypeVar("C", bound=Candidate)
_load = attrgetter("tokens")


# Prompt prefixes of these byte lengths are hashed. Each is 25% longer than the last, so few hashes are needed. The
# shortest is 16 token ids of three bytes each, since engines cache nothing shorter.
_CUTS = [round(48 * 1.25**step) for step in range(64)]


class Prefixes:
    """Yields (hash, share of the prompt) for a prompt's prefixes, longest first.

    Shorter prefixes are hashed lazily, since a repeated prompt needs only the hash of the whole.
    """

    def __init__(self, request: rollout_pb2.GenerateRequest) -> None:
        self._data = memoryview(_as_bytes(request))
        self._seed = 0
        for image in request.images[:]:  # Images seed the hash, since other images mean another KV cache.
            self._seed = xxh3_64_intdigest(image, self._seed)
        self.whole = xxh3_64_intdigest(self._data, self._seed) if len(self._data) >= _CUTS[0] else None
        self._shorter: list[tuple[int, float]] | None = None

    def __iter__(self) -> Iterator[tuple[int, float]]:
        if self.whole is None:
            return
        yield self.whole, 1.0
        if self._shorter is None:
            data = self._data
            size = len(self._data)
            ends = reversed(_CUTS[: bisect.bisect_left(_CUTS, size)])
            self._shorter = [(xxh3_64_intdigest(data[:end], self._seed), end / size) for end in ends]
        yield from self._shorter


def _as_bytes(request: rollout_pb2.GenerateRequest) -> bytes:
    prompt_ids = request.prompt_ids
    if prompt_ids:
        # Serializing the ids is faster than reading them into Python. Protobuf's header (a tag byte and a varint
        # length) is cut off, so that prompts of different lengths can share a prefix.
        field = rollout_pb2.GenerateRequest(prompt_ids=prompt_ids).SerializeToString()
        return field[2 + next(at for at, byte in enumerate(field[1:6]) if byte < 128) :]
    turns = (f"{turn.role}\0{turn.content}{turn.tool_calls_json}\0" for turn in request.messages)
    return (request.prompt or request.tools_json + "".join(turns)).encode()


class _Holders:
    """An LRU cache from the hash of a session or prefix to the replicas that last served it."""

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._ids: OrderedDict[int, tuple[str, ...]] = OrderedDict()

    def of(self, key: int) -> tuple[str, ...]:
        return self._ids.get(key, ())

    def note(self, keys: Iterable[int], replica_id: str) -> None:
        ids = self._ids
        alone = (replica_id,)
        for key in keys:
            earlier = ids.pop(key, alone)
            if earlier[0] == replica_id:
                ids[key] = earlier
            else:
                others = [holder for holder in earlier if holder != replica_id]
                ids[key] = (replica_id, *others[: self._kept - 1])
        while len(ids) > _KEYS_KEPT:
            ids.popitem(last=False)


class Routing(Generic[C]):
    """Picks a replica for each request, and remembers where sessions and prefixes have gone."""

    def __init__(self) -> None:
        self._ring: deque[C] = deque()
        self._by_id: dict[str, C] = {}
        self._sessions = _Holders(1)
        self._prefixes = _Holders(_HOLDERS_KEPT)
        # The last request's prefix hashes are kept, since a waiting request is routed again and again.
        self._last: tuple[object, Prefixes] | None = None

    def set_replicas(self, replicas: Iterable[C]) -> None:
        self._ring = deque(replicas)
        self._by_id = {replica.id: replica for replica in self._ring}

    def pick(self, request: rollout_pb2.GenerateRequest, min_version: int) -> C | None:
        """Returns None if no replica has room. A nearly full replica takes only prompts that it has cached."""
        running = self._candidates(min_version)
        if not running:
            return None
        if self._last is None or self._last[0] is not request:
            self._last = request, Prefixes(request)
        session = _session_of(request)
        prefixes = self._last[1]
        cached = self._best_cached(running, session, prefixes, load_of(request), min_version)
        choice = cached or self._least_loaded(running)
        if choice is not None:
            self._sessions.note([session], choice.id)
            if prefixes.whole is not None and self._prefixes.of(prefixes.whole)[:1] == (choice.id,):
                self._prefixes.note([prefixes.whole], choice.id)
            else:
                self._prefixes.note([key for key, _ in prefixes], choice.id)
        return choice

    def note_move(self, request: rollout_pb2.GenerateRequest, replica: C) -> None:
        """Sends the session's later requests after this one."""
        self._sessions.note([_session_of(request)], replica.id)

    def pick_among(self, is_allowed: Callable[[str], bool], min_version: int) -> C | None:
        """Returns the least loaded of the replicas whose id is allowed, or None if none of them has room."""
        allowed = [replica for replica in self._ring if is_allowed(replica.id) and _is_open(replica, min_version)]
        return min(allowed, key=_load, default=None)

    def _candidates(self, min_version: int) -> list[C]:
        """Returns the replicas to compare: the next few in round-robin order or, if those are nearly full, all.

        Replicas that are paused for a weight update are returned only if no other has room.
        """
        few = [replica for replica in itertools.islice(self._ring, COMPARED) if _is_open(replica, min_version)]
        if any(map(_takes_uncached, few)):
            return few
        fit = [replica for replica in self._ring if _is_open(replica, min_version, even_if_paused=True)]
        return [replica for replica in fit if not replica.paused] or fit

    def _best_cached(
        self, running: list[C], session: int, prefixes: Prefixes, weight: int, min_version: int
    ) -> C | None:
        least = min(map(_load, running))
        all_paused = running[0].paused
        for ids, share in self._cached(session, prefixes):
            bound = least + share * (STICKY_REQUESTS * weight + STICKY_SHARE * least)
            fit = []
            for replica in map(self._by_id.get, ids):
                if replica is None or replica.tokens >= bound or not _is_open(replica, min_version, all_paused):
                    continue
                if share > 0.5 or _takes_uncached(replica):
                    fit.append(replica)
            if fit:
                return min(fit, key=_load)
        return None

    def _cached(self, session: int, prefixes: Prefixes) -> Iterator[tuple[tuple[str, ...], float]]:
        """Yields (ids of replicas that likely cache a prefix, its fraction of the prompt), longest first."""
        ids = self._sessions.of(session)
        if ids:
            yield ids, 1.0
        for key, share in prefixes:
            ids = self._prefixes.of(key)
            if ids:
                yield ids, share

    def _least_loaded(self, running: list[C]) -> C | None:
        self._ring.rotate(-1)  # Ties are broken round-robin.
        return min(filter(_takes_uncached, running), key=_load, default=None)


def _session_of(request: rollout_pb2.GenerateRequest) -> int:
    return hash(request.session_id or request.request_id)


def _is_open(replica: Candidate, min_version: int, even_if_paused: bool = False) -> bool:
    return replica.room > 0 and replica.version >= min_version and (even_if_paused or not replica.paused)


def _takes_uncached(replica: Candidate) -> bool:
    """A nearly full replica takes only prompts that it has cached, so that a prompt's samples stay together."""
    return replica.room > min(SPARE_REQUESTS, replica.max_requests // SPARE_REQUESTS)
