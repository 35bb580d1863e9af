"""Chooses the sequences that a pass must compute. One whose advantages are all 0 often gives no gradient.

Leaving it out changes no other token's loss weight, so the gradient stays what it was.
"""

import numpy as np

from baton_trainer.types import Array, Loss, TokenBatch


def can_skip(loss: Loss) -> bool:
    """Returns whether a token whose advantage is 0 is known to add nothing to this loss or to its gradient."""
    has_other_terms = bool(loss.kl_coefficient or loss.config.entropy_bonus)
    return loss.role == "policy" and loss.config.part_class.is_multiple_of_advantage and not has_other_terms


def sequences_with_gradient(batch: TokenBatch, loss: Loss) -> list[int]:
    """Returns the indices of the sequences that may give a gradient."""
    if not can_skip(loss):
        return list(range(len(batch)))
    has_advantage = batch.columns["loss_mask"] & (batch.columns["advantages"] != 0)
    return [int(index) for index in np.flatnonzero(_counts(batch, has_advantage))]


def needed_sequences(batch: TokenBatch, loss: Loss, trajectories: Array | None = None) -> list[int]:
    """Returns the indices of the sequences to compute, which are never none.

    `trajectories[i]` is the trajectory of sequence i. If it is given, a trajectory is needed whole or not at all.
    """
    needed = sequences_with_gradient(batch, loss)
    if len(batch) and not needed:
        # AdamW moves a weight whose gradient is 0, but not one that has no gradient. So one sequence is still computed,
        # and it also gives the check of the log-prob gap its tokens.
        needed = [_of_median_length(_counts(batch, batch.columns["loss_mask"]))]
    if trajectories is None:
        return needed
    return [int(index) for index in np.flatnonzero(np.isin(trajectories, trajectories[needed]))]


def _counts(batch: TokenBatch, flags: Array) -> Array:
    """Returns how many of each sequence's tokens are flagged."""
    return np.array([np.count_nonzero(own) for own in np.split(flags, batch.offsets[1:-1])])


def _of_median_length(lengths: Array) -> int:
    """Returns the index of the median length, leaving out lengths of 0 unless there are no others."""
    order = lengths.argsort(kind="stable")
    return int(order[-(np.count_nonzero(lengths) // 2) - 1])
