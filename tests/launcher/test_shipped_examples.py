"""Every example that needs no GPU, as it is shipped: with its real model, on the default engine."""

import pytest
import yaml

from baton import RolloutClient
from tests.support.runs import Launch
from tests.support.services import ROOT

pytestmark = [pytest.mark.long, pytest.mark.vllm, pytest.mark.timeout(1800)]

CONFIGS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted((ROOT / "examples").glob("*.yaml"))}
ON_A_CPU = [name for name, config in CONFIGS.items() if "SmolLM2" in config["model"] and name != "serve"]
# How much each must raise its held-out accuracy. The others are too short to promise a gain.
GAINS = {"arithmetic": 0.15, "reasoning_gym": 0.1}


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
    assert not any(row["environment/failed"] or row["reward/failed"] for row in [*rows, before, after])
    if example in GAINS:
        assert after["reward/accuracy/mean"] > before["reward/accuracy/mean"] + GAINS[example]
    if example == "reward_model":
        for row in [*rows, before, after]:
            assert 0 < row["reward/cheer/mean"] < 1
            assert row["reward/mean"] == pytest.approx(row["reward/cheer/mean"] + 0.05 * row["reward/fluency/mean"])


def test_the_serving_example_answers(tmp_path):
    with Launch("up", "serve", f"run_dir={tmp_path / 'run'}", folder=tmp_path) as run:
        client = RolloutClient(run.addresses()["balancer_grpc"])
        [response] = client.generate_batch(
            [[{"role": "user", "content": "What is the capital of France?"}]], {"max_tokens": 12, "temperature": 0}
        )
    assert "Paris" in response.text
    assert_no_engine_died(run)
