"""Splits the gap between the trainer's and the rollout's log-probs by replica, and by whether a token is stale.

Each token gets the number of its origin. The ranks sum the gap for each number, so the split needs no further pass.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from baton_trainer.types import Array, Metrics, Segment, TokenBatch

COLUMN = "origins"
PREFIX = "origins/"


class TokenOrigins:
    """Numbers the origins of a run's tokens: the replica that sampled each, and whether it is fresh."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, bool], int] = {}

    def column(self, segments: Sequence[Segment], fresh_version: int | None) -> Array:
        """A token is fresh if `fresh_version`, which holds the trainer's weights, made it and its whole KV cache."""
        columns = []
        for segment in segments:
            column = np.zeros(len(segment.response_ids), np.int16)
            for span in segment.spans:
                is_fresh = fresh_version is not None and span.version >= fresh_version and not span.stale_kv
                column[span.start : span.end] = self._numbers.setdefault((span.replica, is_fresh), len(self._numbers))
            columns.append(column)
        return np.concatenate(columns)

    def mean_gaps(self, reported: Metrics) -> Metrics:
        """Takes the backend's metrics of one pass. An origin that had no token in it gets no value."""
        gaps: Counter[str] = Counter()
        tokens: Counter[str] = Counter()
        for (replica, is_fresh), number in self._numbers.items():
            names = [f"logprob_gap/replicas/{replica}", "logprob_gap/fresh" if is_fresh else "logprob_gap/stale"]
            gaps.update(dict.fromkeys(names, reported.get(f"{PREFIX}{number}/gap", 0)))
            tokens.update(dict.fromkeys(names, reported.get(f"{PREFIX}{number}/tokens", 0)))
        return {name: gaps[name] / tokens[name] for name in sorted(tokens) if tokens[name]}


def origins_in(batches: Iterable[TokenBatch]) -> list[int]:
    numbers: set[int] = set()
    for batch in batches:
        if COLUMN in batch.columns:
            numbers.update(np.unique(batch.columns[COLUMN]).astype(int).tolist())
    return sorted(numbers)


def sums_by_origin(
    terms: Mapping[str, torch.Tensor], columns: Mapping[str, torch.Tensor], origins: Sequence[int]
) -> dict[str, torch.Tensor]:
    """Returns each origin's summed gap and its number of tokens, in one micro-batch."""
    gaps = terms.get("logprob_gap/mean")
    if gaps is None:
        return {}
    sums = {}
    for number in origins:
        is_own = columns["loss_mask"] & (columns[COLUMN] == number)
        sums[f"{PREFIX}{number}/gap"] = gaps.detach().where(is_own, 0).sum()
        sums[f"{PREFIX}{number}/tokens"] = is_own.sum().to(gaps.dtype)
    return sums
