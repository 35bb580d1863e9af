"""Sampling for the transformers engine, with vLLM's meaning for every setting."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from baton.replay import KeptSets
from baton_rollout.engines import EngineRequest, TopLogprobs
from baton_rollout.engines.logit_rules import RuleState


@dataclass(eq=False)
class Row:
    """A request in the running batch. `likeliest` and `kept_set` are those of its last token."""

    request: EngineRequest
    rules: RuleState | None = None
    sampled: list[int] = field(default_factory=list)
    likeliest: TopLogprobs = ()
    kept_set: KeptSets | None = None

    def __post_init__(self) -> None:
        # Each request has its own random generator, so a seeded result does not depend on the rest of the batch.
        self.random = random.Random(self.request.seed)

    @property
    def finished(self) -> bool:
        return len(self.sampled) >= self.request.max_tokens or self.sampled[-1] in self.request.stop_ids


def sample(
    logits: torch.Tensor, rows: Sequence[Row], eos_ids: frozenset[int], banned_ids: frozenset[int]
) -> list[float]:
    """Appends a token to each row. Returns the tokens' log-probs under the distributions sampled from."""
    # Rows are sampled one by one, since one row's logits fit in a CPU's cache and a batch's do not.
    draws = [_draw(row_logits, row, eos_ids, banned_ids) for row_logits, row in zip(logits, rows, strict=True)]
    tokens, log_probs = (torch.cat(column).tolist() for column in zip(*draws, strict=True))
    for row, token in zip(rows, tokens, strict=True):
        row.sampled.append(token)
    return log_probs


def _draw(
    logits: torch.Tensor, row: Row, eos_ids: frozenset[int], banned_ids: frozenset[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a token and its log-prob as device tensors, to avoid a host synchronization per row."""
    request = row.request
    logits = logits.to(torch.float32, copy=True)
    if request.logit_bias:
        logits[list(request.logit_bias)] += logits.new_tensor(list(request.logit_bias.values()))
    if row.rules is not None:
        row.rules.apply(logits, row.sampled[row.rules.sampled :])
    logits /= request.temperature or 1
    if len(row.sampled) < request.min_tokens:
        banned_ids |= request.stop_ids | eos_ids
    if banned_ids:
        logits[list(banned_ids)] = -torch.inf
    if request.temperature > 0:
        _truncate(logits, request.min_p, request.top_k, request.top_p)
    log_probs = logits.log_softmax(-1)
    if request.temperature > 0:
        token = _gumbel_max(log_probs, seed=row.random.getrandbits(63))
    else:
        token = logits.argmax(-1, keepdim=True)
    if request.top_logprobs:
        top = log_probs.topk(request.top_logprobs)
        row.likeliest = [list(zip(top.indices.tolist(), top.values.tolist(), strict=True))]
    if request.returns_kept_sets:
        kept = logits.isfinite().nonzero()[:, 0].int().numpy(force=True)
        row.kept_set = KeptSets(np.array([len(kept)], np.int32), kept)
    return token, log_probs[token]


def _gumbel_max(log_probs: torch.Tensor, seed: int) -> torch.Tensor:
    """Draws a token as argmax(log p - log(-log u)), with a uniform u for each token of the vocabulary.

    Rounding changes the result only if the two best scores nearly tie. In a cumulative sum, it would move the
    boundaries of all tokens, by more than a rare token's share.
    """
    generator = torch.Generator(log_probs.device).manual_seed(seed)
    # In float32 the noise would have too short a tail, and rare tokens would be drawn at the wrong rate.
    uniform = torch.rand(len(log_probs), generator=generator, dtype=torch.float64, device=log_probs.device)
    return (log_probs - uniform.log_().neg_().log_()).argmax(-1, keepdim=True)


def _truncate(logits: torch.Tensor, min_p: float, top_k: int, top_p: float) -> None:
    if min_p:
        logits[logits < logits.max() + math.log(min_p)] = -torch.inf
    if 0 < top_k < len(logits):
        logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
    if top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        mass_before = probabilities.cumsum(0) - probabilities
        logits[order[mass_before >= top_p]] = -torch.inf
