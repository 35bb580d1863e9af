"""GRPO for the best of a group's samples."""

import torch

from baton_trainer.algorithms.advantages.grpo import Grpo


class GrpoPassK(Grpo):
    """Only a group's best sample gets an advantage: its lead over the second best (arXiv:2503.19595)."""

    def of_group(self, scores: torch.Tensor) -> torch.Tensor:
        best, second = scores.topk(2).values
        return torch.where(scores == best, best - second, 0) / self.spread(scores)
