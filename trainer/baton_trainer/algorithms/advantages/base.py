"""What an advantage estimator is given, and what it declares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from baton_trainer.algorithms.advantages.returns import discounted_sums
from baton_trainer.config import AdvantageConfig
from baton_trainer.parts import Part


@dataclass(frozen=True)
class AdvantageInputs:
    """Tensors are [samples, response tokens] unless noted. Values where `mask` is false mean nothing."""

    rewards: torch.Tensor  # A sample's score is on its last token, and a KL penalty is on every token.
    mask: torch.Tensor
    groups: torch.Tensor  # Its shape is [samples]. The samples of one prompt share an id.
    config: AdvantageConfig
    values: torch.Tensor | None = None
    # For each sample, this holds the reward of the greedy response to its prompt.
    baselines: torch.Tensor | None = None
    # An estimator that needs a reference gets its log-probs, and the trainer's own from before the step.
    reference_log_probs: torch.Tensor | None = None
    log_probs: torch.Tensor | None = None

    @property
    def scores(self) -> torch.Tensor:
        """Each sample's whole reward. Its shape is [samples]."""
        return self.rewards.where(self.mask, 0).sum(-1)


class Estimator(Part, ABC):
    """Turns a step's rewards into an advantage for each token."""

    # If true, a greedy response is generated for each prompt, and the inputs have `baselines`.
    needs_greedy_baseline: ClassVar[bool] = False
    # If true, a group of one sample, or of equal rewards, teaches nothing.
    compares_samples: ClassVar[bool] = False
    # If false, a group's advantages depend on no other group, so a step can be trained as its groups arrive. A subclass
    # with a `__call__` of its own does not inherit a false.
    needs_whole_batch: ClassVar[bool] = True

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__call__" in vars(cls):
            cls.needs_whole_batch = vars(cls).get("needs_whole_batch", True)

    @abstractmethod
    def __call__(self, batch: AdvantageInputs) -> torch.Tensor:
        """Returns a tensor of [samples, response tokens]."""

    def returns(self, batch: AdvantageInputs) -> torch.Tensor:
        """Returns what a critic should learn to predict: by default, the sum of the rewards from each token on."""
        return discounted_sums(batch.rewards, batch.mask, 1.0)


class GroupEstimator(Estimator, ABC):
    """Compares the scores within each group. A group with one sample, or with equal scores, gets exactly 0."""

    compares_samples = True
    needs_whole_batch = False

    @abstractmethod
    def of_group(self, scores: torch.Tensor) -> torch.Tensor:
        """Returns one advantage for each of a group's scores, which are not all equal."""

    def __call__(self, batch: AdvantageInputs) -> torch.Tensor:
        scores = batch.scores
        advantages = torch.zeros_like(scores)
        for group in batch.groups.unique():
            members = batch.groups == group
            if scores[members].min() < scores[members].max():
                advantages[members] = self.of_group(scores[members])
        return advantages[:, None] * batch.mask
