"""Taking tokens from the steps of vLLM's engine core, and passing them on in batches.

vLLM's own path makes several objects and wakes a task for each token, which is too slow to keep up with a GPU. So
that path sees only a request's first and last step. Tokens are buffered here, and `flush` delivers them for all
requests: after every step under light load, and less often under heavy load.

vLLM stamps each step with its weight version, so late delivery never gives a token the wrong version.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.errors import one_line
from baton.replay import KeptSets
from baton_rollout.engines import EngineListener, EngineRequest, PromptScore, Recorded
from baton_rollout.engines.vllm_kept_sets import logprobs_needed, read_kept_set
from baton_rollout.engines.vllm_releases import StepScores

# Each token delivery is followed by a pause of `_PAUSE_FACTOR` times its CPU time, at most `_MAX_PAUSE` seconds.
_PAUSE_FACTOR = 3
_MAX_PAUSE = 0.1


@dataclass(slots=True)
class _NewTokens:
    """What one request has gained since the last flush."""

    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    likeliest: list[list[tuple[int, float]]] = field(default_factory=list)
    experts: list[NDArray[Any]] = field(default_factory=list)
    kept_sets: list[KeptSets] = field(default_factory=list)

    def recorded(self) -> Recorded:
        experts = np.concatenate(self.experts) if self.experts else None
        return Recorded(experts, KeptSets.joined(self.kept_sets) if self.kept_sets else None)


class Outputs:
    """Stands between vLLM's engine core and its output processor."""

    def __init__(self, processor: Any, listener: EngineListener) -> None:
        self._processor = processor
        self._listener = listener
        self._vllm_process = processor.process_outputs
        processor.process_outputs = self._on_step
        self._unstarted: dict[str, EngineRequest] = {}
        self._started: dict[str, EngineRequest] = {}
        self._vllm_ids: dict[int, str] = {}
        self._new_tokens: dict[int, _NewTokens] = {}
        self._version = "0"  # This weight version sampled all the tokens in `_new_tokens`.
        self._has_output = asyncio.Event()

    def expect(self, request: EngineRequest) -> str:
        name = str(request.id)
        self._unstarted[name] = request
        return name

    def forget(self, request_id: int) -> None:
        self._unstarted.pop(str(request_id), None)
        self._started.pop(self._vllm_ids.pop(request_id, ""), None)

    async def run(self) -> None:
        while True:
            await self._has_output.wait()
            self._has_output.clear()
            began = time.thread_time()
            self.flush()
            await asyncio.sleep(min(_PAUSE_FACTOR * (time.thread_time() - began), _MAX_PAUSE))

    def flush(self) -> None:
        """Delivers the buffered tokens of all requests together, whether they have finished or not."""
        gained = self._new_tokens
        self._new_tokens = {}
        version = int(self._version)
        for request_id, new in gained.items():
            try:
                self._listener.on_tokens(
                    request_id, new.token_ids, new.log_probs, version, new.likeliest, new.recorded()
                )
            except Exception as error:  # One request's fault must not stop the tokens of the others.
                self._listener.on_request_failed(request_id, one_line(error), False)

    def _on_step(
        self, outputs: Sequence[Any], timestamp: float, statistics: Any, weight_version: str | None, **packed: Any
    ) -> Any:
        if weight_version is not None and weight_version != self._version:
            self.flush()
            self._version = weight_version
        scores = StepScores(**packed)
        for_vllm = []
        for place, output in enumerate(outputs):
            request = self._started.get(output.request_id)
            if request is None or output.finish_reason is not None or statistics is not None:
                for_vllm.append(place)
            request = request or self._start(output.request_id)
            if request and output.new_token_ids:
                if request.prompt_logprobs is not None and output.new_prompt_logprobs_tensors is not None:
                    self._listener.on_prompt_scored(request.id, _prompt_scores(output.new_prompt_logprobs_tensors))
                self._buffer(request, output, scores.of(place, output))
            output.routed_experts = None  # vLLM would hold them until the request ends.
        self._has_output.set()
        passed_on = [outputs[place] for place in for_vllm]
        packed = scores.keywords_for(for_vllm, outputs)
        return self._vllm_process(passed_on, timestamp, statistics, weight_version=weight_version, **packed)

    def _start(self, vllm_id: str) -> EngineRequest | None:
        state = self._processor.request_states.get(vllm_id)
        request = self._unstarted.pop(state.external_req_id, None) if state else None
        if request:
            self._started[vllm_id] = request
            self._vllm_ids[request.id] = vllm_id
        return request

    def _buffer(self, request: EngineRequest, output: Any, scores: Any) -> None:
        gained = self._new_tokens.get(request.id) or self._new_tokens.setdefault(request.id, _NewTokens())
        gained.token_ids += output.new_token_ids
        if request.routes_from is not None and output.routed_experts is not None:
            gained.experts.append(output.routed_experts)
        # Every row is as wide as the widest that the batch has asked for.
        width = logprobs_needed(request) + 1
        rows = scores.logprobs[:, :width].tolist()
        if request.returns_kept_sets:
            for ids, row in zip(scores.logprob_token_ids[:, :width].tolist(), rows, strict=True):
                kept_set, log_prob = read_kept_set(ids, row)
                gained.kept_sets.append(kept_set)
                gained.log_probs.append(log_prob)
        else:
            for row in rows:
                gained.log_probs.append(row[0])
        top = request.top_logprobs
        if top:
            for ids, row in zip(scores.logprob_token_ids.tolist(), rows, strict=True):
                gained.likeliest.append(list(zip(ids[1 : top + 1], row[1 : top + 1], strict=True)))


def _prompt_scores(tensors: Any) -> list[PromptScore]:
    columns = (tensors.logprob_token_ids.tolist(), tensors.logprobs.tolist(), tensors.selected_token_ranks.tolist())
    return [
        PromptScore(log_probs[0], rank, list(zip(token_ids[1:], log_probs[1:], strict=True)))
        for token_ids, log_probs, rank in zip(*columns, strict=True)
    ]
