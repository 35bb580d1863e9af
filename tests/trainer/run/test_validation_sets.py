"""A score for each validation source and each `data_source`."""

import json

import pytest

from baton_trainer.data.tables import Table
from tests.support.in_process import Job
from tests.support.runs import write_config

pytestmark = pytest.mark.slow

ITS_ANSWER = "def score(case):\n    return float(case['ground_truth'])\n"


def write_rows(path, *rows):
    path.write_text("".join(json.dumps({"prompt": f"{path.stem} {at}"} | row) + "\n" for at, row in enumerate(rows)))


def means(row, start):
    return {
        key.split("/")[1]: value for key, value in row.items() if key.startswith(start) and key.endswith("/reward/mean")
    }


async def test_each_file_and_each_data_source_has_its_score_and_the_limit_is_for_each(shared_fleet, llama, tmp_path):
    write_rows(tmp_path / "easy.jsonl", *[{"answer": "1"}] * 5)
    hard = [{"answer": "0", "data_source": "aime"}] * 4 + [{"answer": "0.5", "data_source": "amc"}] * 2
    write_rows(tmp_path / "hard.jsonl", *hard)
    data = {"train": "train.jsonl", "validation": ["easy.jsonl", "hard.jsonl"]}
    config = write_config(tmp_path, llama, reward=ITS_ANSWER, data=data, steps=1, validation={"limit": 2})
    job = await Job(shared_fleet, config, "advantage.function=reinforce_plus_plus").run()
    row = job.rows("validation")[0]
    assert means(row, "sets/") == {"easy": 1, "hard": 0.25, "aime": 0, "amc": 0.5}
    assert row["reward/mean"] == 0.5
    assert "  aime: reward 0.000" in job.log


def test_files_of_one_stem_are_named_without_their_folder(tmp_path):
    write_rows(tmp_path / "val.jsonl", {})
    (tmp_path / "val.csv").write_text("prompt\nq\n")
    table = Table([str(tmp_path / "val.jsonl"), str(tmp_path / "val.csv")], "validation", "prompt")
    assert [table.source_of(0), table.source_of(1)] == ["val.jsonl", "val.csv"]


async def test_a_dataset_that_is_only_for_validation_has_its_own_reward_and_is_not_trained(
    shared_fleet, llama, tmp_path
):
    write_rows(tmp_path / "probe.jsonl", {"answer": "7"})
    (tmp_path / "own.py").write_text(ITS_ANSWER)
    datasets = {
        "main": {"data": {"train": "train.jsonl"}},
        "probe": {"data": {"validation": "probe.jsonl"}, "reward": {"function": "own.py:score"}},
    }
    job = await Job(shared_fleet, write_config(tmp_path, llama, data={}, datasets=datasets, steps=2)).run()
    assert means(job.rows("validation")[-1], "datasets/") == {"probe": 7}
    assert [row["dataset"] for row in job.rollouts()] == ["main"] * 64
