"""Puts a request's sampling settings in vLLM's terms."""

from typing import Any

from baton_rollout.engines import EngineRequest
from baton_rollout.engines.vllm_kept_sets import logprobs_needed
from baton_rollout.served_model import ServedModel


def sampling_params(request: EngineRequest, served: ServedModel, speculates: bool) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    from baton_rollout.engines.vllm_logit_rules import options_for

    return SamplingParams(
        max_tokens=request.max_tokens,
        min_tokens=request.min_tokens,
        stop_token_ids=sorted(request.stop_ids),
        # vLLM's own EOS handling is off, since `stop_ids` already includes EOS unless the request ignores it.
        ignore_eos=True,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        seed=request.seed,
        min_p=request.min_p,
        **_bias_options(request, served, speculates),
        prompt_logprobs=request.prompt_logprobs,
        **options_for(request.rules, served.eos_ids) if request.rules else {},
        logprobs=logprobs_needed(request),
        routed_experts_prompt_start=_first_route(request),
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )


def _bias_options(request: EngineRequest, served: ServedModel, speculates: bool) -> dict[str, Any]:
    """No response may hold an image's placeholder. With speculation vLLM refuses any bias, but takes banned words."""
    placeholder_ids = sorted(served.prompts.placeholder_ids)
    if speculates:
        banned_words = [[token] for token in placeholder_ids]
        return {"logit_bias": dict(request.logit_bias) or None, "_bad_words_token_ids": banned_words or None}
    return {"logit_bias": {**request.logit_bias, **dict.fromkeys(placeholder_ids, -100.0)} or None}


def _first_route(request: EngineRequest) -> int:
    """vLLM sends routes from a position of the prompt on, even to a request that wants none."""
    prompt = request.with_images.token_ids if request.with_images else request.token_ids
    last = len(prompt) - 1
    return last if request.routes_from is None else min(request.routes_from, last)
