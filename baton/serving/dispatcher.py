"""Carries calls from replica to replica until they end.

Each call gets one result or one error. It has at most one live attempt, and news of any other is dropped.
An update, a drain and a dead replica all take the same path: `_place`.
"""

import asyncio
import itertools
from dataclasses import dataclass
from typing import Protocol

from baton import limits
from baton.errors import BatonError, Code
from baton.serving.call import Call
from baton.serving.call_log import CallLog
from baton.serving.waiting import Line, Waiting
from baton.timeouts import timeouts
from baton.types import StopReason
from baton.v1 import rollout_pb2
from baton.v1.rollout_pb2 import Progress

# A request that takes down every replica it meets must not go round for ever.
MAX_SETBACKS = 8
_STOP_REASONS: dict[int, StopReason] = {Progress.STOP: "stop", Progress.LENGTH: "length"}

Result = asyncio.Future[rollout_pb2.GenerateResponse]


class Backend(Protocol):
    """A replica as the dispatcher sees it. It reports to `Dispatcher.on_progress`, never from these calls."""

    @property
    def id(self) -> str: ...

    def start(self, attempt: rollout_pb2.Attempt) -> None: ...

    def cancel(self, attempt_id: int) -> None: ...


class Router(Protocol):
    def choose(self, call: Call) -> Backend | None:
        """A replica at `call.min_version` or later; None to wait for one. Raises BatonError to refuse."""

    def has_replica(self, call: Call) -> bool:
        """Whether the call lacks nothing but room."""

    def explain_wait(self) -> str:
        """Why no replica can be chosen."""


@dataclass(eq=False, slots=True)
class _Flight:
    call: Call
    result: Result
    backend: Backend | None = None
    attempt: int = 0
    taken: bool = False


class Dispatcher:
    def __init__(self, router: Router, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._router = router
        self._loop = loop or asyncio.get_running_loop()
        self._flights: dict[str, _Flight] = {}
        self._attempts: dict[int, _Flight] = {}
        self._waiting = Waiting(self._loop, self._give_up)
        self._log = CallLog(self._loop)
        self._attempt_ids = itertools.count(1)

    @property
    def open_calls(self) -> int:
        return len(self._flights)

    @property
    def queued(self) -> int:
        return len(self._waiting)

    async def generate(self, request: rollout_pb2.GenerateRequest) -> rollout_pb2.GenerateResponse:
        """Cancelling this stops the generation."""
        result = self.submit(Call(request))
        try:
            return await asyncio.shield(result)
        finally:
            if not result.done():
                self.abort(request.request_id)

    def submit(self, call: Call) -> Result:
        if call.id in self._flights:
            raise BatonError(f"request_id {call.id!r} is already in flight", Code.DUPLICATE_REQUEST)
        flight = self._flights[call.id] = _Flight(call, self._loop.create_future())
        if self._waiting.head or not self._try(flight):
            if self._waiting.is_full:
                message = f"the queue is full, with {self.queued} requests; try again later"
                self._finish(flight, BatonError(message, Code.OVERLOADED))
            else:
                self._wait(flight)
        return flight.result

    def abort(self, request_id: str) -> bool:
        flight = self._flights.get(request_id)
        if flight is None:
            parts = [self._flights.get(f"{request_id}-{index}") for index in reversed(range(limits.CHOICES))]
            aborted = [self.abort(each.call.id) for each in parts if each and each.call.part_of == request_id]
            return any(aborted)
        if flight.backend is not None:
            flight.backend.cancel(flight.attempt)
        self._finish(flight, "aborted")
        self.on_room()
        return True

    def abort_all(self) -> None:
        for request_id in reversed(list(self._flights)):
            self.abort(request_id)

    def fail_all(self, error: BatonError) -> None:
        for flight in list(self._flights.values()):
            self._finish(flight, error)

    def on_progress(self, progress: Progress) -> None:
        flight = self._attempts.get(progress.attempt)
        if flight is None:
            return
        assert flight.backend is not None
        if progress.HasField("version"):
            flight.taken = True
            flight.call.absorb(progress, flight.backend.id)
        if progress.end:
            self._on_attempt_end(flight, progress, flight.backend)
            if flight.result.done():
                return
        if flight.call.on_news:
            flight.call.on_news()

    def on_room(self) -> None:
        """Starts waiting calls, in their order, until the replicas are full again."""
        while call := self._waiting.head:
            if not self._try(self._flights[call.id]):
                if self._router.has_replica(call):
                    return
                self._waiting.put(call, Line.STRANDED)

    def on_backend_lost(self, backend: Backend, cause: str) -> None:
        for flight in [flight for flight in self._attempts.values() if flight.backend is backend]:
            self._fail_over(flight, cause)
        self.on_backends_changed()

    def on_backends_changed(self) -> None:
        for call in self._waiting.by_arrival():
            self._wait(self._flights[call.id])
        self.on_room()

    def _on_attempt_end(self, flight: _Flight, progress: Progress, backend: Backend) -> None:
        if stop_reason := _STOP_REASONS.get(progress.end):
            self._finish(flight, stop_reason)
            return
        match progress.end:
            case Progress.INVALID:
                self._finish(flight, BatonError(progress.error, Code.INVALID_REQUEST))
            case Progress.INTERRUPTED if flight.call.resumes:
                self._log.resumed(flight.call, "update", progress.error or f"an update interrupted it on {backend.id}")
                self._place(flight)
            case Progress.INTERRUPTED:
                self._finish(flight, "aborted")
            case Progress.HANDED_BACK:
                self._fail_over(flight, progress.error)

    def _fail_over(self, flight: _Flight, cause: str) -> None:
        flight.call.setbacks += flight.taken
        if flight.call.has_tokens and not flight.call.resumes:
            self._finish(flight, "aborted")
        elif flight.call.setbacks >= MAX_SETBACKS:
            message = f"the request was lost {MAX_SETBACKS} times without a token; the last time: {cause}"
            self._finish(flight, BatonError(message, Code.NO_REPLICA))
        else:
            self._log.resumed(flight.call, "failover", cause)
            self._place(flight)

    def _place(self, flight: _Flight) -> None:
        """For a call that has been on a replica. It is never refused for a full queue."""
        self._end_attempt(flight)
        if not self._try(flight):
            self._wait(flight)

    def _try(self, flight: _Flight) -> bool:
        """False if it must wait."""
        try:
            backend = self._router.choose(flight.call)
        except BatonError as refusal:
            self._finish(flight, refusal)
            return True
        if backend is None:
            return False
        self._waiting.discard(flight.call)
        flight.backend, flight.attempt = backend, next(self._attempt_ids)
        self._attempts[flight.attempt] = flight
        backend.start(flight.call.next_attempt(flight.attempt))
        return True

    def _wait(self, flight: _Flight) -> None:
        line = Line.RESUMED if flight.attempt or flight.call.request.generated_ids else Line.NEW
        self._waiting.put(flight.call, line if self._router.has_replica(flight.call) else Line.STRANDED)

    def _give_up(self, call: Call, line: Line) -> None:
        if line is Line.STRANDED:
            wanted = f"no replica could serve version {call.min_version} or later"
            error = BatonError(
                f"{wanted} within {timeouts().replica_wait:g} s: {self._router.explain_wait()}", Code.NO_REPLICA
            )
        else:
            error = BatonError(f"every replica was full for {timeouts().queue:g} s", Code.OVERLOADED)
        self._finish(self._flights[call.id], error)
        self.on_room()

    def _finish(self, flight: _Flight, outcome: StopReason | BatonError) -> None:
        self._end_attempt(flight)
        self._waiting.discard(flight.call)
        del self._flights[flight.call.id]
        self._log.ended(flight.call, outcome)
        if isinstance(outcome, BatonError):
            flight.result.set_exception(outcome)
        else:
            flight.result.set_result(flight.call.response(outcome))

    def _end_attempt(self, flight: _Flight) -> None:
        self._attempts.pop(flight.attempt, None)
        flight.backend, flight.taken = None, False
