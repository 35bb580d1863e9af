"""Group relative policy optimization."""

import torch

from baton_trainer.algorithms.advantages import GroupEstimator


class Grpo(GroupEstimator):
    """A = (score - the group's mean) / the group's standard deviation (arXiv:2402.03300)."""

    divide_by_std: bool = True
    """Whether to divide by the group's standard deviation."""

    def of_group(self, scores: torch.Tensor) -> torch.Tensor:
        return (scores - scores.mean()) / self.spread(scores)

    def spread(self, scores: torch.Tensor) -> torch.Tensor | float:
        return scores.std() + 1e-6 if self.divide_by_std else 1.0
