"""ReMax."""

import torch

from baton_trainer.algorithms.advantages import AdvantageInputs, Estimator


class ReMax(Estimator):
    """A = the token's return - the reward of the greedy response to the same prompt (arXiv:2310.10505)."""

    needs_greedy_baseline = True
    needs_whole_batch = False

    def __call__(self, batch: AdvantageInputs) -> torch.Tensor:
        assert batch.baselines is not None
        return (self.returns(batch) - batch.baselines[:, None]).where(batch.mask, 0)
