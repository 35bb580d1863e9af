"""Applies penalties and grammars in vLLM, with one logits processor for each of its two model runners."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from baton.model import pretrained
from baton.types import ModelSource
from baton_rollout.engines.logit_rules import LogitRules, RuleState
from baton_rollout.engines.vllm_releases import v1_logits_processor
from baton_rollout.grammars import Grammars

_KEY = "baton_rules"


def options_for(rules: LogitRules, end_ids: Collection[int]) -> dict[str, Any]:
    """Returns the `SamplingParams` arguments that apply a request's penalties and grammar.

    vLLM's own penalties are used unless there is a grammar, or they would miss a resumed response's earlier tokens.
    """
    counts_earlier_tokens = rules.earlier and (rules.presence_penalty or rules.frequency_penalty)
    if rules.grammar or rules.forced_ids or counts_earlier_tokens:
        return {"extra_args": {_KEY: dataclasses.asdict(rules), "baton_end_ids": sorted(end_ids)}}
    return {name: getattr(rules, name) for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")}


class _StateMaker:
    def __init__(self, vllm_config: Any) -> None:
        self._model = vllm_config.model_config
        self._grammars: Grammars | None = None

    def __call__(self, sampling_params: Any, prompt_ids: Sequence[int]) -> RuleState:
        rules = LogitRules(**sampling_params.extra_args[_KEY])
        model = self._model
        if rules.grammar and self._grammars is None:
            tokenizer = pretrained.load_tokenizer(ModelSource(model.model, model.revision, model.trust_remote_code))
            self._grammars = Grammars(tokenizer, model.get_vocab_size(), sampling_params.extra_args["baton_end_ids"])
        return RuleState(rules, prompt_ids, self._grammars)


def _has_rules(sampling_params: Any) -> bool:
    return _KEY in (sampling_params.extra_args or ())


class RequestProcessor(v1_logits_processor()):  # type: ignore[misc]
    """Applies penalties and grammars in vLLM's V1 model runner, which CPUs use."""

    def __init__(self, vllm_config: Any, device: torch.device, is_pin_memory: bool) -> None:
        super().__init__(vllm_config, device, is_pin_memory)
        self._make_state = _StateMaker(vllm_config)

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., torch.Tensor] | None:
        state: RuleState | None = None

        def process(prompt_ids: list[int], output_ids: list[int], logits: torch.Tensor) -> torch.Tensor:
            nonlocal state
            state = state or self._make_state(params, prompt_ids)
            state.apply(logits, output_ids[state.sampled :])
            return logits

        return process if _has_rules(params) else None


class SlotProcessor(LogitsProcessor):  # type: ignore[misc]
    """Applies penalties and grammars in vLLM's V2 model runner, which keeps each request's tokens on the GPU."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._make_state = _StateMaker(vllm_config)
        self._requests = req_states
        self._params: dict[int, Any] = {}
        self._states: dict[int, RuleState] = {}

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._params.pop(req_idx, None)
        self._states.pop(req_idx, None)
        if _has_rules(sampling_params):
            self._params[req_idx] = sampling_params
        return req_idx in self._params

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        rows = zip(ctx.idx_mapping_np.tolist(), ctx.seq_lens_upper_bound_np.tolist(), strict=False)
        for row, (slot, length) in enumerate(rows if self._params else ()):
            if slot in self._params and length >= (prompt_length := int(self._requests.prompt_len.np[slot])):
                token_ids = self._requests.all_token_ids.gpu[slot]
                if slot not in self._states:
                    self._states[slot] = self._make_state(self._params[slot], token_ids[:prompt_length].tolist())
                state = self._states[slot]
                state.apply(logits[row], token_ids[prompt_length + state.sampled : length].tolist())
        return logits
