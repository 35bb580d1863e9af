"""Generalized advantage estimation."""

import torch
from pydantic import Field

from baton_trainer.algorithms.advantages import AdvantageInputs, Estimator
from baton_trainer.algorithms.advantages.returns import discounted_sums, following, whitened


class Gae(Estimator):
    """Sums the critic's errors from each token on, and whitens the result over the batch (arXiv:1506.02438).

    delta[t] = reward[t] + gamma value[t + 1] - value[t]
    A[t] = delta[t] + gamma lam A[t + 1]
    """

    needs_critic = True

    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount for each token."""
    lam: float = Field(default=1.0, ge=0, le=1)
    """At 0 the critic is trusted fully, and at 1 not at all."""

    def __call__(self, batch: AdvantageInputs) -> torch.Tensor:
        return whitened(self._raw(batch), batch.mask)

    def returns(self, batch: AdvantageInputs) -> torch.Tensor:
        assert batch.values is not None
        return (self._raw(batch) + batch.values).where(batch.mask, 0)

    def _raw(self, batch: AdvantageInputs) -> torch.Tensor:
        assert batch.values is not None
        errors = batch.rewards + self.gamma * following(batch.values, batch.mask) - batch.values
        return discounted_sums(errors, batch.mask, self.gamma * self.lam)
