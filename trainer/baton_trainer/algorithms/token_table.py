"""Between a batch's columns and the tensors of the advantage estimators.

A tensor has a row for each trajectory, and in it only the tokens that the policy sampled. So a trajectory counts
once in a baseline however many segments it has, and no estimator meets a tool's output or a constrained token.
"""

from collections.abc import Sequence

import numpy as np
import torch

from baton_trainer.types import Array, Segment, TokenBatch, Trajectory


class TokenTable:
    def __init__(self, trajectories: Sequence[Trajectory]) -> None:
        segments = [segment for each in trajectories for segment in each.segments]
        self._sampled = np.concatenate([_sampled_mask(segment) for segment in segments])
        log_probs = np.concatenate([np.asarray(segment.log_probs, np.float32) for segment in segments])
        self.batch = TokenBatch.of(segments, log_probs=log_probs, loss_mask=self._sampled)
        # The row of each segment's trajectory.
        self.rows = np.repeat(np.arange(len(trajectories)), [len(each.segments) for each in trajectories])
        self.lengths = torch.tensor([each.trained_length for each in trajectories])
        self.mask = torch.arange(int(self.lengths.max())) < self.lengths[:, None]

    def tensor(self, column: Array) -> torch.Tensor:
        return torch.zeros(self.mask.shape).masked_scatter_(self.mask, torch.from_numpy(column[self._sampled]))

    def means(self, tensor: torch.Tensor) -> torch.Tensor:
        """The mean over each trajectory's tokens."""
        return tensor.where(self.mask, 0).sum(-1) / self.lengths

    def column(self, tensor: torch.Tensor) -> Array:
        """Tokens that the policy did not sample get 0."""
        column = np.zeros(len(self._sampled), np.float32)
        column[self._sampled] = tensor[self.mask].float().numpy(force=True)
        return column


def _sampled_mask(segment: Segment) -> Array:
    mask = np.zeros(len(segment.response_ids), bool)
    for span in segment.spans:
        mask[span.start : span.end] = not span.constrained
    return mask
