"""REINFORCE++."""

import torch
from pydantic import Field

from baton_trainer.algorithms.advantages import AdvantageInputs, Estimator
from baton_trainer.algorithms.advantages.returns import discounted_sums, whitened


class ReinforcePlusPlus(Estimator):
    """A = the token's discounted return, whitened over the batch (arXiv:2501.03262)."""

    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount for each token."""

    def __call__(self, batch: AdvantageInputs) -> torch.Tensor:
        return whitened(discounted_sums(batch.rewards, batch.mask, self.gamma), batch.mask)
