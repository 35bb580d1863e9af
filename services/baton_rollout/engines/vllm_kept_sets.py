"""Reads each token's kept set from vLLM's top log-probs, in which a token that was cut off has -inf.

vLLM's own `return_sampling_mask` would refuse every greedy request, and so the default validation.
"""

import math

import numpy as np

from baton.replay import KeptSets
from baton_rollout.engines import EngineRequest

MAX_TOP_K = 256
# vLLM also keeps the tokens that tie with the k-th, and in bfloat16 ties are common.
_ROOM_FOR_TIES = 16
MAX_LOGPROBS = MAX_TOP_K + _ROOM_FOR_TIES


def why_no_kept_sets(top_k: int) -> str | None:
    if 0 < top_k <= MAX_TOP_K:
        return None
    return f"top_k: vLLM can return the tokens that it kept only with a top_k of 1 to {MAX_TOP_K}"


def logprobs_needed(request: EngineRequest) -> int:
    """Returns how many top log-probs vLLM must give for each token."""
    if not request.returns_kept_sets:
        return request.top_logprobs
    return max(request.top_k + _ROOM_FOR_TIES, request.top_logprobs)


def read_kept_set(token_ids: list[int], log_probs: list[float]) -> tuple[KeptSets, float]:
    """Takes the sampled token, followed by the likeliest ones. Returns its set, and its log-prob within that set."""
    is_complete = log_probs[-1] == -math.inf
    listed = log_probs.index(-math.inf) if is_complete else len(log_probs)
    kept = dict(zip(token_ids[:listed], log_probs[:listed], strict=True))
    kept_set = KeptSets(np.array([len(kept)], np.int32), np.fromiter(kept, np.int32))
    if is_complete:
        return kept_set, log_probs[0]
    # More tokens tie than there was room for, so those that are listed may add up to less than 1.
    return kept_set, log_probs[0] - float(np.logaddexp.reduce(list(kept.values())))
