"""Clipped importance-sampling policy optimization."""

import torch
from pydantic import Field

from baton_trainer.algorithms.losses import LossInputs, PolicyLoss


class Cispo(PolicyLoss):
    """Clips a token's importance weight, but unlike PPO keeps the gradient of a clipped token (arXiv:2506.13585).

    With r the token's importance ratio, A its advantage, and no gradient through the clip:

        loss = -clip(r, 1 - clip_low, 1 + clip_high) A log p

    The paper puts no lower bound on the weight, and tunes the upper one. ScaleRL's is 5 (arXiv:2510.13786).
    """

    is_multiple_of_advantage = True

    clip_low: float = Field(default=1.0, ge=0)
    """How far the weight may fall below 1."""
    clip_high: float = Field(default=4.0, ge=0)
    """How far the weight may rise above 1."""

    def __call__(self, batch: LossInputs) -> torch.Tensor:
        weight = batch.ratio.clamp(1 - self.clip_low, 1 + self.clip_high).detach()
        return -weight * batch.advantages * batch.log_probs

    def clipped(self, batch: LossInputs) -> torch.Tensor:
        ratio = batch.ratio
        return (ratio < 1 - self.clip_low) | (ratio > 1 + self.clip_high)
