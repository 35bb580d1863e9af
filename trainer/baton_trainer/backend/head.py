"""Log-probs and entropies from hidden states, with the logits of only a slice of the vocabulary in memory at a time.

Slicing the vocabulary, and not the tokens, makes each row of the head's gradient one matrix product over all tokens.
That product sums in float32, and so does the hidden states' gradient over the slices.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.functional import linear

from baton.replay import KeptSets
from baton_trainer.backend.compiling import fused
from baton_trainer.backend.device import to_device
from baton_trainer.types import Array

# Without compiling, a slice has this many (token, vocabulary entry) pairs: 256 MB in float32.
LOGITS_PER_SLICE = 1 << 26
# A compiled kernel holds no logits in float32, and is made for one width of slice.
COMPILED_SLICE_WIDTH = 16_384
BANNED_LOGIT = -1e9
_ALIGNMENT = 128


def slice_width(positions: int, compiles: bool) -> int:
    if compiles:
        return COMPILED_SLICE_WIDTH
    return max(LOGITS_PER_SLICE // max(positions, 1) // _ALIGNMENT, 1) * _ALIGNMENT


class Targets:
    """The tokens whose log-probs are needed, as distinct pairs of a position and the token that it predicts.

    A position may have several: a shared prompt's last one predicts the first token of each of its responses. Each
    member of a token's kept set is a pair too.
    """

    def __init__(
        self,
        positions: Array,
        token_ids: Array,
        vocabulary: int,
        compiles: bool,
        device: torch.device,
        kept: KeptSets | None = None,
    ) -> None:
        asked = len(token_ids)
        self._has_sets = kept is not None
        if kept is not None:
            owners = kept.owners()
            positions = np.concatenate([positions, positions[owners]])
            token_ids = np.concatenate([token_ids, kept.token_ids])
            self._owners = to_device(owners, device)
            self._has_no_set = to_device(kept.sizes == 0, device)
        distinct, rows = np.unique(positions, return_inverse=True)
        stride = max(len(distinct), 1)
        pairs, pair_numbers = np.unique(token_ids.astype(np.int64) * stride + rows, return_inverse=True)
        width = slice_width(len(distinct), compiles)
        self.compiles = compiles
        self.positions = to_device(distinct, device)
        self.pair_numbers = to_device(pair_numbers[:asked], device)  # For each token that was asked for, its pair.
        if kept is not None:
            self._member_pairs = to_device(pair_numbers[asked:], device)
        # The pairs are sorted by token. For each, `rows` has its index in `positions`.
        self.rows = to_device(pairs % stride, device)
        self.token_ids = to_device(pairs // stride, device)
        starts = range(0, vocabulary, width)
        edges = np.searchsorted(pairs // stride, [*starts, vocabulary]).tolist()
        if edges[-1] < len(pairs):
            raise ValueError(f"token {token_ids.max()} is outside the model's vocabulary of {vocabulary}")
        # Each slice of the vocabulary, with the pairs whose token lies in it.
        self.slices = [(slice(start, start + width), slice(*edges[at : at + 2])) for at, start in enumerate(starts)]

    def log_probs_from(self, of_pairs: torch.Tensor) -> torch.Tensor:
        """Takes each pair's log-prob, and returns each token's, normalised over its kept set if it has one."""
        log_probs = of_pairs[self.pair_numbers]
        if not self._has_sets:
            return log_probs
        members = of_pairs[self._member_pairs]
        zeros = torch.zeros_like(log_probs)
        largest = zeros.scatter_reduce(0, self._owners, members.detach(), "amax", include_self=False)
        totals = self._has_no_set.to(zeros.dtype).index_add(0, self._owners, (members - largest[self._owners]).exp())
        return log_probs - largest - totals.log()


@dataclass(frozen=True)
class Distribution:
    """How the head's raw logits become the distribution that tokens were sampled from."""

    scale: float
    cap: float | None
    temperature: float
    bans: torch.Tensor  # For each entry of the vocabulary, 0 or `BANNED_LOGIT`.


def score(
    states: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    targets: Targets,
    distribution: Distribution,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each pair's log-prob, and the entropy at its position. Without a `weight`, `states` are raw logits."""
    return _Score.apply(states, weight, bias, targets, distribution)  # type: ignore[no-any-return,no-untyped-call]


def final_logits(raw: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    """Returns the logits as the model's own `forward` does."""
    logits = raw.float()
    if scale != 1:
        logits = logits * scale
    return (logits / cap).tanh() * cap if cap else logits


class _Score(torch.autograd.Function):
    """Scores the targets chunk by chunk, so that the logits of a whole micro-batch never exist at once."""

    @staticmethod
    def forward(
        ctx: Any,
        states: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        targets: Targets,
        distribution: Distribution,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # As a tensor, another temperature needs no other compiled graph.
        temperature = torch.full((), distribution.temperature, device=states.device)
        shaping = (temperature, distribution.scale, distribution.cap)
        summaries = []
        chosen = []
        for entries, pairs in targets.slices:
            raw = _raw_logits(states, weight, bias, entries)
            summaries.append(fused(_summarize, targets.compiles)(raw, distribution.bans[entries], *shaping))
            chosen.append(raw[targets.rows[pairs], targets.token_ids[pairs] - entries.start])
        chosen_raw = torch.cat(chosen)

        largest, totals, moments = torch.stack(summaries, 1)
        log_totals = (largest + totals.log()).logsumexp(0)
        offsets = largest - log_totals
        entropies = -(offsets.exp() * (moments + offsets * totals)).sum(0)
        log_probs = _logits(chosen_raw, distribution.bans[targets.token_ids], *shaping) - log_totals[targets.rows]

        ctx.targets = targets
        ctx.distribution = distribution
        ctx.shaping = shaping
        ctx.last_raw = [raw]  # The backward pass starts with this slice, so keeping it adds no peak memory.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, weight, bias, chosen_raw, log_probs, log_totals, entropies)
        return log_probs, entropies[targets.rows]

    @staticmethod
    def backward(ctx: Any, of_log_probs: torch.Tensor | None, of_entropies: torch.Tensor | None) -> tuple[Any, ...]:
        """d log p(token) / d logit = [the logit is the token's] - p, and d entropy / d logit = -p (log p + entropy)."""
        states, weight, bias, chosen_raw, log_probs, log_totals, entropies = ctx.saved_tensors
        targets = ctx.targets
        rows = targets.rows
        if of_log_probs is None:
            of_log_probs = torch.zeros_like(log_probs)
        # A row's gradient is p * (constant + slope * log p), and more at its pairs' tokens.
        constants = -torch.zeros_like(log_totals).index_add_(0, rows, of_log_probs)
        slopes = None
        if of_entropies is not None:
            slopes = -torch.zeros_like(log_totals).index_add_(0, rows, of_entropies)
            constants += slopes * entropies
        # At a likely token the two terms nearly cancel, so they are added before they are rounded.
        factors = constants[rows] if slopes is None else constants[rows] + slopes[rows] * log_probs
        of_chosen = _to_raw(of_log_probs + log_probs.exp() * factors, chosen_raw, *ctx.shaping)

        of_states = torch.zeros_like(states, dtype=states.dtype if weight is None else torch.float32)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for entries, pairs in reversed(targets.slices):
            raw = ctx.last_raw.pop() if ctx.last_raw else _raw_logits(states, weight, bias, entries)
            bans = ctx.distribution.bans[entries]
            of_raw = fused(_raw_gradient, targets.compiles)(raw, bans, log_totals, constants, slopes, *ctx.shaping)
            del raw
            of_raw[rows[pairs], targets.token_ids[pairs] - entries.start] = of_chosen[pairs]
            if weight is None:
                of_states[:, entries] = of_raw
            else:
                of_states += of_raw @ weight[entries]
            if of_weight is not None:
                torch.mm(of_raw.T, states, out=of_weight[entries])
            if of_bias is not None:
                of_bias[entries] = of_raw.sum(0)
            del of_raw
        return of_states.to(states.dtype), of_weight, of_bias, None, None


def _raw_logits(
    states: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, entries: slice
) -> torch.Tensor:
    if weight is None:
        return states[:, entries].contiguous()
    return linear(states, weight[entries], None if bias is None else bias[entries])


def _logits(
    raw: torch.Tensor, bans: torch.Tensor, temperature: torch.Tensor, scale: float, cap: float | None
) -> torch.Tensor:
    return torch.addcmul(bans, final_logits(raw, scale, cap), 1 / temperature)


def _to_raw(
    of_logits: torch.Tensor, raw: torch.Tensor, temperature: torch.Tensor, scale: float, cap: float | None
) -> torch.Tensor:
    """Takes a gradient back through `_logits`, in place."""
    of_logits.mul_(scale / temperature)
    if cap:
        of_logits.mul_(1 - (final_logits(raw, scale, cap) / cap).square())
    return of_logits.to(raw.dtype)


def _summarize(
    raw: torch.Tensor, bans: torch.Tensor, temperature: torch.Tensor, scale: float, cap: float | None
) -> torch.Tensor:
    """Returns for each row its largest logit, and with x = logit - largest, the sums of exp(x) and of x exp(x)."""
    logits = _logits(raw, bans, temperature, scale, cap)
    largest = logits.amax(1)
    shifted = logits.sub_(largest[:, None])
    powers = shifted.exp()
    return torch.stack([largest, powers.sum(1), shifted.mul_(powers).sum(1)])


def _raw_gradient(
    raw: torch.Tensor,
    bans: torch.Tensor,
    log_totals: torch.Tensor,
    constants: torch.Tensor,
    slopes: torch.Tensor | None,
    temperature: torch.Tensor,
    scale: float,
    cap: float | None,
) -> torch.Tensor:
    log_probs = _logits(raw, bans, temperature, scale, cap).sub_(log_totals[:, None])
    factors = constants[:, None] if slopes is None else constants[:, None] + slopes[:, None] * log_probs
    return _to_raw(log_probs.exp_().mul_(factors), raw, temperature, scale, cap)
