"""The queue of generate calls that wait for a replica, each until its deadline."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from baton.runtime.limits import limits, timeouts
from baton.serving.call import Call


class Lane(Enum):
    """Why a call waits, which decides whom it goes ahead of."""

    RESUMED = auto()  # Interrupted calls go ahead of every new call.
    NEW = auto()
    STRANDED = auto()  # These calls have no replica that could serve them, and block no other call.
    CONFINED = auto()  # These suspects wait for their trial or for certain replicas, and block no other call either.


@dataclass
class _Entry:
    """A waiting call's lane, deadline and size in bytes."""

    lane: Lane
    timer: asyncio.TimerHandle
    deadline: float
    size: int


class CallQueue:
    """The calls that wait for a replica, in lanes, each until its deadline."""

    def __init__(self, loop: asyncio.AbstractEventLoop, give_up: Callable[[Call, Lane], None]) -> None:
        self._loop = loop
        self._give_up = give_up
        self._entries: dict[Call, _Entry] = {}
        self._lanes: dict[Lane, OrderedDict[Call, None]] = {lane: OrderedDict() for lane in Lane}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def is_full(self) -> bool:
        return len(self) >= limits().queued_requests or self._bytes >= limits().queued_megabytes * 2**20

    @property
    def head(self) -> Call | None:
        return next(iter(self._lanes[Lane.RESUMED] or self._lanes[Lane.NEW]), None)

    @property
    def confined(self) -> list[Call]:
        return list(self._lanes[Lane.CONFINED])

    def by_arrival(self) -> list[Call]:
        return list(self._entries)

    def put(self, call: Call, lane: Lane) -> None:
        earlier = self._entries.get(call)
        if earlier and earlier.lane is lane:
            return
        if earlier:
            self._leave_lane(call, earlier)
        now = self._loop.time()
        deadline = earlier.deadline if earlier else now + timeouts().queue
        until = min(deadline, now + timeouts().replica_wait) if lane is Lane.STRANDED else deadline
        timer = self._loop.call_at(until, self._give_up, call, lane)
        entry = _Entry(lane, timer, deadline, call.request.ByteSize())
        self._entries[call] = entry
        self._lanes[lane][call] = None
        self._bytes += entry.size

    def discard(self, call: Call) -> None:
        entry = self._entries.pop(call, None)
        if entry:
            self._leave_lane(call, entry)

    def _leave_lane(self, call: Call, entry: _Entry) -> None:
        entry.timer.cancel()
        del self._lanes[entry.lane][call]
        self._bytes -= entry.size
