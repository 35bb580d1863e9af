"""The buffer, the learner and validation, with made-up groups and a trainer that records its calls."""

import asyncio
import math
from types import SimpleNamespace

import pytest
from baton_trainer.learner import Learner

from baton import BatonError, Generation, Span
from baton_trainer import summaries
from baton_trainer.config import TrainingConfig
from baton_trainer.data.mixture import Mixture
from baton_trainer.rollouts.buffer import Batch, Buffer
from baton_trainer.rollouts.validation import validate
from baton_trainer.types import Group, Score, Task, Trajectory, stitch
from tests.support import models

TASK = Task(0, {}, "p", [0, 9], [], "4")


def config(**settings):
    return TrainingConfig(model="m", run_dir="r", **settings)


def trajectory(score, versions=(1,), token_ids=(5, 6), text="", role="", **others):
    edges = [*range(len(versions)), len(token_ids)]
    spans = [Span(edges[at], edges[at + 1], version, None, "r0", False) for at, version in enumerate(versions)]
    generation = Generation("", list(token_ids), [-1.0] * len(token_ids), text, "stop", None, None, None, spans, [0, 9])
    return Trajectory(stitch([(generation, ())]), generation, Score(score, others), text, role)


def group(*scores, **options):
    return Group(TASK, [trajectory(score, **options) for score in scores])


def buffer_of(settings, play, size=1000):
    """`play` gets the position in its dataset. Prompts have lengths 0, 7, 4, 1, 8 and so on."""
    settings.steps = 100
    mixture = Mixture(settings, dict.fromkeys(settings.sources, size))
    return Buffer(settings, mixture, lambda place, version: play(place[1], version), lambda place: place[1] * 7 % 10)


class RecordingTrainer:
    def __init__(self, gap=0.0):
        self.steps, self.gap = [], gap

    async def train_step(self, samples, **settings):
        self.steps.append(SimpleNamespace(samples=samples, **settings))
        return {"skipped": 0.0, "tokens": 1.0, "logprob_gap/mean": self.gap, "ratio/mean": 1.0}

    async def compute_log_probs(self, samples, temperature, reference=False):
        return [[-1.5 if reference else -1.1] * len(each.response_ids) for each in samples]


async def learn(*groups, gap=0.0, **settings):
    trainer = RecordingTrainer(gap)
    metrics = await Learner(config(**settings), trainer, 10).learn(1, Batch(dict(enumerate(groups)), [0] * len(groups)))
    return trainer.steps, metrics


async def test_the_trainer_sees_the_sampled_ids_not_the_text_encoded_again():
    tokenizer = models.tiny_tokenizer()
    sampled = tokenizer.convert_tokens_to_ids(["a", "b", "</s>"])
    assert tokenizer.encode("ab</s>", add_special_tokens=False) != sampled
    [step], _ = await learn(group(1, 0, token_ids=sampled, text="ab"))
    assert [sample.response_ids for sample in step.samples] == [sampled] * 2
    assert len(step.samples[0].advantages) == 3  # The EOS is trained on.


async def test_unscored_samples_are_out_of_the_baseline_and_the_batch():
    mixed = Group(TASK, [trajectory(1, a=1), trajectory(0, b=4), trajectory(None, a=0), trajectory(None)])
    [step], _ = await learn(mixed, advantage={"divide_by_std": False})
    assert [sample.advantages for sample in step.samples] == [[0.5, 0.5], [-0.5, -0.5]]
    found = summaries.summarize([mixed])
    assert [found[f"reward/{key}"] for key in ("mean", "a/mean", "b/mean", "unscored")] == [0.5, 0.5, 4, 2]


async def test_the_overlong_penalty_grows_over_the_last_tokens():
    lengths = Group(TASK, [trajectory(1, token_ids=[5] * length) for length in (6, 7, 10)], greedy_scores={"": 0.25})
    settings = {"sampling": {"max_tokens": 10}, "reward": {"overlong_tokens": 4}, "advantage": {"function": "remax"}}
    [step], _ = await learn(lengths, **settings)
    assert [sample.advantages[0] for sample in step.samples] == [0.75, 0.5, -0.25]


async def test_kl_goes_into_the_reward_or_into_the_loss():
    settings = {"advantage": {"function": "remax"}, "batch": {"anchor": "trainer"}}
    [step], metrics = await learn(group(1, 1), kl={"coefficient": 0.5, "estimator": "k1", "into": "reward"}, **settings)
    assert (step.samples[0].advantages, step.kl_coefficient) == (pytest.approx([0.6, 0.8]), 0)
    assert step.samples[0].anchor_log_probs == pytest.approx([-1.1, -1.1])
    assert (metrics["kl/mean"], metrics["logprob_gap/mean"]) == pytest.approx((0.4, 0.1))
    [step], _ = await learn(group(1, 1), kl={"coefficient": 0.5}, **settings)
    assert (step.samples[0].advantages, step.samples[0].reference_log_probs, step.kl_coefficient) == (
        [1, 1],
        [-1.5] * 2,
        0.5,
    )


async def test_mini_batches_hold_whole_groups_and_each_epoch_sees_all():
    groups = [group(1, 0, token_ids=[token]) for token in range(5)]
    steps, metrics = await learn(*groups, batch={"mini_batch_prompts": 2, "ppo_epochs": 2})
    assert ([len(step.samples) for step in steps], metrics["optimizer/steps"]) == ([4, 4, 2] * 2, 6)
    for epoch in (steps[:3], steps[3:]):
        assert sorted(each.response_ids[0] for step in epoch for each in step.samples) == sorted([*range(5)] * 2)


async def test_a_users_own_advantage_function_is_called(tmp_path):
    (tmp_path / "mine.py").write_text("def seven(batch): return 7.0 * batch.mask")
    [step], _ = await learn(group(1, 0), advantage={"function": f"{tmp_path}/mine.py:seven"})
    assert step.samples[0].advantages == [7, 7]


async def test_a_gap_that_means_wrong_weights_stops_the_run():
    with pytest.raises(BatonError, match=r"0\.45 from the rollout's.*other weights"):
        await learn(group(1, 0), gap=0.45)


@pytest.mark.parametrize("setting", [{"top_p": 0.9}, {"top_k": 50}])
def test_truncated_sampling_is_refused_for_training_with_the_reason(setting):
    with pytest.raises(ValueError, match="importance ratio"):
        config(sampling=setting)


@pytest.mark.parametrize("max_staleness", [1, 3])
async def test_steps_go_on_within_the_bound_when_most_groups_are_filtered_and_one_is_slow(max_staleness):
    release = asyncio.Event()

    async def play(position, version):
        await (release.wait() if position == 0 else asyncio.sleep(0))
        return group(1, position % 10 > 0, versions=(version, buffer.versions.latest))

    settings = config(max_staleness=max_staleness, batch={"prompts": 2}, filter={"equal_rewards": True})
    buffer, dropped = buffer_of(settings, play), {}
    for step in range(12):
        buffer.advance(version=100 + step, step=step)
        if step == 6:
            release.set()
        batch = await asyncio.wait_for(buffer.take(), 10)
        assert [position % 10 for _, position in batch.groups] == [0, 0]
        assert all(step - (min(each.versions) - 100) <= max_staleness for each in batch.groups.values())
        dropped |= {position: reason for (_, position), (_, reason) in batch.dropped.items()}
    await buffer.close()
    assert (dropped[0], dropped[1]) == ("stale", "filtered")


async def test_a_group_that_grew_old_in_the_buffer_is_dropped_when_it_is_taken():
    async def play(position, version):
        return group(1, 0, versions=(version,))

    buffer = buffer_of(config(max_staleness=1, batch={"prompts": 1}), play)
    buffer.advance(100, 0)
    assert (await buffer.take()).ages == [0]
    buffer.advance(102, 2)
    batch = await buffer.take()
    assert (batch.ages, [reason for _, reason in batch.dropped.values()]) == ([0], ["stale"])
    await buffer.close()


async def test_a_slow_group_is_trained_on_before_younger_ones_that_arrived_earlier():
    release = asyncio.Event()

    async def play(position, version):
        if position == 1:
            await release.wait()
        return group(1, 0, versions=(version,))

    buffer = buffer_of(config(max_staleness=2, batch={"prompts": 1}), play)
    for step in range(2):
        buffer.advance(100 + step, step)
        await buffer.take()
    await asyncio.sleep(0)  # Position 3 has run, on version 101.
    release.set()
    buffer.advance(102, 2)
    await asyncio.wait_for(buffer._changed.until(lambda: not buffer._playing, None), 10)
    batch = await buffer.take()
    assert (list(batch.groups), batch.ages) == ([("", 1)], [2])
    await buffer.close()


async def test_if_every_group_is_filtered_the_run_stops_and_says_why():
    async def play(position, version):
        return group(0, 0)

    buffer = buffer_of(config(filter={"low": 0.01}), play)
    buffer.advance(1, 0)
    with pytest.raises(BatonError, match=r"in a row were dropped, the last as filtered with rewards \[0, 0\]"):
        await asyncio.wait_for(buffer.take(), 10)
    await buffer.close()


async def test_a_validation_that_met_two_versions_is_run_again():
    versions = iter([1, 2, 2, 2])

    async def play(task, settings, min_version):
        version = next(versions)
        return group(1, 0, 0, 0, versions=(version,))

    result = await validate(
        config(validation={"samples": 4}), {"": [TASK, TASK]}, {"": SimpleNamespace(validation_group=play)}, 1
    )
    assert result.version == 2
    assert [result.metrics[f"pass@{k}"] for k in (1, 2, 4)] == [0.25, 1 - math.comb(3, 2) / math.comb(4, 2), 1]


async def test_segments_share_one_advantage_count_once_and_mask_what_was_given():
    def reply(prompt_ids, token_ids):
        spans = [Span(0, len(token_ids), 1, None, "r0", False)]
        return Generation("", token_ids, [-1.0] * len(token_ids), "", "stop", None, None, None, spans, prompt_ids), ()

    turns = [reply([0], [5, 6]), reply([0, 5, 6, 9, 9], [7]), reply([0, 5, 9], [8])]
    split = Trajectory(stitch(turns), turns[-1][0], Score(1))
    settings = {"advantage": {"divide_by_std": False}, "batch": {"anchor": "trainer"}}
    [step], metrics = await learn(Group(TASK, [split, trajectory(0)]), **settings)
    assert [(each.response_ids, each.loss_mask, each.advantages) for each in step.samples] == [
        ([5, 6, 9, 9, 7], [True, True, False, False, True], [0.5, 0.5, 0, 0, 0.5]),
        ([8], [True], [0.5]),
        ([5, 6], [True, True], [-0.5, -0.5]),
    ]
    assert metrics["logprob_gap/mean"] == pytest.approx(0.1)


async def test_each_role_has_its_own_baseline_and_a_failed_sample_has_no_part():
    games = [trajectory(score, role=role) for role, score in [("x", 1), ("o", 0), ("x", 1), ("o", 0.5)]]
    [step], _ = await learn(Group(TASK, [*games, Trajectory.failed("oops")]), advantage={"divide_by_std": False})
    assert [sample.advantages[0] for sample in step.samples] == [0, -0.25, 0, 0.25]


async def test_each_step_keeps_the_ratio_although_one_dataset_is_mostly_filtered():
    async def play(place, version):
        return group(1, place[0] == "b" and place[1] % 4 > 0, versions=(version,))

    datasets = {"a": {"ratio": 3}, "b": {"ratio": 2}}
    settings = config(datasets=datasets, steps=10, batch={"prompts": 4}, filter={"equal_rewards": True})
    buffer, counts = Buffer(settings, Mixture(settings, {"a": 7, "b": 3}), play, None), []
    for step in range(10):
        buffer.advance(100 + step, step)
        names = [name for name, _ in (await buffer.take()).groups]
        counts.append((names.count("a"), names.count("b")))
    await buffer.close()
    assert counts == [(3, 1), (3, 1), (2, 2), (2, 2), (2, 2)] * 2


def test_a_mixture_runs_until_its_last_dataset_has_made_its_passes():
    settings = config(datasets={"a": {"ratio": 3}, "b": {"ratio": 2}}, epochs=2, batch={"prompts": 4})
    mixture = Mixture(settings, {"a": 3, "b": 10})
    assert mixture.quota(0, mixture.total_steps - 1)["b"] < 20 <= mixture.quota(0, mixture.total_steps)["b"]


async def test_the_longest_prompts_of_each_step_start_first():
    started = []

    async def play(position, version):
        started.append(position * 7 % 10)
        return group(1, 0)

    buffer = buffer_of(config(batch={"prompts": 3, "longest_first": True}), play)
    buffer.advance(1, 0)
    await buffer.take()
    await buffer.close()
    assert started == [7, 4, 0, 8, 5, 1]
