"""Online DPO (arXiv:2305.18290, arXiv:2402.04792): in each group, the best response is preferred to the worst.

With h a response's summed log-ratio to the reference, a pair's loss is -log sigmoid(beta (h_best - h_worst)). Its
gradient is that of a policy gradient whose advantages are +w and -w, where w = beta sigmoid(-beta (h_best - h_worst)).
Written so, the two responses need not share a micro-batch or a rank. Run it with:

    baton train arithmetic advantage.function=examples/algorithms/dpo.py:Preference \\
        loss.function=examples/algorithms/dpo.py:WeightedLikelihood
"""

import torch

from baton_trainer.algorithms.advantages import AdvantageInputs, Estimator
from baton_trainer.algorithms.losses import LossInputs, PolicyLoss


class Preference(Estimator):
    """Gives +w to a group's best response and -w to its worst."""

    needs_reference = True
    compares_samples = True

    beta: float = 0.1

    def __call__(self, batch: AdvantageInputs) -> torch.Tensor:
        log_ratios = (batch.log_probs - batch.reference_log_probs).where(batch.mask, 0).sum(-1)
        scores = batch.scores
        weights = torch.zeros_like(scores)
        for group in batch.groups.unique():
            members = torch.where(batch.groups == group)[0]
            best = members[scores[members].argmax()]
            worst = members[scores[members].argmin()]
            if scores[best] > scores[worst]:
                weights[best] = self.beta * torch.sigmoid(-self.beta * (log_ratios[best] - log_ratios[worst]))
                weights[worst] = -weights[best]
        return weights[:, None] * batch.mask


class WeightedLikelihood(PolicyLoss):
    """-advantage log p, with no ratio and no clip."""

    is_multiple_of_advantage = True

    def __call__(self, batch: LossInputs) -> torch.Tensor:
        return -batch.advantages * batch.log_probs
