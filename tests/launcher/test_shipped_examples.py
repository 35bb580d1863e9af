"""Every example that needs no GPU, as it is shipped: with its real model, on the default engine."""

import pytest
import yaml

from baton import RolloutClient
from tests.support.runs import Launch
from tests.support.services import ROOT

pytestmark = [pytest.mark.long, pytest.mark.vllm, pytest.mark.timeout(1800)]

CONFIGS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted((ROOT / "examples").glob("*.yaml"))}
ON_A_CPU = [name for name, config in CONFIGS.items() if "SmolLM2" in config["model"] and name not in ("serve", "sft")]
# How much each must raise its held-out accuracy. The others are too short to promise a gain.
GAINS = {"arithmetic": 0.15, "reasoning_gym": 0.1, "coding": 0.2}


def assert_no_engine_died(run):
    assert "engine: vllm" in run.log
    assert "restarting the engine" not in "".join(log.read_text() for log in run.run_dir.glob("logs/*.log"))
    assert "going on without" not in run.log


@pytest.mark.parametrize("example", ON_A_CPU)
def test_an_example_trains(example, tmp_path):
    with Launch("train", example, f"run_dir={tmp_path / 'run'}", folder=tmp_path) as run:
        run.finish(seconds=1700)
    assert_no_engine_died(run)
    rows, (before, after) = run.rows(), run.rows("validation")
    assert [row["optimizer/steps"] for row in rows] == [1] * CONFIGS[example]["steps"]
    assert not any(row["environment/failed"] or row.get("reward/failed") for row in [*rows, before, after])
    if example == "distill":
        assert after["loss"] < 0.9 * before["loss"]
    if example in GAINS:
        assert after["reward/accuracy/mean"] > before["reward/accuracy/mean"] + GAINS[example]
    if example == "reward_model":
        for row in [*rows, before, after]:
            assert 0 < row["reward/cheer/mean"] < 1
            assert row["reward/mean"] == pytest.approx(row["reward/cheer/mean"] + 0.05 * row["reward/fluency/mean"])


def test_a_supervised_run_gives_a_model_for_rl(tmp_path):
    with Launch("train", "sft", f"run_dir={tmp_path / 'run'}", "trainer.ranks=2", folder=tmp_path) as warm_start:
        warm_start.finish(seconds=600)
    before, after = warm_start.rows("validation")
    assert after["loss"] < before["loss"] / 4
    assert [log.name for log in warm_start.run_dir.glob("logs/*")] == ["coordinator.log"]
    (folder := tmp_path / "rl").mkdir()
    settings = [
        f"model={warm_start.run_dir / 'model'}",
        f"run_dir={folder / 'run'}",
        "steps=2",
        "optimizer.learning_rate=3e-6",
    ]
    with Launch("train", "arithmetic", *settings, folder=folder) as run:
        run.finish(seconds=600)
    assert run.rows("validation")[0]["reward/accuracy/mean"] > 0.8


def test_the_serving_example_answers(tmp_path):
    with Launch("up", "serve", f"run_dir={tmp_path / 'run'}", folder=tmp_path) as run:
        client = RolloutClient(run.addresses()["balancer_grpc"])
        [response] = client.generate_batch(
            [[{"role": "user", "content": "What is the capital of France?"}]], {"max_tokens": 12, "temperature": 0}
        )
    assert "Paris" in response.text
    assert_no_engine_died(run)
