"""Sampling for the embedded engine, with vLLM's meaning for every setting."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from baton_rollout.engines import EngineRequest, Likeliest


@dataclass(eq=False)
class Row:
    """A request in the batch."""

    request: EngineRequest
    sampled: list[int] = field(default_factory=list)
    likeliest: Likeliest = ()  # For the last token.

    def __post_init__(self) -> None:
        # A generator of its own, so that what else is in the batch does not matter.
        self.random = random.Random(self.request.seed)

    @property
    def finished(self) -> bool:
        return len(self.sampled) >= self.request.max_tokens or self.sampled[-1] in self.request.stop_ids


def sample(
    logits: torch.Tensor, rows: Sequence[Row], eos_ids: frozenset[int], banned_ids: frozenset[int]
) -> list[float]:
    """Appends a token to each row. Returns their log-probabilities under the distributions sampled."""
    temperatures = torch.tensor([row.request.temperature for row in rows], device=logits.device)
    greedy = temperatures == 0
    logits = logits.float() / temperatures.masked_fill(greedy, 1)[:, None]
    logits[:, list(banned_ids)] = -torch.inf
    for row, row_logits in zip(rows, logits, strict=True):
        if len(row.sampled) < row.request.min_tokens:
            row_logits[list(row.request.stop_ids | eos_ids)] = -torch.inf
        if row.request.temperature > 0:
            _truncate(row_logits, row.request.top_k, row.request.top_p)
    log_probs = logits.log_softmax(-1)
    cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
    draws = cumulative.new_tensor([[row.random.random()] for row in rows]) * cumulative[:, -1:]
    drawn = torch.searchsorted(cumulative, draws, right=True)[:, 0].clamp(max=logits.shape[-1] - 1)
    tokens = torch.where(greedy, logits.argmax(-1), drawn)
    for index, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
        row.sampled.append(token)
        if row.request.top_logprobs:
            top = log_probs[index].topk(row.request.top_logprobs)
            row.likeliest = [list(zip(top.indices.tolist(), top.values.tolist(), strict=True))]
    return log_probs.gather(1, tokens[:, None])[:, 0].tolist()


def _truncate(logits: torch.Tensor, top_k: int, top_p: float) -> None:
    if 0 < top_k < len(logits):
        logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
    if top_p < 1:
        probabilities, order = logits.softmax(-1).sort(descending=True)
        mass_before = probabilities.cumsum(0) - probabilities
        logits[order[mass_before >= top_p]] = -torch.inf
