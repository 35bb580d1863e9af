"""Each built-in loss's defaults, the keys that it refuses, and the share that it reports as clipped."""

import pytest
import torch

from baton_trainer.algorithms import objectives
from baton_trainer.config import LossConfig
from baton_trainer.types import Loss
from tests.support.groups import config


@pytest.mark.parametrize(
    ("function", "expected", "anchor"),
    [
        ("ppo", {"average": "token", "clip_low": 0.2, "clip_high": 0.2, "clip_dual": 3}, "rollout"),
        ("gspo", {"average": "sequence", "clip_low": 3e-4, "clip_high": 4e-4}, "trainer"),
        ("cispo", {"average": "token", "clip_low": 1, "clip_high": 4}, "rollout"),
        ("sapo", {"average": "sequence", "tau_positive": 1, "tau_negative": 1.05}, "rollout"),
    ],
)
def test_a_loss_alone_takes_its_papers_settings(function, expected, anchor):
    run = config(loss={"function": function})
    assert run.loss.model_dump(include=set(expected)) == expected
    assert run.batch.anchor == anchor
    assert run.loss.model_fields_set == {"function"}


def test_what_the_user_sets_wins():
    run = config(loss={"function": "gspo", "average": "token", "clip_low": 0.2}, batch={"anchor": "rollout"})
    assert (run.loss.average, run.loss.clip_low, run.loss.clip_high) == ("token", 0.2, 4e-4)
    assert run.batch.anchor == "rollout"


@pytest.mark.parametrize(
    ("kl", "estimator"), [({}, "k3"), ({"into": "reward"}, "k1"), ({"into": "reward", "estimator": "k3"}, "k3")]
)
def test_the_reward_takes_k1(kl, estimator):
    assert config(kl=kl).kl.estimator == estimator


@pytest.mark.parametrize(
    ("method", "loss", "key"),
    [
        ("rl", {"tau_positive": 2}, "tau_positive"),
        ("rl", {"function": "gspo", "clip_dual": 3}, "clip_dual"),
        ("rl", {"function": "cispo", "clip_dual": 10}, "clip_dual"),
        ("rl", {"function": "sapo", "clip_high": 0.28}, "clip_high"),
        ("sft", {"entropy_bonus": 0.1}, "entropy_bonus"),
        ("sft", {"function": "mine.py:loss"}, "function"),
    ],
)
def test_a_key_that_the_loss_does_not_read_is_refused(method, loss, key):
    with pytest.raises(ValueError, match=rf"loss\.{key}: "):
        config(method=method, loss=loss)


def test_a_users_own_loss_may_read_any_key():
    assert config(loss={"function": "mine.py:loss", "clip_dual": 5, "tau_positive": 2}).loss.tau_positive == 2


def test_a_call_for_another_loss_does_not_inherit_the_clips():
    own = LossConfig(clip_high=0.28, entropy_bonus=0.1)
    assert own.overridden({"clip_low": 0.1}).clip_high == 0.28
    other = own.overridden({"function": "gspo"})
    assert (other.average, other.clip_high, other.entropy_bonus) == ("sequence", 4e-4, 0.1)
    assert other.overridden({"function": "cross_entropy"}).average == "token"
    assert LossConfig(average="sequence").overridden({"function": "cross_entropy"}).average == "sequence"


def terms_and_gradient(function, ratios, gains):
    log_probs = torch.tensor(ratios).log().requires_grad_()
    columns = {
        "log_probs": torch.zeros_like(log_probs),
        "advantages": torch.tensor(gains)[:, None].expand_as(log_probs),
        "token_ids": torch.zeros_like(log_probs, dtype=torch.long),
        "loss_mask": torch.ones_like(log_probs, dtype=torch.bool),
    }
    terms = objectives.per_token(Loss(LossConfig(function=function)), log_probs, torch.zeros_like(log_probs), columns)
    terms["loss"].sum().backward()
    return terms, log_probs.grad


@pytest.mark.parametrize("function", ["ppo", "gspo", "sapo"])
def test_the_clipped_tokens_are_those_that_lose_their_gradient(function):
    ratios = [[0.5, 0.5], [0.5, 2.0], [1.0, 1.5], [4.0, 1.0]]
    terms, gradient = terms_and_gradient(function, ratios * 2, [1.0] * 4 + [-1.0] * 4)
    lost = gradient == 0
    assert terms["ratio/clipped"].bool().tolist() == lost.tolist()
    assert terms["ratio/clipped_positive"].sum() == lost[:4].sum()
    assert terms["ratio/clipped_negative"].sum() == lost[4:].sum()


def test_cispo_reports_the_weights_that_it_bounds():
    terms, gradient = terms_and_gradient("cispo", [[0.1, 2.0, 9.0]] * 3, [1.0, -1.0, 0.0])
    assert terms["ratio/clipped"].tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0]]
    assert gradient[0].tolist() == pytest.approx([-0.1, -2, -5])
