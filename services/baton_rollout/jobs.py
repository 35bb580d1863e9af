"""Passes attempts (one run of a request on this replica) to the engine, and their tokens back to the callers.

Every attempt gets exactly one final message. During a weight load, admission is closed and new attempts wait.
"""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from baton import wire
from baton.errors import one_line
from baton.runtime import tasks
from baton.serving.load import Load
from baton.serving.metrics import tag
from baton.v1 import rollout_pb2
from baton.v1.rollout_pb2 import Progress
from baton_rollout.engines import Engine, PromptScore, Recorded, TopLogprobs
from baton_rollout.job import Job, Sink
from baton_rollout.served_model import ServedModel

log = logging.getLogger(__name__)

# The training step is remembered for this many recent weight versions, since a reply from older weights still reports
# its step.
_VERSIONS_KEPT = 8
# A larger request, or one with images or a grammar, is parsed in a thread, so that it does not block the event loop.
_INLINE_BYTES = 32_768


class Jobs:
    """All the attempts on this replica: those being parsed, those held back, and those in the engine."""

    def __init__(self, model: ServedModel, refusal: Callable[[bool], str | None]) -> None:
        """`refusal(is_comparison)` returns why the replica refuses such attempts, or None if it accepts them."""
        self.version = 0
        self.decoding = 0
        self.tokens_generated = 0
        self.loads: dict[Sink, Load] = {}
        self.changed = tasks.Signal()
        self.last_progress = time.monotonic()
        self._model = model
        self._refusal = refusal
        self._labels: OrderedDict[int, int | None] = OrderedDict({0: None})
        self._engine: Engine | None = None  # None while new requests must wait, as during a weight load.
        self._jobs: dict[tuple[Sink, int], Job] = {}
        self._reading: dict[tuple[Sink, int], asyncio.Future[Job]] = {}
        self._reader = ThreadPoolExecutor(1, "baton-prompts")
        self._running: dict[int, tuple[Job, Engine]] = {}
        self._engine_ids = itertools.count()
        self._suspects: set[str] = set()
        self._starting_suspect: Job | None = None

    def __len__(self) -> int:
        return len(self._jobs) + len(self._reading)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def admitting(self) -> bool:
        return self._engine is not None

    @property
    def global_steps(self) -> int | None:
        return self._labels[self.version]

    def start(self, attempt: rollout_pb2.Attempt, sink: Sink) -> None:
        self.cancel(attempt.id, sink)
        # A replica that takes no requests says so before parsing, so that the retry on another one is not delayed.
        cause = self._refusal(attempt.is_comparison)
        if cause:
            self._send_end(sink, attempt.request.request_id, _handed_back(attempt.id, cause))
            return
        self.loads.setdefault(sink, Load()).start(attempt)
        is_slow = attempt.request.images or attempt.request.sampling_params.structured_outputs_json
        if not is_slow and attempt.ByteSize() <= _INLINE_BYTES:
            self._take(attempt.id, sink, lambda: Job(attempt, self._model, sink))
            return

        def on_read(done: "asyncio.Future[Job]") -> None:
            if self._reading.get((sink, attempt.id)) is done:
                del self._reading[sink, attempt.id]
                self._take(attempt.id, sink, done.result)
            elif not done.cancelled():
                done.exception()

        reading = asyncio.wrap_future(self._reader.submit(Job, attempt, self._model, sink))
        self._reading[sink, attempt.id] = reading
        reading.add_done_callback(on_read)

    def cancel(self, attempt_id: int, sink: Sink) -> None:
        if sink in self.loads:
            self.loads[sink].end(attempt_id)
        reading = self._reading.pop((sink, attempt_id), None)
        if reading:
            reading.cancel()
        job = self._jobs.pop((sink, attempt_id), None)
        if job:
            self._withdraw(job)

    def cancel_all(self, sink: Sink) -> None:
        for attempt_id in [attempt_id for own, attempt_id in (*self._jobs, *self._reading) if own == sink]:
            self.cancel(attempt_id, sink)
        self.loads.pop(sink, None)

    def close_admission(self) -> None:
        self._engine = None

    def open_admission(self, engine: Engine) -> None:
        self._engine = engine
        self.last_progress = time.monotonic()
        self._admit_held()

    def take_version(self, version: int, global_steps: int | None) -> None:
        self.version = version
        self._labels[version] = global_steps
        if len(self._labels) > _VERSIONS_KEPT:
            self._labels.popitem(last=False)

    def interrupt_running(self, cause: str = "") -> None:
        """Ends the running attempts as interrupted. `cause` is empty if the reason is a weight update."""
        for job, _ in list(self._running.values()):
            ending = self._progress(job, self.version, end=Progress.INTERRUPTED)
            ending.error = cause
            self._end(job, ending)

    def requeue_tokenless(self) -> None:
        """Requeues requests that have no token yet, so that they keep no KV cache of the old weights."""
        for job, _ in list(self._running.values()):
            if not job.has_tokens:
                self._withdraw(job)

    def suspect_tokenless(self) -> None:
        """Marks the requests that had no token when the engine crashed.

        They are retried one at a time, to find the one that caused the crash.
        """
        self._suspects = {job.request_id for job in self._jobs.values() if not job.has_tokens}

    def hand_back_all(self, cause: str, engine_died: bool = False) -> None:
        for job in list(self._jobs.values()):
            ending = _handed_back(job.attempt, cause)
            ending.engine_died = engine_died and job.engine_id is not None
            self._end(job, ending)

    def on_tokens(
        self,
        request_id: int,
        token_ids: list[int],
        log_probs: list[float],
        version: int,
        likeliest: TopLogprobs,
        recorded: Recorded,
    ) -> None:
        self.last_progress = time.monotonic()
        if request_id not in self._running:
            return
        job, _ = self._running[request_id]
        progress = self._progress(job, version)
        progress.stale_kv = version != job.cache_version
        if not job.has_tokens:
            self.decoding += 1
        job.advance(token_ids, log_probs, likeliest, progress)
        job.add_recorded(recorded, len(token_ids), progress)
        if not job.is_comparison:
            self.tokens_generated += len(progress.token_ids)
        self.loads[job.sink].grow(job.attempt, len(progress.token_ids))
        if progress.end:
            self._end(job, progress)
        else:
            job.sink(progress)
        self._start_next_suspect(job)

    def on_prompt_scored(self, request_id: int, scores: Sequence[PromptScore]) -> None:
        if request_id in self._running:
            self._running[request_id][0].prompt_scores = scores

    def on_request_failed(self, request_id: int, cause: str, invalid: bool) -> None:
        if request_id in self._running:
            job, _ = self._running[request_id]
            end = Progress.INVALID if invalid else Progress.HANDED_BACK
            self._end(job, Progress(attempt=job.attempt, end=end, error=cause))

    def _take(self, attempt_id: int, sink: Sink, read: Callable[[], Job]) -> None:
        try:
            job = read()
        except Exception as error:
            self.cancel(attempt_id, sink)
            sink(Progress(attempt=attempt_id, end=Progress.INVALID, error=one_line(error)))
            return
        self._jobs[sink, attempt_id] = job
        # The replica may have stopped taking requests while the prompt was encoded.
        cause = self._refusal(job.is_comparison)
        if cause:
            self._hand_back(job, cause)
        elif self._engine is not None:
            self._admit(job, self._engine)

    def _admit_held(self) -> None:
        for key, job in list(self._jobs.items()):
            if self._engine is not None and job.engine_id is None and self._jobs.get(key) is job:
                self._admit(job, self._engine)

    def _start_next_suspect(self, after: Job) -> None:
        if after is self._starting_suspect:
            self._starting_suspect = None
            self._admit_held()

    def _admit(self, job: Job, engine: Engine) -> None:
        if self.version < job.min_version:
            self._hand_back(job, f"it holds version {self.version}, below min_version {job.min_version}")
            return
        taken = self._progress(job, self.version, end=Progress.LENGTH if job.is_at_limit else Progress.RUNNING)
        taken.constrained = job.constrained
        if job.tokenized_here:
            taken.prompt_ids.extend(job.prompt_ids)
        if job.chat_format:
            taken.chat_format.CopyFrom(wire.encode_chat_format(job.chat_format))
        if taken.end:
            self._end(job, taken)
            return
        if job.request_id in self._suspects:
            if self._starting_suspect is not None:
                return
            self._starting_suspect = job
        if not self._running:
            self.last_progress = time.monotonic()
        job.engine_id = next(self._engine_ids)
        job.cache_version = self.version
        self._running[job.engine_id] = job, engine
        engine.submit(job.engine_request(job.engine_id))
        job.sink(taken)

    def _progress(self, job: Job, version: int, end: "Progress.End.ValueType" = Progress.RUNNING) -> Progress:
        return Progress(attempt=job.attempt, version=version, global_steps=self._labels[version], end=end)

    def _hand_back(self, job: Job, cause: str) -> None:
        self._end(job, _handed_back(job.attempt, cause))

    def _end(self, job: Job, progress: Progress) -> None:
        self.cancel(job.attempt, job.sink)
        self._send_end(job.sink, job.request_id, progress)

    def _send_end(self, sink: Sink, request_id: str, ending: Progress) -> None:
        how = Progress.End.Name(ending.end).lower()
        cause = f" {ending.error!r}" if ending.error else ""
        log.info("%s left=%s version=%d%s", tag(request_id), how, self.version, cause)
        sink(ending)

    def _withdraw(self, job: Job) -> None:
        if job.engine_id is not None:
            _, engine = self._running.pop(job.engine_id)
            engine.cancel(job.engine_id)
            job.engine_id = None
            if job.has_tokens:
                self.decoding -= 1
            if not self._running:
                self.changed.notify()
            self._start_next_suspect(job)


def _handed_back(attempt_id: int, cause: str) -> Progress:
    return Progress(attempt=attempt_id, end=Progress.HANDED_BACK, error=cause)
