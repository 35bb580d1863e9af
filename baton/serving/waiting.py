"""The calls that no replica has yet, in three lines. Each waits until a deadline."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from baton.limits import limits
from baton.serving.call import Call
from baton.timeouts import timeouts


class Line(Enum):
    RESUMED = auto()  # For room, ahead of every new call.
    NEW = auto()  # For room.
    STRANDED = auto()  # For a replica that could serve it at all. These hold up nobody.


@dataclass
class _Place:
    line: Line
    timer: asyncio.TimerHandle
    deadline: float
    size: int


class Waiting:
    def __init__(self, loop: asyncio.AbstractEventLoop, give_up: Callable[[Call, Line], None]) -> None:
        self._loop = loop
        self._give_up = give_up
        self._places: dict[Call, _Place] = {}
        self._lines: dict[Line, OrderedDict[Call, None]] = {line: OrderedDict() for line in Line}
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._places)

    @property
    def is_full(self) -> bool:
        return len(self) >= limits().queued_requests or self._bytes >= limits().queued_megabytes * 2**20

    @property
    def head(self) -> Call | None:
        """The next to get room."""
        return next(iter(self._lines[Line.RESUMED] or self._lines[Line.NEW]), None)

    def by_arrival(self) -> list[Call]:
        return list(self._places)

    def put(self, call: Call, line: Line) -> None:
        """Adds a call, or moves it to another line."""
        earlier = self._places.get(call)
        if earlier and earlier.line is line:
            return
        if earlier:
            self._leave_line(call, earlier)
        now = self._loop.time()
        deadline = earlier.deadline if earlier else now + timeouts().queue
        until = min(deadline, now + timeouts().replica_wait) if line is Line.STRANDED else deadline
        timer = self._loop.call_at(until, self._give_up, call, line)
        place = self._places[call] = _Place(line, timer, deadline, call.request.ByteSize())
        self._lines[line][call] = None
        self._bytes += place.size

    def discard(self, call: Call) -> None:
        if place := self._places.pop(call, None):
            self._leave_line(call, place)

    def _leave_line(self, call: Call, place: _Place) -> None:
        place.timer.cancel()
        del self._lines[place.line][call]
        self._bytes -= place.size
