"""Every trajectory is kept, in files that other tools open."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import pytest
from transformers import AutoTokenizer

from baton import Span
from baton.types import GB
from baton_trainer.config import LoggingConfig
from baton_trainer.rollouts.describing import Describer
from baton_trainer.run.archive.files import StepFiles
from baton_trainer.run.archive.keeping import Archive, discard_rollouts
from baton_trainer.types import Group, Score, Segment, Trajectory
from tests.support import groups
from tests.support.in_process import Job
from tests.support.models import tiny_tokenizer
from tests.support.runs import REWARD, write_config

EQUAL_ON_ODD_ROWS = REWARD.replace(
    "    letters =", "    if int(case['ground_truth']) % 2:\n        return 0.5\n    letters ="
)


@pytest.mark.slow
async def test_pandas_and_duckdb_find_every_trajectory_and_the_dropped_ones(shared_fleet, llama, tmp_path):
    config = write_config(tmp_path, llama, rows=24, reward=EQUAL_ON_ODD_ROWS, filter={"equal_rewards": True})
    job = await Job(shared_fleet, config).run()
    frame = pd.read_parquet(job.run_dir / "rollouts")
    assert sorted(frame.row) == sorted(list(range(24)) * 8)
    trained = frame[frame.dropped.isna()]
    assert set(frame[frame.dropped.notna()].row) >= set(range(1, 24, 2))
    assert frame[frame.dropped.notna()].advantage.isna().all()
    assert trained.groupby(["step", "group"]).advantage.sum().abs().max() < 1e-4
    for prompts in job.rows("prompts"):
        assert set(trained[trained.step == prompts["step"]].row) == {prompt["row"] for prompt in prompts["trained"]}

    query = f"select step, avg(reward), max(reward) from '{job.run_dir}/rollouts/*.parquet' group by step order by step"
    for row, found in zip(job.rows(), duckdb.sql(query).fetchall(), strict=False):
        assert found == pytest.approx((row["step"], row["reward/mean"], row["reward/max"]))

    tokenizer = AutoTokenizer.from_pretrained(llama)
    for row in job.rollouts():
        assert row["question"] == f"task {row['row']}"
        assert "".join(turn["text"] for turn in row["turns"]) == tokenizer.decode(row["token_ids"])
        assert row["length"] == len(row["token_ids"]) == row["spans"][-1]["end"]
        assert all(0 <= row["step"] - 1 - turn["step"] <= 1 for turn in row["turns"]) or row["dropped"]
        assert row["seconds"] > 0
    assert {row["step"] for row in job.rollouts("validation_rollouts")} == {
        row["step"] for row in job.rows("validation")
    }


@pytest.mark.slow
async def test_with_no_samples_no_text_is_kept_anywhere(shared_fleet, llama, tmp_path):
    job = await Job(shared_fleet, write_config(tmp_path, llama, steps=1, logging={"samples": 0})).run()
    rows = job.rollouts() + job.rollouts("validation_rollouts")
    assert len(job.rollouts()) == 32
    assert {row[name] for row in rows for name in ("question", "prompt", "response", "turns", "token_ids")} == {None}
    assert not [path for path in job.run_dir.glob("*.json*") if b"task " in path.read_bytes()]


def noise(step):
    token_ids = [hash((step, at)) % 2**30 for at in range(20_000)]
    return lambda with_text: [{"group": 0, "reward": float(step), "response": "x", "token_ids": token_ids}]


async def test_past_the_cap_the_oldest_steps_lose_their_text_also_after_a_restart(tmp_path):
    said = []
    files = StepFiles(tmp_path / "rollouts")
    for steps in (range(1, 9), range(9, 13)):
        archive = Archive(tmp_path, LoggingConfig(rollouts_gigabytes=0.0006), said.append)
        for step in steps:
            await archive.keep("rollouts", step, noise(step))
        await archive.finish()
        assert sum(files.path(step).stat().st_size for step in files.steps()) <= 0.0006 * GB
    with_text = [files.has_text(step) for step in range(1, 13)]
    assert with_text == sorted(with_text)
    assert 2 <= sum(with_text) <= 6
    assert list(pd.read_parquet(files.folder).reward) == list(range(1, 13))
    assert "logging.rollouts_gigabytes" in said[0]


async def test_steps_that_are_run_again_move_aside_and_a_users_file_stays(tmp_path):
    archive = Archive(tmp_path, LoggingConfig(), print)
    for step in (1, 2, 3):
        await archive.keep("rollouts", step, noise(step))
    await archive.finish()
    (tmp_path / "rollouts/step-mine.parquet").write_text("mine")
    discard_rollouts(tmp_path, 1, tmp_path / "discarded")
    assert sorted(path.name for path in (tmp_path / "rollouts").iterdir()) == [
        "step-000001.parquet",
        "step-mine.parquet",
    ]
    assert StepFiles(tmp_path / "discarded/rollouts").steps() == [2, 3]


async def test_a_file_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "rollouts").write_text("in the way")
    archive = Archive(tmp_path, LoggingConfig(), print)
    await archive.keep("rollouts", 1, noise(1))
    with pytest.raises(OSError, match=r"step-000001\.parquet"):
        await archive.finish()


async def test_odd_values_from_an_environment_are_kept_as_text_or_cost_only_their_file(tmp_path):
    odd = replace(
        groups.trajectory(1), role=1, text=42, messages=[{"role": "tool", "content": "", "code": np.int64(1)}]
    )
    said = []
    archive = Archive(tmp_path, LoggingConfig(), said.append)
    await archive.keep("rollouts", 1, functools.partial(describer().rows, [(Group(groups.TASK, [odd]), None)]))
    await archive.keep("rollouts", 2, lambda _: [{"reward": "no number"}])
    await archive.finish()
    assert StepFiles(tmp_path / "rollouts").rows(1, ["role", "response"]) == [{"role": "1", "response": "42"}]
    assert said[0].startswith("warning: the rollouts of step 2 are not kept")


def describer():
    tokenizer = tiny_tokenizer()
    formatter = SimpleNamespace(encoder=SimpleNamespace(tokenizer=tokenizer), decode_whole=tokenizer.decode)
    return Describer({"": formatter}, lambda version: version - 1, {})


def turns_of(trajectory):
    [row] = describer().rows([(Group(groups.TASK, [trajectory]), None)], True)
    return [(turn.get("step"), turn["text"]) for turn in row["turns"]]


def ids(text):
    return tiny_tokenizer().encode(text, add_special_tokens=False)


@pytest.mark.parametrize("cut", [2, 3])
def test_a_character_that_two_versions_share_goes_to_the_second(cut):
    spans = [Span(0, cut, 1, None, "r0", False), Span(cut, 5, 2, None, "r0", False)]
    assert turns_of(Trajectory([Segment(ids("p"), ids("x€y"), [], spans)], None, Score(1))) == [(0, "x"), (1, "€y")]


def test_a_conversation_is_whole_through_tool_results_and_a_fork():
    turns = [("Q", "think;a"), ("Qthink;a[1]", "b"), ("Qa[1]b[2]", "c")]
    trajectory = groups.of_turns(1, *((ids(prompt), ids(reply)) for prompt, reply in turns))
    assert turns_of(trajectory) == [(0, "think;a"), (None, "[1]"), (0, "b"), (None, "a[1]b[2]"), (0, "c")]
