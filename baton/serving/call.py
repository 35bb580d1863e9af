"""One caller's request, across all its attempts.

A call holds every token so far, so any replica can continue it. Its versions never fall.
"""

from baton import wire
from baton.types import StopReason
from baton.v1 import rollout_pb2


class Call:
    def __init__(self, request: rollout_pb2.GenerateRequest) -> None:
        self.request = request
        self.min_version = request.min_version
        self.setbacks = 0  # Attempts that a replica took and lost, since the last token.
        self._response = rollout_pb2.GenerateResponse(request_id=request.request_id, prompt_ids=request.prompt_ids)
        self._text: list[str] = []
        self._taken = False
        self._first_label: int | None = None
        self._last_label: int | None = None

    @property
    def resumes(self) -> bool:
        return self.request.resume or not self.request.HasField("resume")

    @property
    def has_tokens(self) -> bool:
        return bool(self._response.token_ids)

    def next_request(self) -> rollout_pb2.GenerateRequest:
        """What a replica needs to go on from here."""
        request = rollout_pb2.GenerateRequest()
        request.CopyFrom(self.request)
        request.min_version = self.min_version
        request.generated_ids.extend(self._response.token_ids)
        if self._response.prompt_ids and not request.prompt_ids:
            request.ClearField("prompt")
            request.ClearField("messages")
            request.prompt_ids.extend(self._response.prompt_ids)
        return request

    def absorb(self, progress: rollout_pb2.Progress, replica: str) -> None:
        if not progress.HasField("version"):
            return
        self._last_label = wire.label_of(progress)
        if not self._taken:
            self._taken, self._first_label = True, self._last_label
            self._response.prompt_ids.extend(progress.prompt_ids)
        if progress.token_ids:
            self._add_tokens(progress, replica)
        self._text.append(progress.text)
        if progress.trim:
            self._text = ["".join(self._text)[: -progress.trim]]

    def response(self, stop_reason: StopReason) -> rollout_pb2.GenerateResponse:
        self._response.MergeFrom(
            rollout_pb2.GenerateResponse(
                text="".join(self._text),
                stop_reason=stop_reason,
                global_steps=self._last_label,
                min_global_steps=self._first_label,
                max_global_steps=self._last_label,
            )
        )
        return self._response

    def _add_tokens(self, progress: rollout_pb2.Progress, replica: str) -> None:
        self.min_version = max(self.min_version, progress.version)
        self.setbacks = 0
        spans = self._response.spans
        source = (progress.version, replica, progress.stale_kv)
        if not spans or (spans[-1].version, spans[-1].replica, spans[-1].stale_kv) != source:
            spans.add(
                start=len(self._response.token_ids),
                version=progress.version,
                global_steps=self._last_label,
                replica=replica,
                stale_kv=progress.stale_kv,
            )
        self._response.token_ids.extend(progress.token_ids)
        self._response.log_probs.extend(progress.log_probs)
        spans[-1].end = len(self._response.token_ids)
