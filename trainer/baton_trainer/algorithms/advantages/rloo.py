"""REINFORCE with a leave-one-out baseline."""

import torch

from baton_trainer.algorithms.advantages import GroupEstimator


class Rloo(GroupEstimator):
    """A = score - the mean of the group's other scores (arXiv:2402.14740)."""

    def of_group(self, scores: torch.Tensor) -> torch.Tensor:
        others = (scores.sum() - scores) / (len(scores) - 1)
        return scores - others
