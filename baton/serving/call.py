"""A call is one generate request across all its attempts. An attempt is one run of it on one replica.

A call keeps the tokens generated so far, so any replica whose weights are at least as new can continue it.
"""

import copy
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from baton import wire
from baton.model.chat_format import ChatFormat
from baton.serving.recording import Recording
from baton.serving.suspicion import Suspicion
from baton.types import StopReason
from baton.v1 import rollout_pb2

_PLAIN = ChatFormat()


class Extras(NamedTuple):
    """Optional outputs that an HTTP API format asks a replica for, beyond those of a plain generate request."""

    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    keeps_markup: bool = False
    only_encodes: bool = False


class Call:
    """A request, with the tokens, text and spans that its attempts have produced so far."""

    def __init__(self, request: rollout_pb2.GenerateRequest, extras: Extras | None = None, part_of: str = "") -> None:
        """If an HTTP request asks for several completions, `part_of` is its id, so `/abort` can end them all."""
        self.part_of = part_of
        if not request.request_id:
            request.request_id = os.urandom(16).hex()
        self.id = request.request_id
        self.request = request
        self.arrived_at = time.monotonic()
        self.first_token_at: float | None = None
        # This callback runs when tokens arrive for an unfinished request. It must not raise.
        self.on_progress: Callable[[], None] | None = None
        self.details: list[rollout_pb2.TokenDetail] = []
        self.prompt_details: list[rollout_pb2.TokenDetail] = []
        self.stop_string = ""
        self.min_version = request.min_version
        self.failed_attempts = 0  # This counts the failed attempts since the request's last token.
        self.suspicion: Suspicion | None = None  # This is set once a replica has died under the request.
        self.so_far = rollout_pb2.GenerateResponse(request_id=request.request_id, prompt_ids=request.prompt_ids)
        self.token_ids = self.so_far.token_ids
        self.log_probs = self.so_far.log_probs
        self.spans: list[dict[str, Any]] = []
        self.texts: list[str] = []
        self.taken = False
        self.ended = False
        self.first_global_steps: int | None = None
        self.last_global_steps: int | None = None
        self._source: tuple[int, str, bool] | None = None
        self.chat_format = _PLAIN
        self._top_logprobs, self._prompt_logprobs, self._keeps_markup, self._only_encodes = extras or Extras()
        self._is_constrained = False
        self._recording = Recording() if request.HasField("routes_from") or request.return_kept_sets else None

    @classmethod
    def ended_with(cls, response: rollout_pb2.GenerateResponse, chat_format: ChatFormat) -> "Call":
        """Builds an ended Call from a finished response, so that it can be formatted as an HTTP API response."""
        call = cls(rollout_pb2.GenerateRequest())
        call.so_far.MergeFrom(response)
        call.spans = [wire.to_dict(span) for span in response.spans]
        call.ended = True
        call.chat_format = chat_format
        return call

    @property
    def resumes(self) -> bool:
        return self.request.resume or not self.request.HasField("resume")

    @property
    def has_tokens(self) -> bool:
        return bool(self.token_ids)

    @property
    def is_confined(self) -> bool:
        return self.suspicion is not None and self.suspicion.is_confined

    def may_run_on(self, replica: str) -> bool:
        return self.suspicion is None or self.suspicion.allows(replica)

    def next_attempt(self, attempt_id: int) -> rollout_pb2.Attempt:
        attempt = rollout_pb2.Attempt(id=attempt_id, top_logprobs=self._top_logprobs, keeps_markup=self._keeps_markup)
        if self._only_encodes:
            attempt.only_encodes = True
        if self._prompt_logprobs is not None and not self.has_tokens:
            attempt.prompt_logprobs = self._prompt_logprobs
        request = attempt.request
        request.CopyFrom(self.request)  # Passing it to `Attempt(...)` would serialize and parse it again.
        request.min_version = self.min_version
        if not self.taken:
            return attempt
        request.generated_ids.extend(self.token_ids)
        if self._recording and self._recording.routes_end is not None:
            request.routes_from = self._recording.routes_end
        if self.so_far.prompt_ids and not request.prompt_ids:
            for field in ("prompt", "messages", "tools_json", "chat_template_kwargs_json"):
                request.ClearField(field)
            request.prompt_ids.extend(self.so_far.prompt_ids)
        return attempt

    def add_progress(self, progress: rollout_pb2.Progress, replica: str) -> None:
        self.last_global_steps = progress.global_steps if progress.HasField("global_steps") else None
        if not self.taken:
            self.taken = True
            self.first_global_steps = self.last_global_steps
            self._is_constrained = progress.constrained
            self.so_far.prompt_ids.extend(progress.prompt_ids)
            if self._keeps_markup:
                self.chat_format = wire.decode_chat_format(progress.chat_format)
        token_ids = progress.token_ids
        if token_ids:
            source = (progress.version, replica, progress.stale_kv)
            if source != self._source:
                self._begin_span(source)
            self.failed_attempts = 0
            self.token_ids.extend(token_ids)
            self.log_probs.extend(progress.log_probs)
            self.spans[-1]["end"] = len(self.token_ids)
            if self._recording:
                self._recording.add(progress)
            if self._top_logprobs is not None:
                # Without the copy, each detail would keep the replica's whole protobuf message alive.
                self.details += map(copy.copy, progress.details)
            if self._prompt_logprobs is not None:
                self.prompt_details += progress.prompt_details
        self.texts.append(progress.text)
        if progress.trim:
            self.stop_string = progress.stop_string
            self.texts = ["".join(self.texts)[: -progress.trim]]

    def response(self, stop_reason: StopReason) -> rollout_pb2.GenerateResponse:
        response = self.so_far
        self.ended = True
        response.text = "".join(self.texts)
        response.stop_reason = stop_reason
        if self.first_global_steps is not None:
            response.min_global_steps = self.first_global_steps
        if self.last_global_steps is not None:
            response.global_steps = self.last_global_steps
            response.max_global_steps = self.last_global_steps
        for span in self.spans:
            response.spans.add(**span)
        if self._recording:
            self._recording.write_to(response)
        return response

    def _begin_span(self, source: tuple[int, str, bool]) -> None:
        self._source = source
        version, replica, stale_kv = source
        self.min_version = max(self.min_version, version)
        self.first_token_at = self.first_token_at or time.monotonic()
        start = len(self.token_ids)
        self.spans.append(
            {
                "start": start,
                "end": start,
                "version": version,
                "global_steps": self.last_global_steps,
                "replica": replica,
                "stale_kv": stale_kv,
                "constrained": self._is_constrained,
            }
        )


class Delta(msgspec.Struct):
    """A streamed piece of a response: its tokens `start` to `end`, and the text that is ready to send."""

    call: Call
    start: int
    end: int
    text: str
    is_last: bool

    @classmethod
    def all_of(cls, call: Call) -> "Delta":
        return cls(call, 0, len(call.token_ids), call.so_far.text, is_last=True)

    @property
    def token_ids(self) -> list[int]:
        return self.call.token_ids[self.start : self.end]

    @property
    def log_probs(self) -> list[float]:
        return self.call.log_probs[self.start : self.end]

    @property
    def details(self) -> list[rollout_pb2.TokenDetail]:
        return self.call.details[self.start : self.end]

    @property
    def spans(self) -> list[dict[str, Any]]:
        """Returns the weight version of each range of these tokens. Offsets count from the response's start."""
        spans = self.call.spans
        if spans and spans[-1]["start"] <= self.start < self.end:
            return [{**spans[-1], "start": self.start, "end": self.end}]
        overlapping = []
        for span in spans:
            start = max(span["start"], self.start)
            end = min(span["end"], self.end)
            if start < end:
                overlapping.append(span | {"start": start, "end": end})
        return overlapping


class DeltaReader:
    """Takes what a call has gained since the last look, holding back text that may begin a stop string."""

    __slots__ = ("_call", "_characters", "_held", "_stop", "_texts", "_tokens")

    def __init__(self, call: Call) -> None:
        self._call = call
        self._stop = tuple(call.request.sampling_params.stop[:])
        self._tokens = 0
        self._texts = 0
        self._characters = 0
        self._held = ""

    def take(self) -> Delta | None:
        call = self._call
        start = self._tokens
        end = len(call.token_ids)
        self._tokens = end
        if call.ended:
            return Delta(call, start, end, call.so_far.text[self._characters :], is_last=True)
        if start == end:
            return None
        text = "".join(call.texts[self._texts :])
        self._texts = len(call.texts)
        if self._stop:
            text = self._held + text
            certain = len(text) - partial_match(text, self._stop)
            self._held = text[certain:]
            text = text[:certain]
        self._characters += len(text)
        return Delta(call, start, end, text, is_last=False)


def partial_match(text: str, markers: Sequence[str]) -> int:
    """Returns how many characters at the end of `text` could be the start of one of the strings `markers`."""
    longest = 0
    for marker in markers:
        at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1)
        longest = max(longest, len(text) - at if at >= 0 else 0)
    return longest
