"""One caller's request, across all its attempts.

A call holds every token so far, so any replica can continue it. Its versions never fall.
"""

import copy
import time
import uuid
from collections.abc import Callable
from typing import Any

from baton import wire
from baton.types import StopReason
from baton.v1 import rollout_pb2


class Call:
    def __init__(
        self, request: rollout_pb2.GenerateRequest, top_logprobs: int | None = None, part_of: str = ""
    ) -> None:
        """With `top_logprobs`, each token gets its `details`. Aborting the id `part_of` aborts it too."""
        self.part_of = part_of
        self.id = request.request_id = request.request_id or uuid.uuid4().hex
        self.request = request
        self.arrived_at = time.monotonic()
        self.first_token_at: float | None = None
        self.on_news: Callable[[], None] | None = None
        self.details: list[rollout_pb2.TokenDetail] = []
        self.min_version = request.min_version
        self.setbacks = 0  # Attempts that a replica took and lost, since the last token.
        self.so_far = rollout_pb2.GenerateResponse(request_id=request.request_id, prompt_ids=request.prompt_ids)
        self.texts: list[str] = []
        self.taken = False
        self._sources: list[dict[str, Any]] = []
        self._source: tuple[int, str, bool] | None = None  # That of the last span.
        self._top_logprobs = top_logprobs
        self._first_label: int | None = None
        self._last_label: int | None = None

    @property
    def resumes(self) -> bool:
        return self.request.resume or not self.request.HasField("resume")

    @property
    def has_tokens(self) -> bool:
        return bool(self.so_far.token_ids)

    def sources(self) -> list[dict[str, Any]]:
        """Each span as plain Python, made once. Its `end` may be out of date."""
        if len(self._sources) < len(self.so_far.spans):
            self._sources += map(wire.to_dict, self.so_far.spans[len(self._sources) :])
        return self._sources

    def next_attempt(self, attempt_id: int) -> rollout_pb2.Attempt:
        """What a replica needs to go on from here."""
        attempt = rollout_pb2.Attempt(id=attempt_id, request=self.request, top_logprobs=self._top_logprobs)
        request = attempt.request
        request.min_version = self.min_version
        request.generated_ids.extend(self.so_far.token_ids)
        if self.so_far.prompt_ids and not request.prompt_ids:
            for field in ("prompt", "messages", "tools_json", "chat_template_kwargs_json"):
                request.ClearField(field)
            request.prompt_ids.extend(self.so_far.prompt_ids)
        return attempt

    def absorb(self, progress: rollout_pb2.Progress, replica: str) -> None:
        if not progress.HasField("version"):
            return
        self._last_label = wire.label_of(progress)
        if not self.taken:
            self.taken, self._first_label = True, self._last_label
            self.so_far.prompt_ids.extend(progress.prompt_ids)
        if progress.token_ids:
            self._add_tokens(progress, replica)
        self.texts.append(progress.text)
        if progress.trim:
            self.texts = ["".join(self.texts)[: -progress.trim]]
        if self.on_news:
            self.on_news()

    def response(self, stop_reason: StopReason) -> rollout_pb2.GenerateResponse:
        self.so_far.MergeFrom(
            rollout_pb2.GenerateResponse(
                text="".join(self.texts),
                stop_reason=stop_reason,
                global_steps=self._last_label,
                min_global_steps=self._first_label,
                max_global_steps=self._last_label,
            )
        )
        return self.so_far

    def _add_tokens(self, progress: rollout_pb2.Progress, replica: str) -> None:
        self.min_version = max(self.min_version, progress.version)
        self.first_token_at = self.first_token_at or time.monotonic()
        self.setbacks = 0
        spans = self.so_far.spans
        source = (progress.version, replica, progress.stale_kv)
        if source != self._source:
            self._source = source
            spans.add(
                start=len(self.so_far.token_ids),
                version=progress.version,
                global_steps=self._last_label,
                replica=replica,
                stale_kv=progress.stale_kv,
            )
        self.so_far.token_ids.extend(progress.token_ids[:])
        self.so_far.log_probs.extend(progress.log_probs[:])
        if self._top_logprobs is not None:
            self.details += map(copy.copy, progress.details)  # Or each would keep its whole frame alive.
        spans[-1].end = len(self.so_far.token_ids)
