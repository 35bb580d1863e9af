"""Carries calls from replica to replica until they end.

Each call gets one result or one error. It has at most one live attempt, and news of any other is dropped.
An update, a drain and a dead replica all take the same path: `_place`.
"""

import asyncio
import itertools
import uuid
from dataclasses import dataclass
from typing import Protocol

from baton.errors import BatonError, Code
from baton.serving.call import Call
from baton.timeouts import timeouts
from baton.types import StopReason
from baton.v1 import rollout_pb2
from baton.v1.rollout_pb2 import Progress

# A request that takes down every replica it meets must not go round for ever.
MAX_SETBACKS = 8


class Backend(Protocol):
    """A replica as the dispatcher sees it. It reports to `Dispatcher.on_progress`, never from these calls."""

    @property
    def id(self) -> str: ...

    def start(self, attempt: rollout_pb2.Attempt) -> None: ...

    def cancel(self, attempt_id: int) -> None: ...


class Router(Protocol):
    def choose(self, call: Call) -> Backend | None:
        """A replica at `call.min_version` or later; None to wait for one. Raises BatonError to refuse."""

    def explain_wait(self) -> str:
        """Why no replica can be chosen."""


@dataclass(eq=False)
class _Flight:
    call: Call
    result: "asyncio.Future[rollout_pb2.GenerateResponse]"
    backend: Backend | None = None
    attempt: int = 0
    taken: bool = False


class Dispatcher:
    def __init__(self, router: Router, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._router = router
        self._loop = loop or asyncio.get_running_loop()
        self._flights: dict[str, _Flight] = {}
        self._attempts: dict[int, _Flight] = {}
        self._waiting: dict[_Flight, asyncio.TimerHandle] = {}
        self._attempt_ids = itertools.count(1)

    async def generate(self, request: rollout_pb2.GenerateRequest) -> rollout_pb2.GenerateResponse:
        """Cancelling this stops the generation."""
        result = self.submit(request)
        try:
            return await asyncio.shield(result)
        finally:
            if not result.done():
                self.abort(request.request_id)

    def submit(self, request: rollout_pb2.GenerateRequest) -> "asyncio.Future[rollout_pb2.GenerateResponse]":
        request.request_id = request.request_id or uuid.uuid4().hex
        if request.request_id in self._flights:
            raise BatonError(f"request_id {request.request_id!r} is already in flight", Code.DUPLICATE_REQUEST)
        flight = self._flights[request.request_id] = _Flight(Call(request), self._loop.create_future())
        self._place(flight)
        return flight.result

    def abort(self, request_id: str) -> bool:
        flight = self._flights.get(request_id)
        if flight is None:
            return False
        if flight.backend is not None:
            flight.backend.cancel(flight.attempt)
        self._finish(flight, "aborted")
        return True

    def abort_all(self) -> None:
        for request_id in list(self._flights):
            self.abort(request_id)

    def fail_all(self, error: BatonError) -> None:
        for flight in list(self._flights.values()):
            self._finish(flight, error)

    def on_progress(self, progress: Progress) -> None:
        flight = self._attempts.get(progress.attempt)
        if flight is None:
            return
        assert flight.backend is not None
        flight.taken |= progress.HasField("version")
        flight.call.absorb(progress, flight.backend.id)
        match progress.end:
            case Progress.STOP:
                self._finish(flight, "stop")
            case Progress.LENGTH:
                self._finish(flight, "length")
            case Progress.INVALID:
                self._finish(flight, BatonError(progress.error, Code.INVALID_REQUEST))
            case Progress.INTERRUPTED if flight.call.resumes:
                self._place(flight)
            case Progress.INTERRUPTED:
                self._finish(flight, "aborted")
            case Progress.HANDED_BACK:
                self._fail_over(flight, progress.error)

    def on_backend_lost(self, backend: Backend, cause: str) -> None:
        for flight in [flight for flight in self._attempts.values() if flight.backend is backend]:
            self._fail_over(flight, cause)

    def on_backends_changed(self) -> None:
        for flight in list(self._waiting):
            self._place(flight)

    def _fail_over(self, flight: _Flight, cause: str) -> None:
        flight.call.setbacks += flight.taken
        if flight.call.has_tokens and not flight.call.resumes:
            self._finish(flight, "aborted")
        elif flight.call.setbacks >= MAX_SETBACKS:
            message = f"the request was lost {MAX_SETBACKS} times without a token; the last time: {cause}"
            self._finish(flight, BatonError(message, Code.NO_REPLICA))
        else:
            self._place(flight)

    def _place(self, flight: _Flight) -> None:
        self._end_attempt(flight)
        try:
            backend = self._router.choose(flight.call)
        except BatonError as refusal:
            self._finish(flight, refusal)
            return
        if backend is None:
            if flight not in self._waiting:
                self._waiting[flight] = self._loop.call_later(timeouts().replica_wait, self._give_up, flight)
            return
        self._end_wait(flight)
        flight.backend, flight.attempt = backend, next(self._attempt_ids)
        self._attempts[flight.attempt] = flight
        backend.start(rollout_pb2.Attempt(id=flight.attempt, request=flight.call.next_request()))

    def _give_up(self, flight: _Flight) -> None:
        wanted = f"no replica could serve version {flight.call.min_version} or later"
        message = f"{wanted} within {timeouts().replica_wait:g} s: {self._router.explain_wait()}"
        self._finish(flight, BatonError(message, Code.NO_REPLICA))

    def _finish(self, flight: _Flight, outcome: StopReason | BatonError) -> None:
        self._end_attempt(flight)
        self._end_wait(flight)
        del self._flights[flight.call.request.request_id]
        if isinstance(outcome, BatonError):
            flight.result.set_exception(outcome)
        else:
            flight.result.set_result(flight.call.response(outcome))

    def _end_attempt(self, flight: _Flight) -> None:
        self._attempts.pop(flight.attempt, None)
        flight.backend, flight.taken = None, False

    def _end_wait(self, flight: _Flight) -> None:
        if timer := self._waiting.pop(flight, None):
            timer.cancel()
