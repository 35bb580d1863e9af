"""Routes each call (generate request) to a replica, and resumes it if that replica updates weights, stops or dies.

Each call gets one result or one error. Tokens that arrive late from an earlier attempt are dropped. A call that
was on a replica when it died goes on by the rules in `suspicion`.
"""

import asyncio
import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from baton.errors import BatonError, Code, invalid
from baton.runtime import limits
from baton.runtime.limits import timeouts
from baton.serving.call import Call
from baton.serving.metrics import CallLog
from baton.serving.queue import CallQueue, Lane
from baton.serving.suspicion import Suspicion, is_same_work
from baton.types import StopReason
from baton.v1 import rollout_pb2
from baton.v1.rollout_pb2 import Progress

# A request that replicas keep handing back, as when its logits are not finite, must not be retried forever.
MAX_FAILED_ATTEMPTS = 8
_STOP_REASONS: dict[int, StopReason] = {Progress.STOP: "stop", Progress.LENGTH: "length"}

Result = asyncio.Future[rollout_pb2.GenerateResponse]


class DispatchTarget(Protocol):
    """A replica as the dispatcher sees it. `start` and `cancel` must not call back into the dispatcher."""

    @property
    def id(self) -> str: ...

    def start(self, attempt: rollout_pb2.Attempt) -> None: ...

    def cancel(self, attempt_id: int) -> None: ...


class Router(Protocol):
    """Chooses replicas for a dispatcher. A balancer is one, and so is a replica for its direct callers."""

    def choose(self, call: Call) -> DispatchTarget | None:
        """Returns a replica that the call may run on, with new enough weights, or None to queue the call.

        Raises to refuse it.
        """

    def live_replicas(self) -> Collection[str]:
        """Returns the ids of the replicas that serve or are on their way to it."""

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
    """A call that has not ended, and where its present attempt runs."""

    call: Call
    result: Result
    backend: DispatchTarget | None = None
    attempt: int = 0
    taken: bool = False
    tokens_before: int = 0  # The call's tokens when its attempt began.
    review: asyncio.TimerHandle | None = None  # This is set while a confined call waits.


class Dispatcher:
    """Sees each call to its one end: it queues the call, starts its attempts, and resumes it when one is cut short."""

    def __init__(
        self, router: Router, loop: asyncio.AbstractEventLoop | None = None, ids: IdClaims | None = None
    ) -> None:
        self._router = router
        self._ids = ids
        self._loop = loop or asyncio.get_running_loop()
        self._active: dict[str, _ActiveCall] = {}
        self._attempts: dict[int, _ActiveCall] = {}
        self._waiting = CallQueue(self._loop, self._give_up)
        self._log = CallLog(self._loop)
        self._attempt_ids = itertools.count(1)
        self._on_trial: _ActiveCall | None = None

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
        active = _ActiveCall(call, self._loop.create_future())
        self._active[call.id] = active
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
            aborted = [self.abort(part.call.id) for part in parts if part and part.call.part_of == request_id]
            return any(aborted)
        if active.backend is not None:
            active.backend.cancel(active.attempt)
        self._finish(active, "aborted")
        self.on_room()
        return True

    def withdraw(self, call: Call) -> None:
        """Aborts this call if it still runs, but never a later call that has reused its id."""
        active = self._active.get(call.id)
        if active and active.call is call:
            self.abort(call.id)

    def abort_all(self) -> None:
        for request_id in reversed(list(self._active)):
            self.abort(request_id)

    def fail_all(self, error: BatonError) -> None:
        for active in list(self._active.values()):
            self._finish(active, error)

    def movable_calls(self, backend: DispatchTarget) -> list[Call]:
        """Returns the calls on a replica that could go on elsewhere, in the order in which they started there."""
        calls = [active.call for active in self._attempts.values() if active.backend is backend]
        return [call for call in calls if call.resumes and call.suspicion is None]

    def move(self, call: Call, target: DispatchTarget) -> None:
        """Ends a running call's attempt, and resumes the call on `target` with the tokens that have arrived."""
        active = self._active[call.id]
        assert active.backend is not None
        active.backend.cancel(active.attempt)
        self._log.resumed(call, "move", f"it moves from {active.backend.id} to {target.id}")
        self._end_attempt(active)
        self._start_attempt(active, target)

    def on_progress(self, progress: Progress) -> None:
        active = self._attempts.get(progress.attempt)
        if active is None:
            return
        assert active.backend is not None
        if progress.HasField("version"):
            active.taken = True
            active.call.add_progress(progress, active.backend.id)
            if active is self._on_trial and progress.token_ids:
                self._on_trial_token(active)
        if progress.end:
            self._on_attempt_end(active, progress, active.backend)
            if active.result.done():
                return
        if active.call.on_progress:
            active.call.on_progress()

    def on_room(self) -> None:
        self._try_confined()
        while True:
            call = self._waiting.head
            if call is None:
                return
            if not self._try(self._active[call.id]):
                if self._router.has_replica(call):
                    return
                self._waiting.put(call, Lane.STRANDED)

    def on_backend_lost(self, backend: DispatchTarget, cause: str) -> None:
        for active in [active for active in self._attempts.values() if active.backend is backend]:
            self._on_death(active, cause, is_likely_cause=False)
        self.on_backends_changed()

    def on_backends_changed(self) -> None:
        for call in self._waiting.by_arrival():
            self._wait(self._active[call.id])
        self.on_room()

    def _on_attempt_end(self, active: _ActiveCall, progress: Progress, backend: DispatchTarget) -> None:
        stop_reason = _STOP_REASONS.get(progress.end)
        if stop_reason:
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
            case Progress.HANDED_BACK if progress.engine_died:
                is_tokenless = len(active.call.token_ids) == active.tokens_before
                self._on_death(active, progress.error, is_likely_cause=is_tokenless)
            case Progress.HANDED_BACK:
                self._fail_over(active, progress.error)

    def _on_death(self, active: _ActiveCall, cause: str, is_likely_cause: bool) -> None:
        """Counts the death of the call's replica or engine against it, even if the attempt was never acknowledged."""
        assert active.backend is not None
        suspicion = active.call.suspicion or Suspicion()
        active.call.suspicion = suspicion
        was_on_trial = active is self._on_trial
        suspicion.note_death(active.backend.id, self._router.live_replicas(), was_on_trial, is_likely_cause)
        if suspicion.is_guilty:
            self._refuse_guilty(active, invalid(f"the engine keeps dying while it runs this request: {cause}"))
        else:
            self._fail_over(active, cause)

    def _refuse_guilty(self, guilty: _ActiveCall, error: BatonError) -> None:
        """Also refuses the waiting suspects that would crash an engine alike. The error is one that nobody retries."""
        self._finish(guilty, error)
        if guilty.call.has_tokens:
            return
        for call in self._waiting.by_arrival():
            if call.is_confined and not call.has_tokens and is_same_work(call.request, guilty.call.request):
                self._finish(self._active[call.id], invalid(str(error)))

    def _on_trial_token(self, active: _ActiveCall) -> None:
        assert active.call.suspicion is not None
        active.call.suspicion.note_token()
        if not active.call.suspicion.needs_trial:
            self._end_trial()

    def _end_trial(self) -> None:
        self._on_trial = None
        self._loop.call_soon(self._try_confined)

    def _try_confined(self) -> None:
        """A call whose last trial failed goes first, so that it is refused before others like it are tried."""
        for call in sorted(self._waiting.confined, key=_failed_trials, reverse=True):
            self._try(self._active[call.id])

    def _review_confinement(self, active: _ActiveCall) -> None:
        """Lets a waiting suspect go to any replica, if none that it may run on is coming. It may well be innocent."""
        assert active.call.suspicion is not None
        active.review = None
        if not any(map(active.call.may_run_on, self._router.live_replicas())):
            active.call.suspicion.lift_confinement()
        if not self._try(active):
            self._wait(active)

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
        needs_trial = active.call.suspicion is not None and active.call.suspicion.needs_trial
        if needs_trial and self._on_trial is not None:
            return False
        try:
            backend = self._router.choose(active.call)
        except BatonError as refusal:
            self._finish(active, refusal)
            return True
        if backend is None:
            return False
        self._stop_waiting(active)
        if needs_trial:
            self._on_trial = active
        self._start_attempt(active, backend)
        return True

    def _start_attempt(self, active: _ActiveCall, backend: DispatchTarget) -> None:
        active.tokens_before = len(active.call.token_ids)
        active.backend = backend
        active.attempt = next(self._attempt_ids)
        self._attempts[active.attempt] = active
        backend.start(active.call.next_attempt(active.attempt))

    def _wait(self, active: _ActiveCall) -> None:
        lane = Lane.RESUMED if active.attempt or active.call.request.generated_ids else Lane.NEW
        if active.call.is_confined:
            lane = Lane.CONFINED
            if active.review is None:
                active.review = self._loop.call_later(timeouts().replica_wait, self._review_confinement, active)
        self._waiting.put(active.call, lane if self._router.has_replica(active.call) else Lane.STRANDED)

    def _stop_waiting(self, active: _ActiveCall) -> None:
        self._waiting.discard(active.call)
        if active.review is not None:
            active.review.cancel()
            active.review = None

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
        self._stop_waiting(active)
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
        active.backend = None
        active.taken = False
        if active is self._on_trial:
            self._end_trial()


def _failed_trials(call: Call) -> int:
    return call.suspicion.failed_trials if call.suspicion else 0
