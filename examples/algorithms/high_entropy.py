"""PPO on only the tokens where the policy was unsure, which is where it chooses between lines of reasoning.

After "Beyond the 80/20 Rule" (arXiv:2506.01939), but with a fixed threshold: a share of the batch would depend on how
the batch is split. Run it with:

    baton train arithmetic loss.function=examples/algorithms/high_entropy.py:HighEntropyPpo
"""

import torch

from baton_trainer.algorithms.losses import LossInputs
from baton_trainer.algorithms.losses.ppo import Ppo


class HighEntropyPpo(Ppo):
    """PPO's loss, set to 0 where the entropy is below `min_entropy`."""

    min_entropy: float = 0.5  # In nats.

    def __call__(self, batch: LossInputs) -> torch.Tensor:
        return super().__call__(batch) * (batch.entropy >= self.min_entropy)
