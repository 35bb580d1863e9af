"""Advantage estimators. They ignore the values at positions where `mask` is false."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from baton.runtime.user_code import load_function
from baton_trainer.config import AdvantageConfig

_EPSILON = 1e-6


@dataclass(frozen=True)
class AdvantageInputs:
    """Tensors are [samples, response tokens] unless noted."""

    rewards: torch.Tensor  # A sample's score is on its last token, and a KL penalty is on every token.
    mask: torch.Tensor
    groups: torch.Tensor  # Its shape is [samples]. The samples of one prompt share an id.
    config: AdvantageConfig
    values: torch.Tensor | None = None
    # For each sample, this holds the reward of the greedy response to its prompt, which ReMax subtracts.
    baselines: torch.Tensor | None = None


Estimator = Callable[[AdvantageInputs], torch.Tensor]


def grpo(batch: AdvantageInputs) -> torch.Tensor:
    return _per_group(batch, lambda scores: (scores - scores.mean()) / _spread(scores, batch.config))


def grpo_passk(batch: AdvantageInputs) -> torch.Tensor:
    """Only a group's best sample gets an advantage: its lead over the second best."""

    def lead(scores: torch.Tensor) -> torch.Tensor:
        best, second = scores.topk(2).values
        return torch.where(scores == best, best - second, 0) / _spread(scores, batch.config)

    return _per_group(batch, lead)


def rloo(batch: AdvantageInputs) -> torch.Tensor:
    return _per_group(batch, lambda scores: scores - (scores.sum() - scores) / (len(scores) - 1))


def reinforce_plus_plus(batch: AdvantageInputs) -> torch.Tensor:
    return _whiten(_discounted_sums(batch.rewards, batch.mask, batch.config.gamma), batch.mask)


def remax(batch: AdvantageInputs) -> torch.Tensor:
    assert batch.baselines is not None
    return (_discounted_sums(batch.rewards, batch.mask, 1.0) - batch.baselines[:, None]).where(batch.mask, 0)


def gae(batch: AdvantageInputs) -> torch.Tensor:
    return _whiten(_raw_gae(batch), batch.mask)


def gae_returns(batch: AdvantageInputs) -> torch.Tensor:
    assert batch.values is not None
    return (_raw_gae(batch) + batch.values).where(batch.mask, 0)


_BUILT_IN: dict[str, Estimator] = {
    each.__name__: each for each in (grpo, grpo_passk, rloo, reinforce_plus_plus, remax, gae)
}


def estimator(name: str) -> Estimator:
    return _BUILT_IN.get(name) or load_function(name)


def _per_group(batch: AdvantageInputs, advantage: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A group with one sample, or with equal scores, gets an advantage of exactly 0."""
    scores = batch.rewards.where(batch.mask, 0).sum(-1)
    result = torch.zeros_like(scores)
    for members in _members(batch.groups):
        if scores[members].min() < scores[members].max():
            result[members] = advantage(scores[members])
    return result[:, None] * batch.mask


def _members(groups: torch.Tensor) -> Iterator[torch.Tensor]:
    return (groups == group for group in groups.unique())


def _spread(scores: torch.Tensor, config: AdvantageConfig) -> torch.Tensor | float:
    return scores.std() + _EPSILON if config.divide_by_std else 1.0


def _raw_gae(batch: AdvantageInputs) -> torch.Tensor:
    assert batch.values is not None
    config, mask = batch.config, batch.mask
    next_values, following = torch.zeros_like(batch.values), batch.values.new_zeros(len(mask))
    for t in reversed(range(mask.shape[1])):
        next_values[:, t] = following
        following = batch.values[:, t].where(mask[:, t], following)
    td_errors = batch.rewards + config.gamma * next_values - batch.values
    return _discounted_sums(td_errors, mask, config.gamma * config.lam)


def _discounted_sums(terms: torch.Tensor, mask: torch.Tensor, discount: float) -> torch.Tensor:
    sums, running = torch.zeros_like(terms), terms.new_zeros(len(terms))
    for t in reversed(range(terms.shape[1])):
        running = (terms[:, t] + discount * running).where(mask[:, t], running)
        sums[:, t] = running
    return sums.where(mask, 0)


def _whiten(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    counted = values[mask]
    if len(counted) < 2:
        return torch.zeros_like(values)
    return ((values - counted.mean()) * (counted.var() + 1e-8).rsqrt()).where(mask, 0)
