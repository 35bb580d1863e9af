"""The loss of supervised fine-tuning."""

import torch

from baton_trainer.algorithms.losses import LossInputs, PolicyLoss


class CrossEntropy(PolicyLoss):
    """The negative log-likelihood of each token: loss = -log p."""

    needs_advantages = False

    def __call__(self, batch: LossInputs) -> torch.Tensor:
        return -batch.log_probs
