"""What a policy loss is given, and what it declares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from baton_trainer.config import LossConfig
from baton_trainer.parts import Part

_MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """Tensors are [sequences, response tokens], and 0 at masked tokens. `log_probs` and `entropy` carry a gradient."""

    log_probs: torch.Tensor
    anchor_log_probs: torch.Tensor
    advantages: torch.Tensor
    mask: torch.Tensor
    entropy: torch.Tensor
    token_ids: torch.Tensor
    config: LossConfig
    reference_log_probs: torch.Tensor | None = None
    values: torch.Tensor | None = None
    # The mean log importance ratio over each token's whole trajectory, if some trajectory has several sequences.
    trajectory_log_ratio: torch.Tensor | None = None

    @property
    def ratio(self) -> torch.Tensor:
        return bounded_ratio(self.log_probs, self.anchor_log_probs)


class PolicyLoss(Part, ABC):
    """Gives each token's loss. The trainer weights and sums these, so no split of a batch changes the gradient."""

    # The defaults of `loss.average` and `batch.anchor`.
    average: ClassVar[Literal["token", "sequence"]] = "token"
    anchor: ClassVar[Literal["rollout", "trainer"]] = "rollout"
    # If false, samples need only their token ids, and no importance weight, entropy bonus or KL term is added.
    needs_advantages: ClassVar[bool] = True
    needs_trajectory_ratio: ClassVar[bool] = False
    # If true, a token whose advantage is 0 has no loss and no gradient, so samples of such tokens are not computed.
    is_multiple_of_advantage: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, batch: LossInputs) -> torch.Tensor:
        """Returns a tensor of [sequences, response tokens]."""

    def clipped(self, batch: LossInputs) -> torch.Tensor:
        """Returns the tokens on which a clip takes effect, for the metrics."""
        return torch.zeros_like(batch.mask, dtype=torch.bool)

    @property
    def needs_trainer_anchor(self) -> bool:
        """Whether these settings would learn wrongly if the ratio were taken to the rollout's log-probs."""
        return self.anchor == "trainer"


def bounded_ratio(log_probs: torch.Tensor, other_log_probs: torch.Tensor) -> torch.Tensor:
    return (log_probs - other_log_probs).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
