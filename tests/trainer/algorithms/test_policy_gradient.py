"""From groups to columns and mini-batches, and what those columns mean for the gradient."""

import threading

import numpy as np
import pytest
import torch

from baton import BatonError
from baton_trainer.algorithms.policy_gradient import PolicyGradient
from baton_trainer.rollouts import summaries
from baton_trainer.types import Group, StepGroups, Trajectory
from tests.support import models
from tests.support.backend import assert_same_gradients, backend_of, take_gradients
from tests.support.groups import TASK, config, group, of_turns, trajectory

# The second turn continues the first. The third does not, so it is a segment of its own.
TURNS = [([0], [5, 6]), ([0, 5, 6, 9, 9], [7]), ([0, 5, 9], [8])]


class ConstantBackend:
    async def forward(self, batch, role, temperature=1.0):
        return np.full(batch.offsets[-1], -1.5 if role == "reference" else -1.1, np.float32)


async def prepare(groups, backend=None, **settings):
    method = PolicyGradient(config(**settings), backend or ConstantBackend(), 10)
    step = await method.prepare(1, StepGroups(dict(enumerate(groups)), [0] * len(groups)))
    await method.review(step)
    return [part async for part in method.mini_batches(step)], step.metrics


def rows(part, column):
    return [each.tolist() for each in np.split(part.batch.columns[column], part.batch.offsets[1:-1])]


def responses(part):
    return [segment.response_ids.tolist() for segment in part.batch.segments]


async def test_the_trainer_sees_the_sampled_ids_not_the_text_encoded_again():
    tokenizer = models.tiny_tokenizer()
    sampled = tokenizer.convert_tokens_to_ids(["a", "b", "</s>"])
    assert tokenizer.encode("ab</s>", add_special_tokens=False) != sampled
    [part], _ = await prepare([group(1, 0, token_ids=sampled, text="ab")])
    assert responses(part) == [sampled] * 2
    assert rows(part, "loss_mask") == [[True] * 3] * 2  # The EOS is trained on.


async def test_unscored_samples_are_out_of_the_baseline_and_the_batch():
    mixed = Group(TASK, [trajectory(1, a=1), trajectory(0, b=4), trajectory(None, a=0), trajectory(None)])
    [part], _ = await prepare([mixed], advantage={"divide_by_std": False})
    assert rows(part, "advantages") == [[0.5, 0.5], [-0.5, -0.5]]
    found = summaries.summarize([mixed])
    assert [found[f"reward/{key}"] for key in ("mean", "a/mean", "b/mean", "unscored")] == [0.5, 0.5, 4, 2]


async def test_the_overlong_penalty_grows_over_the_last_tokens():
    lengths = Group(TASK, [trajectory(1, token_ids=[5] * length) for length in (6, 7, 10)], greedy_scores={"": 0.25})
    settings = {"sampling": {"max_tokens": 10}, "reward": {"overlong_tokens": 4}, "advantage": {"function": "remax"}}
    [part], _ = await prepare([lengths], **settings)
    assert [row[0] for row in rows(part, "advantages")] == [0.75, 0.5, -0.25]


async def test_kl_goes_into_the_reward_or_into_the_loss():
    settings = {"advantage": {"function": "remax"}, "batch": {"anchor": "trainer"}}
    into_reward = {"coefficient": 0.5, "estimator": "k1", "into": "reward"}
    [part], metrics = await prepare([group(1, 1)], kl=into_reward, **settings)
    assert (rows(part, "advantages")[0], part.loss.kl_coefficient) == (pytest.approx([0.6, 0.8]), 0)
    assert rows(part, "anchor_log_probs")[0] == pytest.approx([-1.1, -1.1])
    assert (metrics["kl/mean"], metrics["logprob_gap/mean"]) == pytest.approx((0.4, 0.1))
    [part], _ = await prepare([group(1, 1)], kl={"coefficient": 0.5}, **settings)
    assert (rows(part, "advantages")[0], rows(part, "reference_log_probs")[0]) == ([1, 1], [-1.5] * 2)
    assert part.loss.kl_coefficient == 0.5


async def test_mini_batches_hold_whole_groups_and_each_epoch_sees_all():
    groups = [group(1, 0, token_ids=[token]) for token in range(5)]
    parts, _ = await prepare(groups, batch={"mini_batch_prompts": 2, "ppo_epochs": 2})
    assert [len(part.batch) for part in parts] == [4, 4, 2] * 2
    assert [part.batch.columns["loss_weights"].sum() for part in parts] == [1] * 6
    for epoch in (parts[:3], parts[3:]):
        assert sorted(token for part in epoch for [token] in responses(part)) == sorted([*range(5)] * 2)


async def test_a_users_own_advantage_function_is_called(tmp_path):
    (tmp_path / "mine.py").write_text("def seven(batch): return 7.0 * batch.mask")
    [part], _ = await prepare([group(1, 0)], advantage={"function": f"{tmp_path}/mine.py:seven"})
    assert rows(part, "advantages")[0] == [7, 7]


async def test_an_estimator_runs_off_the_event_loops_thread(tmp_path):
    is_elsewhere = f"__import__('threading').get_ident() != {threading.get_ident()}"
    (tmp_path / "mine.py").write_text(f"def mine(batch): return float({is_elsewhere}) * batch.mask")
    [part], _ = await prepare([group(1, 0)], advantage={"function": f"{tmp_path}/mine.py:mine"})
    assert rows(part, "advantages")[0] == [1, 1]


async def test_the_gap_is_also_checked_while_only_the_critic_learns():
    settings = {"advantage": {"function": "gae"}, "trainer": {"critic": {"warmup_steps": 5}}}
    parts, _ = await prepare([group(1, 0)], **settings)
    assert [part.loss.role for part in parts] == ["critic"]
    with pytest.raises(BatonError, match=r"0\.10 from the rollout's.*other weights"):
        await prepare([group(1, 0)], batch={"max_logprob_gap": 0.05}, **settings)


async def test_segments_share_one_advantage_count_once_and_mask_what_was_given():
    settings = {"advantage": {"divide_by_std": False}, "batch": {"anchor": "trainer"}}
    [part], metrics = await prepare([Group(TASK, [of_turns(1, *TURNS), trajectory(0)])], **settings)
    assert responses(part) == [[5, 6, 9, 9, 7], [8], [5, 6]]
    assert rows(part, "loss_mask") == [[True, True, False, False, True], [True], [True, True]]
    assert rows(part, "advantages") == [[0.5, 0.5, 0, 0, 0.5], [0.5], [-0.5, -0.5]]
    assert metrics["logprob_gap/mean"] == pytest.approx(0.1)


@pytest.mark.parametrize(("average", "split", "whole"), [("token", 1 / 6, 1 / 6), ("sequence", 1 / 8, 1 / 4)])
async def test_a_trajectory_of_several_segments_counts_once_in_the_average(average, split, whole):
    [part], _ = await prepare([Group(TASK, [of_turns(1, *TURNS), trajectory(0)])], loss={"average": average})
    assert part.batch.columns["loss_weights"] == pytest.approx([split, split, 0, 0, split, split, whole, whole])


@pytest.mark.parametrize("micro_batch_tokens", [1, 4096])
async def test_gspos_ratio_spans_all_segments_of_a_trajectory(llama, micro_batch_tokens):
    model, trajectories = models.load(llama), {0.5: TURNS, -0.5: [([0, 9], [5, 6])]}
    for advantage, turns in trajectories.items():
        log_probs = [
            model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)[at, token]
            for prompt, response in turns
            for at, token in enumerate(response)
        ]
        (-advantage * (torch.stack(log_probs) + 1).mean().exp() / 2).backward()
    settings = {
        "loss": {"function": "gspo", "average": "sequence", "clip_low": 1},
        "batch": {"anchor": "rollout"},
        "advantage": {"divide_by_std": False},
    }
    async with backend_of(llama, micro_batch_tokens=micro_batch_tokens) as backend:
        [part], _ = await prepare([Group(TASK, [of_turns(1, *TURNS), trajectory(0)])], backend, **settings)
        await backend.forward_backward(part.batch, part.loss)
        found = take_gradients(backend.worker())
    assert_same_gradients(found, {f"model.{name}": each.grad for name, each in model.named_parameters()})


async def test_gspo_takes_the_trainers_anchor():
    [part], _ = await prepare([group(1, 0)], loss={"function": "gspo"})
    assert part.batch.columns["anchor_log_probs"] == pytest.approx([-1.1] * 4)


async def test_each_role_has_its_own_baseline_and_a_failed_sample_has_no_part():
    games = [trajectory(score, role=role) for role, score in [("x", 1), ("o", 0), ("x", 1), ("o", 0.5)]]
    [part], _ = await prepare([Group(TASK, [*games, Trajectory.failed("oops")])], advantage={"divide_by_std": False})
    assert [row[0] for row in rows(part, "advantages")] == [0, -0.25, 0, 0.25]
