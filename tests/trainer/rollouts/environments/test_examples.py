"""The examples of environments, with tiny models in the place of the real ones."""

import pytest

from tests.support import models, parity
from tests.support.in_process import Job
from tests.support.services import ROOT, Fleet

pytestmark = pytest.mark.slow


async def train(fleet, tmp_path, example, *overrides):
    settings = [f"model={fleet.model}", f"run_dir={tmp_path / 'run'}", "trainer.dtype=float32"]
    job = await Job(fleet, ROOT / f"examples/{example}.yaml", *settings, "batch.max_logprob_gap=null", *overrides).run()
    assert not any(row["environment/failed"] or row["reward/failed"] for row in job.rows() + job.rows("validation"))
    assert job.rows()[0]["logprob_gap/mean"] < parity.TOLERANCE
    return job


@pytest.mark.parametrize("example", ["tools", "agent", "tree_search", "coding", "terminal"])
async def test_an_example_takes_a_step(up, tmp_path, example):
    settings = [
        "steps=1",
        "sampling.max_tokens=12",
        "trainer.lora.rank=0",
        "validation={limit: 1, before: false}",
        "batch={prompts: 1, group_size: 2}",
    ]
    [row] = (await train(up, tmp_path, example, *settings)).rows()
    assert row["optimizer/steps"] == 1
    assert example != "agent" or row["response/replies"] == 2


async def test_a_mixture_keeps_its_ratio_and_its_place_across_a_restart(up, tmp_path):
    await train(up, tmp_path, "mixed_datasets", "steps=2", "validation.limit=1")
    run = await train(up, tmp_path, "mixed_datasets", "steps=5", "validation.limit=1")
    trained = [[(each["dataset"], each["row"]) for each in row["trained"]] for row in run.rows("prompts")]
    assert [sum(name == "sums" for name, _ in step) for step in trained] == [3, 3, 2, 2, 2]
    assert len({each for step in trained for each in step}) == 20
    for row in run.rows() + run.rows("validation"):
        assert row["datasets/sums/response/replies"] > row["datasets/sequences/response/replies"] == 1
    assert "resuming from step 2" in run.log
    assert "starts again" not in run.log


@pytest.mark.long
async def test_self_play_raises_the_win_rate_against_a_random_player(qwen3, tmp_path):
    """It begins as a random player itself, so the gain is from strategy and not from learning the rules."""
    tokenizer = models.tiny_tokenizer()
    prompts = [f"Left: {stones}" for stones in range(1, 6)]  # A tiny model reads only the end of its prompt well.
    novice = models.tossing_coins(models.load(qwen3), map(tokenizer.encode, prompts), "12", 1, head_only=True)
    novice.save_pretrained(tmp_path / "novice")
    tokenizer.save_pretrained(tmp_path / "novice")
    settings = [
        "environment.arguments.game_arguments.prompt=Left: {}",
        "steps=30",
        "max_staleness=0",
        "sampling.max_tokens=1",
        "optimizer.learning_rate=5e-5",
        "batch.group_size=16",
        "validation.samples=100",
    ]
    with Fleet(tmp_path, tmp_path / "novice").with_replicas(1) as fleet:
        run = await train(fleet, tmp_path, "self_play", *settings)
    before, after = (row["reward/mean"] for row in run.rows("validation"))
    assert run.rows()[0].keys() >= {"roles/first/reward/mean", "roles/second/reward/mean"}
    assert before < 0.6
    assert after > before + 0.12
