"""Soft adaptive policy optimization."""

import torch
from pydantic import Field

from baton_trainer.algorithms.losses import LossInputs, PolicyLoss


class Sapo(PolicyLoss):
    """A smooth gate in place of PPO's clip (arXiv:2511.20347).

    With r the token's importance ratio, A its advantage, and tau the temperature for the sign of A:

        loss = -A (4 / tau) sigmoid(tau (r - 1))
    """

    average = "sequence"
    is_multiple_of_advantage = True

    tau_positive: float = Field(default=1.0, gt=0)
    """The gate's temperature for a positive advantage."""
    tau_negative: float = Field(default=1.05, gt=0)
    """The gate's temperature for a negative advantage."""

    def __call__(self, batch: LossInputs) -> torch.Tensor:
        tau = torch.where(batch.advantages > 0, self.tau_positive, self.tau_negative)
        return -batch.advantages * 4 / tau * torch.sigmoid(tau * (batch.ratio - 1))
