"""Applies a request's rules in vLLM. A grammar goes to `vllm_grammars.py`, and most penalties to vLLM's own sampler.

What is left, forced tokens and the penalties of a resumed response, has a logits processor for each model runner.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from baton_rollout.engines.logit_rules import LogitRules, RuleState, TokenIds
from baton_rollout.engines.vllm_grammars import add_grammar
from baton_rollout.engines.vllm_releases import v1_logits_processor

_KEY = "baton_rules"


def options_for(rules: LogitRules, end_ids: Collection[int]) -> dict[str, Any]:
    """Returns the `SamplingParams` arguments that apply a request's rules.

    vLLM's own penalties are used unless they would miss a resumed response's earlier tokens.
    """
    options: dict[str, Any] = {}
    counts_earlier_tokens = rules.earlier and (rules.presence_penalty or rules.frequency_penalty)
    if rules.forced_ids or counts_earlier_tokens:
        options["extra_args"] = {_KEY: dataclasses.asdict(dataclasses.replace(rules, grammar=None))}
    else:
        options["repetition_penalty"] = rules.repetition_penalty
        options["presence_penalty"] = rules.presence_penalty
        options["frequency_penalty"] = rules.frequency_penalty
    if rules.grammar:
        add_grammar(options, rules.grammar, rules.earlier, end_ids)
    return options


def _new_state(sampling_params: Any, prompt_ids: TokenIds) -> RuleState:
    return RuleState(LogitRules(**sampling_params.extra_args[_KEY]), prompt_ids)


def _has_rules(sampling_params: Any) -> bool:
    return _KEY in (sampling_params.extra_args or ())


class RequestProcessor(v1_logits_processor()):  # type: ignore[misc]
    """Applies the rules in vLLM's V1 model runner, which CPUs use."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[..., torch.Tensor] | None:
        state: RuleState | None = None

        def process(prompt_ids: list[int], output_ids: list[int], logits: torch.Tensor) -> torch.Tensor:
            nonlocal state
            state = state or _new_state(params, prompt_ids)
            state.apply(logits, output_ids[state.sampled :])
            return logits

        return process if _has_rules(params) else None


class SlotProcessor(LogitsProcessor):  # type: ignore[misc]
    """Applies the rules in vLLM's V2 model runner. The tokens stay on the GPU, since reading one would stall it."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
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
        if not self._params:
            return logits
        rows = zip(ctx.idx_mapping_np.tolist(), ctx.seq_lens_upper_bound_np.tolist(), strict=False)
        for row, (slot, length) in enumerate(rows):
            if slot in self._params:
                self._apply_to_row(logits[row], slot, length)
        return logits

    def _apply_to_row(self, logits: torch.Tensor, slot: int, length: int) -> None:
        prompt_length = int(self._requests.prompt_len.np[slot])
        if length < prompt_length:
            return  # The prompt is still being read, and vLLM drops what is sampled from this row.
        token_ids = self._requests.all_token_ids.gpu[slot]
        if slot not in self._states:
            self._states[slot] = _new_state(self._params[slot], token_ids[:prompt_length])
        state = self._states[slot]
        state.apply(logits, token_ids[prompt_length + state.sampled : length])
