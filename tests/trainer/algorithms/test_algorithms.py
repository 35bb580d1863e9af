"""Each advantage and loss against an example worked out by hand."""

import math

import numpy as np
import pytest
import torch

from baton import Sample
from baton_trainer.algorithms import advantages, losses
from baton_trainer.algorithms.advantages.gae import Gae
from baton_trainer.algorithms.kl import adapted_coefficient, kl_estimate, kl_penalty
from baton_trainer.algorithms.objectives import loss_weights, value_loss
from baton_trainer.config import AdvantageConfig, KlConfig, LossConfig, OptimizerConfig
from baton_trainer.types import TokenBatch

NAN = math.nan


def close(found, expected):
    torch.testing.assert_close(found, torch.tensor(expected, dtype=found.dtype), atol=1e-4, rtol=1e-4)


def estimate(name, batch):
    return AdvantageConfig(**batch.config.model_dump(exclude_unset=True), function=name).build()(batch)


def gae_returns(batch):
    return Gae(gamma=batch.config.gamma, lam=batch.config.lam).returns(batch)


def loss_inputs(log_probs, anchor, gains):
    zeros = torch.zeros_like(gains)
    return losses.LossInputs(log_probs, anchor, gains, zeros == 0, zeros, zeros.long(), LossConfig())


def outcomes(scores, groups, **config):
    rewards = torch.tensor([[0.0, score, NAN] for score in scores])
    mask = torch.tensor([[True, True, False]] * len(scores))
    return advantages.AdvantageInputs(rewards, mask, torch.tensor(groups), AdvantageConfig(**config))


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        # Group 0 is 1, 3, 8: its mean is 4 and its deviation the root of 13. Group 1 is equal, group 2 alone.
        ("grpo", {}, [-3 / 13**0.5, -1 / 13**0.5, 4 / 13**0.5]),
        ("grpo", {"divide_by_std": False}, [-3, -1, 4]),
        ("grpo_passk", {}, [0, 0, 5 / 13**0.5]),
        ("grpo_passk", {"divide_by_std": False}, [0, 0, 5]),
        ("rloo", {}, [1 - 5.5, 3 - 4.5, 8 - 2]),
    ],
)
def test_group_advantages(name, config, expected):
    found = estimate(name, outcomes([0.7, 1, 3, 8, 0.7, 9], [1, 0, 0, 0, 1, 2], **config))
    close(found, [[value, value, 0] for value in [0, *expected, 0, 0]])
    assert not found[[0, 4, 5]].any()


def test_reinforce_plus_plus_whitens_discounted_returns():
    # The returns are 1, 2 and 3, 6: their mean is 3 and their variance 14/3.
    spread = (14 / 3) ** 0.5
    close(
        estimate("reinforce_plus_plus", outcomes([2, 6], [0, 1], gamma=0.5)),
        [[-2 / spread, -1 / spread, 0], [0, 3 / spread, 0]],
    )


def test_remax_subtracts_the_greedy_score():
    batch = outcomes([2, 6], [0, 1])
    batch = advantages.AdvantageInputs(
        batch.rewards, batch.mask, batch.groups, batch.config, baselines=torch.tensor([3.0, 1.0])
    )
    close(estimate("remax", batch), [[-1, -1, 0], [5, 5, 0]])


@pytest.mark.parametrize("junk", [0.0, 1000.0, NAN])
def test_gae_skips_masked_places(junk):
    # Over the three real places, the TD errors are 0 + .5*2 - 1 = 0, 1 + .5*4 - 2 = 1 and 6 - 4 = 2.
    # With gamma * lam = .25 the advantages are .375, 1.5 and 2.
    batch = advantages.AdvantageInputs(
        rewards=torch.tensor([[0, junk, 1, 6, junk]]),
        mask=torch.tensor([[True, False, True, True, False]]),
        groups=torch.tensor([0]),
        config=AdvantageConfig(gamma=0.5, lam=0.5),
        values=torch.tensor([[1, junk, 2, 4, junk]]),
    )
    close(gae_returns(batch), [[1.375, 0, 3.5, 6, 0]])
    raw = torch.tensor([0.375, 1.5, 2])
    first, second, third = ((raw - raw.mean()) / raw.std()).tolist()
    close(estimate("gae", batch), [[first, 0, second, third, 0]])


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize("length", [1, 32, 33, 1100])
@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.999, 0.95), (0.5, 0), (0, 1)])
def test_long_returns_follow_the_recurrence_token_by_token(holes, length, gamma, lam):
    chance = np.random.default_rng(0)
    rewards, values = chance.normal(size=(2, 3, length)).astype(np.float32)
    mask = np.arange(length) < np.array([[length], [length // 2], [1]])
    if holes:
        mask &= chance.random(mask.shape) < 0.8
    expected = np.zeros(mask.shape)
    for row in range(len(mask)):
        advantage = next_value = 0.0
        for at in np.flatnonzero(mask[row])[::-1]:
            advantage = rewards[row, at] + gamma * next_value - values[row, at] + gamma * lam * advantage
            next_value = float(values[row, at])
            expected[row, at] = advantage + next_value
    config = AdvantageConfig(gamma=gamma, lam=lam)
    batch = advantages.AdvantageInputs(
        torch.tensor(rewards), torch.tensor(mask), torch.arange(3), config, torch.tensor(values)
    )
    close(gae_returns(batch), expected.tolist())


def loss_and_gradient(name, ratios, gains, **config):
    log_probs = (torch.tensor([ratios]).log() - 3).requires_grad_()
    batch = loss_inputs(log_probs, torch.full_like(log_probs, -3), torch.tensor([gains]))
    loss = LossConfig(function=name, **({"clip_low": 0.2, "clip_high": 0.2} | config)).build()(batch)
    loss.sum().backward()
    return loss[0].detach(), log_probs.grad[0]


def test_ppo_has_a_low_a_high_and_a_dual_clip():
    ratios, gains = [1.25, 1.5, 0.5, 0.5, 2.0, 5.0], [2.0, 2.0, 2.0, -1.0, -1.0, -1.0]
    loss, gradient = loss_and_gradient("ppo", ratios, gains, clip_low=0.2, clip_high=0.3, clip_dual=3)
    close(loss, [-2.5, -2.6, -1, 0.8, 2, 3])
    close(gradient, [-2.5, 0, -1, 0, 2, 0])


def test_gspo_clips_the_geometric_mean():
    loss, gradient = loss_and_gradient("gspo", [4, 0.3025], [1.0, 1.0])
    close(loss, [-1.1, -1.1])
    close(gradient, [-1.1, -1.1])
    loss, gradient = loss_and_gradient("gspo", [4.0, 1.0], [1.0, 1.0])
    close(loss, [-1.2, -1.2])
    close(gradient, [0, 0])


def test_cispo_clips_the_weight_but_keeps_the_gradient():
    loss, gradient = loss_and_gradient("cispo", [2.0, 1.0], [1.0, -2.0])
    close(loss, [-1.2 * (math.log(2) - 3), -6])
    close(gradient, [-1.2, 2])


def test_sapo_gates_smoothly_and_is_plain_at_a_ratio_of_one():
    loss, gradient = loss_and_gradient("sapo", [1.0, 1.0, 1 + math.log(3)], [1.0, -1.0, 1.0], tau_negative=2)
    close(loss, [-2, 1, -3])
    close(gradient, [-1, 1, -0.75 * (1 + math.log(3))])


@pytest.mark.parametrize("name", ["ppo", "gspo", "cispo", "sapo"])
def test_a_log_ratio_of_100_stays_finite(name):
    log_probs = torch.tensor([[0.0, 0.0], [-100.0, -100.0]], requires_grad=True)
    batch = loss_inputs(log_probs, log_probs.detach().flip(0), torch.tensor([[1.0, -1.0]] * 2))
    loss = LossConfig(function=name).build()(batch).sum()
    loss.backward()
    assert loss.isfinite()
    assert log_probs.grad.isfinite().all()


def test_value_loss_takes_the_worse_of_clipped_and_unclipped():
    close(value_loss(torch.tensor([2.0, 2.0]), torch.zeros(2), torch.tensor([3.0, 0.0]), clip=0.5), [3.125, 2])


def test_token_and_sequence_averages():
    values = np.array([1, 2, 3, 10, 0, 0])
    batch = TokenBatch.of([Sample([0], [5] * length) for length in (3, 2, 1)], loss_mask=values > 0)
    means = [values @ loss_weights(batch, np.arange(3), average) for average in ("token", "sequence")]
    assert means == pytest.approx([4, 6])


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "abs"])
def test_every_kl_penalty_pulls_the_policy_toward_the_reference(estimator):
    """The expectation over a whole vocabulary of three tokens stands for sampling."""
    logits, reference = torch.tensor([2.0, 0, -1], requires_grad=True), torch.zeros(3).log_softmax(0)
    log_probs = logits.log_softmax(0)
    [exact] = torch.autograd.grad(log_probs.exp() @ (log_probs - reference), logits, retain_graph=True)
    penalty = kl_penalty(log_probs, reference, estimator)
    [found] = torch.autograd.grad(log_probs.detach().exp() @ penalty, logits)
    close(penalty, kl_estimate(log_probs, reference, estimator).tolist())
    assert found @ exact > 0.5 * exact @ exact
    if estimator in ("k1", "k2"):
        close(found, exact.tolist())


@pytest.mark.parametrize(
    ("name", "expected"), [("k1", [1, -2]), ("abs", [1, 2]), ("k2", [0.5, 2]), ("k3", [1 / math.e, math.e**2 - 3])]
)
def test_kl_estimators(name, expected):
    close(kl_estimate(torch.tensor([-1.0, -3.0]), torch.tensor([-2.0, -1.0]), name), expected)


def test_the_kl_coefficient_moves_toward_its_target():
    config = KlConfig(coefficient=1, target=0.1, horizon=1000)
    assert [adapted_coefficient(2, kl, 100, config) for kl in (0.11, 5, 0)] == pytest.approx([2.02, 2.04, 1.96])
    assert adapted_coefficient(2, 5, 100, KlConfig(coefficient=1)) == 2


def test_warm_up_then_cosine():
    config = OptimizerConfig(learning_rate=8, warmup_steps=2, schedule="cosine", final_ratio=0.5)
    assert [config.rate_at(step, 6) for step in (1, 2, 3, 5, 7, 99)] == pytest.approx([4, 8, 8, 6, 4, 4])
    assert OptimizerConfig(learning_rate=8, warmup_ratio=0.4).rate_at(1, 10) == 2
