"""Proximal policy optimization."""

import torch
from pydantic import Field

from baton_trainer.algorithms.losses import LossInputs, PolicyLoss


class Ppo(PolicyLoss):
    """PPO's clipped objective (arXiv:1707.06347), with a dual clip (arXiv:1912.09729).

    With r the token's importance ratio and A its advantage:

        loss = max(-A r, -A clip(r, 1 - clip_low, 1 + clip_high)), and where A < 0, at most -A clip_dual
    """

    is_multiple_of_advantage = True

    clip_low: float = Field(default=0.2, ge=0)
    """How far the ratio may fall below 1."""
    clip_high: float = Field(default=0.2, ge=0)
    """How far the ratio may rise above 1."""
    clip_dual: float = Field(default=3.0, gt=1)
    """The largest ratio that counts, for a negative advantage."""

    def __call__(self, batch: LossInputs) -> torch.Tensor:
        ratio = batch.ratio
        advantages = batch.advantages
        clipped_ratio = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        loss = torch.maximum(-advantages * ratio, -advantages * clipped_ratio)
        return torch.where(advantages < 0, loss.minimum(-advantages * self.clip_dual), loss)

    def clipped(self, batch: LossInputs) -> torch.Tensor:
        """The objective is pessimistic: it clips only a ratio that has moved the way that the advantage asks for."""
        ratio = batch.ratio
        clips_negative = (ratio < 1 - self.clip_low) | (ratio > self.clip_dual)
        return torch.where(batch.advantages > 0, ratio > 1 + self.clip_high, clips_negative)
