"""Routes each call (generate request) to a replica, and resumes it if that replica updates weights, stops or dies.

Each call gets one result or one error. Tokens that arrive late from an earlier attempt are dropped.
"""

import asyncio
import itertools
from dataclasses import dataclass
from typing import Protocol

from baton.errors import BatonError, Code, invalid
from baton.runtime import limits
from baton.runtime.limits import timeouts
from baton.serving.call import Call
from baton.serving.metrics import CallLog
from baton.serving.queue import CallQueue, Lane
from baton.types import StopReason
from baton.v1 import rollout_pb2
from baton.v1.rollout_pb2 import Progress

# A request that crashes every replica must not be retried forever.
MAX_FAILED_ATTEMPTS = 8
_STOP_REASONS: dict[int, StopReason] = {Progress.STOP: "stop", Progress.LENGTH: "length"}

Result = asyncio.Future[rollout_pb2.GenerateResponse]


class Backend(Protocol):
    """A replica as the dispatcher sees it. `start` and `cancel` must not call back into the dispatcher."""

    @property
    def id(self) -> str: ...

    def start(self, attempt: rollout_pb2.Attempt) -> None: ...

    def cancel(self, attempt_id: int) -> None: ...


class Router(Protocol):
    def choose(self, call: Call) -> Backend | None:
        """Returns a replica whose weights are new enough for the call, or None to queue it. Raises to refuse it."""

    def has_replica(self, call: Call) -> bool:
        """Returns whether some replica, even a full one, could serve the call."""

    def explain_wait(self) -> str:
        """Returns why no replica can be chosen."""


class IdClaims(Protocol):
    """Reserves request ids across a balancer's processes, so that no two running requests share one."""

    def claim(self, request_id: str) -> bool: ...

    def release(self, request_id: str) -> None: ...


@dataclass(eq=False, slots=True)
class _ActiveCall:
    call: Call
    result: Result
    backend: Backend | None = None
    attempt: int = 0
    taken: bool = False


class Dispatcher:
    def __init__(
        self, router: Router, loop: asyncio.AbstractEventLoop | None = None, ids: IdClaims | None = None
    ) -> None:
        self._router, self._ids = router, ids
        self._loop = loop or asyncio.get_running_loop()
        self._active: dict[str, _ActiveCall] = {}
        self._attempts: dict[int, _ActiveCall] = {}
        self._waiting = CallQueue(self._loop, self._give_up)
        self._log = CallLog(self._loop)
        self._attempt_ids = itertools.count(1)

    @property
    def open_calls(self) -> int:
        return len(self._active)

    @property
    def queued(self) -> int:
        return len(self._waiting)

    async def generate(self, request: rollout_pb2.GenerateRequest) -> rollout_pb2.GenerateResponse:
        """Returns the request's response. Cancelling this coroutine stops the generation on the replica."""
        call = Call(request)
        try:
            return await self.submit(call)
        finally:
            self.withdraw(call)

    def submit(self, call: Call) -> Result:
        if call.id in self._active or (self._ids and not self._ids.claim(call.id)):
            raise BatonError(f"request_id {call.id!r} is already in flight", Code.DUPLICATE_REQUEST)
        active = self._active[call.id] = _ActiveCall(call, self._loop.create_future())
        if self._waiting.head or not self._try(active):
            if self._waiting.is_full:
                message = f"the queue is full, with {self.queued} requests; try again later"
                self._finish(active, BatonError(message, Code.OVERLOADED))
            else:
                self._wait(active)
        return active.result

    def abort(self, request_id: str) -> bool:
        active = self._active.get(request_id)
        if active is None:
            parts = [self._active.get(f"{request_id}-{index}") for index in reversed(range(limits.CHOICES))]
            aborted = [self.abort(each.call.id) for each in parts if each and each.call.part_of == request_id]
            return any(aborted)
        if active.backend is not None:
            active.backend.cancel(active.attempt)
        self._finish(active, "aborted")
        self.on_room()
        return True

    def withdraw(self, call: Call) -> None:
        """Aborts this call if it still runs, but never a later call that has reused its id."""
        if (active := self._active.get(call.id)) and active.call is call:
            self.abort(call.id)

    def abort_all(self) -> None:
        for request_id in reversed(list(self._active)):
            self.abort(request_id)

    def fail_all(self, error: BatonError) -> None:
        for active in list(self._active.values()):
            self._finish(active, error)

    def on_progress(self, progress: Progress) -> None:
        active = self._attempts.get(progress.attempt)
        if active is None:
            return
        assert active.backend is not None
        if progress.HasField("version"):
            active.taken = True
            active.call.add_progress(progress, active.backend.id)
        if progress.end:
            self._on_attempt_end(active, progress, active.backend)
            if active.result.done():
                return
        if active.call.on_progress:
            active.call.on_progress()

    def on_room(self) -> None:
        while call := self._waiting.head:
            if not self._try(self._active[call.id]):
                if self._router.has_replica(call):
                    return
                self._waiting.put(call, Lane.STRANDED)

    def on_backend_lost(self, backend: Backend, cause: str) -> None:
        for active in [active for active in self._attempts.values() if active.backend is backend]:
            self._fail_over(active, cause)
        self.on_backends_changed()

    def on_backends_changed(self) -> None:
        for call in self._waiting.by_arrival():
            self._wait(self._active[call.id])
        self.on_room()

    def _on_attempt_end(self, active: _ActiveCall, progress: Progress, backend: Backend) -> None:
        if stop_reason := _STOP_REASONS.get(progress.end):
            self._finish(active, stop_reason)
            return
        match progress.end:
            case Progress.INVALID:
                self._finish(active, invalid(progress.error))
            case Progress.INTERRUPTED if active.call.resumes:
                self._log.resumed(active.call, "update", progress.error or f"an update interrupted it on {backend.id}")
                self._place(active)
            case Progress.INTERRUPTED:
                self._finish(active, "aborted")
            case Progress.HANDED_BACK:
                self._fail_over(active, progress.error)

    def _fail_over(self, active: _ActiveCall, cause: str) -> None:
        if active.taken:
            active.call.failed_attempts += 1
        if active.call.has_tokens and not active.call.resumes:
            self._finish(active, "aborted")
        elif active.call.failed_attempts >= MAX_FAILED_ATTEMPTS:
            message = f"the request was lost {MAX_FAILED_ATTEMPTS} times without a token; the last time: {cause}"
            self._finish(active, BatonError(message, Code.NO_REPLICA))
        else:
            self._log.resumed(active.call, "failover", cause)
            self._place(active)

    def _place(self, active: _ActiveCall) -> None:
        """Sends an interrupted request to a replica again, or else queues it, even if the queue is full."""
        self._end_attempt(active)
        if not self._try(active):
            self._wait(active)

    def _try(self, active: _ActiveCall) -> bool:
        try:
            backend = self._router.choose(active.call)
        except BatonError as refusal:
            self._finish(active, refusal)
            return True
        if backend is None:
            return False
        self._waiting.discard(active.call)
        active.backend, active.attempt = backend, next(self._attempt_ids)
        self._attempts[active.attempt] = active
        backend.start(active.call.next_attempt(active.attempt))
        return True

    def _wait(self, active: _ActiveCall) -> None:
        lane = Lane.RESUMED if active.attempt or active.call.request.generated_ids else Lane.NEW
        self._waiting.put(active.call, lane if self._router.has_replica(active.call) else Lane.STRANDED)

    def _give_up(self, call: Call, lane: Lane) -> None:
        if lane is Lane.STRANDED:
            wanted = f"no replica could serve version {call.min_version} or later"
            error = BatonError(
                f"{wanted} within {timeouts().replica_wait:g} s: {self._router.explain_wait()}", Code.NO_REPLICA
            )
        else:
            error = BatonError(f"every replica was full for {timeouts().queue:g} s", Code.OVERLOADED)
        self._finish(self._active[call.id], error)
        self.on_room()

    def _finish(self, active: _ActiveCall, outcome: StopReason | BatonError) -> None:
        self._end_attempt(active)
        self._waiting.discard(active.call)
        del self._active[active.call.id]
        if self._ids:
            self._ids.release(active.call.id)
        self._log.ended(active.call, outcome)
        if active.result.cancelled():
            return
        if isinstance(outcome, BatonError):
            active.result.set_exception(outcome)
        else:
            active.result.set_result(active.call.response(outcome))

    def _end_attempt(self, active: _ActiveCall) -> None:
        self._attempts.pop(active.attempt, None)
        active.backend, active.taken = None, False
