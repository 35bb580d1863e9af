"""Group sequence policy optimization."""

import torch
from pydantic import Field

from baton_trainer.algorithms.losses import LossInputs, PolicyLoss

# A clip below this may be within reach of the numerical gap between an engine and the trainer.
_NARROW_CLIP = 0.01


class Gspo(PolicyLoss):
    """Clips one ratio for the whole trajectory (arXiv:2507.18071).

    With s the geometric mean of the trajectory's importance ratios and A the token's advantage:

        loss = max(-A s, -A clip(s, 1 - clip_low, 1 + clip_high))
    """

    average = "sequence"
    # From the rollout's log-probs, the paper's clip would drop most negative samples before any weight has changed.
    anchor = "trainer"
    needs_trajectory_ratio = True
    is_multiple_of_advantage = True

    clip_low: float = Field(default=0.0003, ge=0)
    """How far the trajectory's ratio may fall below 1."""
    clip_high: float = Field(default=0.0004, ge=0)
    """How far the trajectory's ratio may rise above 1."""

    def __call__(self, batch: LossInputs) -> torch.Tensor:
        ratio = _trajectory_ratio(batch)
        clipped_ratio = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        return torch.maximum(-batch.advantages * ratio, -batch.advantages * clipped_ratio)

    def clipped(self, batch: LossInputs) -> torch.Tensor:
        ratio = _trajectory_ratio(batch)
        return torch.where(batch.advantages > 0, ratio > 1 + self.clip_high, ratio < 1 - self.clip_low)

    @property
    def needs_trainer_anchor(self) -> bool:
        return min(self.clip_low, self.clip_high) < _NARROW_CLIP


def _trajectory_ratio(batch: LossInputs) -> torch.Tensor:
    """Returns the trajectory's ratio at each token, with the gradient of that token's own log-prob."""
    log_ratio = batch.trajectory_log_ratio
    if log_ratio is None:
        log_ratio = (batch.log_probs - batch.anchor_log_probs).sum(-1, keepdim=True)
        log_ratio = log_ratio / batch.mask.sum(-1, keepdim=True).clamp(min=1)
    per_token = log_ratio.detach() + (batch.log_probs - batch.log_probs.detach())
    return per_token.clamp(max=10).exp()
