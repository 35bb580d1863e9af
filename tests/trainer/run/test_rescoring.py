"""`baton score`."""

import asyncio
import re
import subprocess

import pytest
from typer.testing import CliRunner

from baton_launcher.cli.app import app
from tests.support.in_process import Job
from tests.support.runs import REWARD, write_config
from tests.support.services import BATON

pytestmark = pytest.mark.slow

# The score depends on every field of its case, so it changes if one of them does.
OF_EVERY_FIELD = """
import zlib

def score(case):
    return zlib.crc32(ascii(sorted(case.items())).encode()) / 2**32
"""
TWO_REPLIES = """
async def play(task, policy):
    chat = policy.chat()
    await chat.reply()
    chat.add("Again.")
    await chat.reply()
    return {}
"""
WITH_A_BREAKPOINT = REWARD.replace("    return {", "    breakpoint()\n    return {")


async def score(run_dir, *arguments):
    result = await asyncio.to_thread(CliRunner().invoke, app, ["score", str(run_dir), *arguments])
    return result.output if result.exception is None else str(result.exception)


async def test_the_same_reward_sees_the_same_cases_and_another_shows_what_it_changes(shared_fleet, llama, tmp_path):
    job = await Job(shared_fleet, write_config(tmp_path, llama, reward=OF_EVERY_FIELD, steps=3)).run()
    before = {path: path.stat().st_mtime_ns for path in job.run_dir.rglob("*")}
    said = await score(job.run_dir)
    assert "96 samples in 12 groups were scored again" in said
    assert "scores that changed: 0\ngroups whose ranking changed: 0," in said

    (tmp_path / "other.py").write_text(OF_EVERY_FIELD.replace("return zlib", "return 1 - zlib"))
    said = await score(job.run_dir, f"reward.function={tmp_path}/other.py:score", "--steps", "2-3", "--show", "1")
    assert "scores that changed: 64\ngroups whose ranking changed: 8, of which 8 have a new best" in said
    largest = max((row for row in job.rollouts() if row["step"] > 1), key=lambda row: abs(row["reward"] - 0.5))
    assert "step {step} group {group} sample {sample} (row {row})".format(**largest) in said

    (tmp_path / "shifted.py").write_text(OF_EVERY_FIELD.replace("return zlib", "return 1 + zlib"))
    said = await score(job.run_dir, f"reward.function={tmp_path}/shifted.py:score")
    assert "scores that changed: 96\ngroups whose ranking changed: 0," in said
    assert before == {path: path.stat().st_mtime_ns for path in job.run_dir.rglob("*")}

    assert "no rollouts of these steps" in await score(job.run_dir, "--steps", "9")
    data = tmp_path / "train.jsonl"
    data.write_text("".join(reversed(data.read_text().splitlines(keepends=True))))
    assert "is no longer the prompt that step 1 sampled" in await score(job.run_dir)


@pytest.mark.parametrize("returned", ["None", "'my own text'"])
async def test_an_episode_of_several_replies_is_shown_as_it_was(shared_fleet, llama, tmp_path, returned):
    (tmp_path / "twice.py").write_text(TWO_REPLIES.format(returned))
    config = write_config(tmp_path, llama, reward=OF_EVERY_FIELD, steps=1, environment={"function": "twice.py:play"})
    job = await Job(shared_fleet, config).run()
    assert {row["replies"] for row in job.rollouts()} == {2}
    assert all("Again." in "".join(turn["text"] for turn in row["turns"]) for row in job.rollouts())
    said = await score(job.run_dir)
    assert "32 samples" in said
    assert "scores that changed: 0\n" in said


async def test_a_breakpoint_is_passed_in_a_run_and_stops_in_score(shared_fleet, llama, tmp_path):
    job = await Job(shared_fleet, write_config(tmp_path, llama, reward=WITH_A_BREAKPOINT, steps=1)).run()
    assert job.rows()[0]["reward/failed"] == 0
    typed = "p case['prompt'], letters\nq\n"
    done = subprocess.run([*BATON, "score", job.run_dir], input=typed, text=True, capture_output=True, timeout=300)
    assert re.search(rf"\(Pdb\) .*task {job.rollouts()[0]['row']}\b", done.stdout), done.stderr
    assert done.stdout.count("(Pdb)") == 2
    assert "Traceback" not in done.stderr


CHANGES_ITS_CASE = """
def score(case, scale):
    case["row"].setdefault("seen", []).append(1)
    return scale[1] * len(case["row"]["seen"]) * len(case["response"])
"""
FAILS_ON_SOME = """
REWARD_TYPE = "batch"

def score(cases, scale):
    return [scale[1] / (sum(case["response_ids"]) % 4) for case in cases]
"""


@pytest.mark.parametrize("reward", [CHANGES_ITS_CASE, FAILS_ON_SOME], ids=["changes its case", "fails on some"])
async def test_a_reward_is_called_as_the_run_called_it(shared_fleet, llama, tmp_path, reward):
    config = write_config(tmp_path, llama, reward=reward, steps=1)
    job = await Job(shared_fleet, config, "reward.arguments={scale: {1: 0.5}}", "reward.on_error=worst").run()
    assert len({row["reward"] for row in job.rollouts()}) > 1
    assert "scores that changed: 0\n" in await score(job.run_dir)


async def test_a_folder_without_rollouts_is_named(tmp_path):
    assert "has no baton_run.json" in await score(tmp_path)
