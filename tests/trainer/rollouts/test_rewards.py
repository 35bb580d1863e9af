"""Reward functions in real worker processes."""

import asyncio
import threading

import psutil
import pytest

from baton import BatonError
from baton_trainer.config import DatasetConfig, RewardConfig
from baton_trainer.rollouts.rewards.pool import MAX_FAILED_GROUPS, RewardPool


@pytest.fixture
def pool(tmp_path):
    def pool(source, **settings):
        (tmp_path / "reward.py").write_text(source)
        return RewardPool.running(
            DatasetConfig(reward=RewardConfig(function=f"{tmp_path}/reward.py:score", **settings))
        )

    return pool


def cases(*responses):
    return [{"response": each, "response_length": 1, "ground_truth": "4"} for each in responses]


@pytest.mark.parametrize(
    "source",
    [
        "def score(case, weight): return weight * len(case['response'])",
        "async def score(case, weight): return {'overall': weight * len(case['response'])}",
        "REWARD_TYPE = 'batch'\ndef score(cs, weight): return [{'overall': weight * len(c['response'])} for c in cs]",
        "REWARD_TYPE = 'batch'\nasync def score(cases, weight): return [weight * len(c['response']) for c in cases]",
        "from near import size\nREWARD_TYPE = 'sequential'\ndef score(c, weight): return weight * size(c['response'])",
    ],
)
async def test_plain_async_single_and_batch_functions(pool, source, tmp_path):
    (tmp_path / "near.py").write_text("size = len")
    async with pool(source, arguments={"weight": 0.5}) as rewards:
        assert [score.overall for score in await rewards.score(cases("a", "bbb"))] == [0.5, 1.5]


async def test_none_and_nan_are_no_score_and_other_keys_are_kept(pool):
    async with pool("def score(case): return eval(case['response'])") as rewards:
        scores = await rewards.score(
            cases("True", "None", "float('nan')", "{'overall': 0, 'a': 2, 'why': 'text'}", "'1'", "{}")
        )
    assert [score.overall for score in scores] == [1, None, None, 0, None, None]
    assert [bool(score.failure) for score in scores] == [False] * 4 + [True] * 2
    assert scores[3].others == {"a": 2}


async def test_a_case_that_hangs_raises_or_exits_costs_only_itself(pool):
    before = set(psutil.Process().children())
    async with pool("import os, sys\ndef score(case):\n    exec(case['response'])\n    return 1", timeout=1) as rewards:
        scores = await rewards.score(cases("while True: pass", "pass", "1 / 0", "os._exit(3)", "sys.exit()", "pass"))
        assert [score.overall for score in scores] == [None, 1, None, None, None, 1]
        assert "did not finish" in scores[0].failure
        assert "ZeroDivisionError" in scores[2].failure
        assert "status 3" in scores[3].failure
    assert set(psutil.Process().children()) <= before


async def test_an_async_case_that_hangs_spares_its_group(pool):
    source = "import asyncio\nasync def score(case): return await asyncio.sleep(float(case['response']), 1)"
    async with pool(source, timeout=1) as rewards:
        assert [score.overall for score in await rewards.score(cases("0", "999"))] == [1, None]


async def test_a_function_that_always_fails_stops_the_run_with_its_traceback(pool):
    async with pool("def score(case):\n    return case['typo']") as rewards:
        for _ in range(MAX_FAILED_GROUPS - 1):
            await rewards.score(cases("a"))
        with pytest.raises(BatonError, match="KeyError: 'typo'") as failure:
            await rewards.score(cases("a"))
    assert 'reward.py", line 2' in failure.value.__notes__[0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def other(case): ...", "has no function 'score'"),
        ("import absent_package", "could not be imported: ModuleNotFoundError"),
        ("def score(response, truth): ...", "missing a required argument: 'truth'"),
        ("REWARD_TYPE = 'both'\ndef score(case): ...", "REWARD_TYPE"),
    ],
)
async def test_a_function_that_cannot_work_is_refused_at_the_start(pool, source, cause):
    with pytest.raises(ValueError, match=cause):
        async with pool(source):
            pass


async def test_the_pool_has_a_thread_for_each_worker_however_many_samples_wait(pool):
    async with pool("def score(case): return 1", workers=2) as rewards:
        before = set(threading.enumerate())
        scoring, seen = asyncio.ensure_future(rewards.score(cases(*"x" * 300))), set()
        while not scoring.done():
            seen |= set(threading.enumerate()) - before
            await asyncio.sleep(0)
    assert [score.overall for score in scoring.result()] == [1] * 300
    assert len(seen) <= 2


async def test_the_math_reward_compares_values_not_text():
    examples = [
        ("so \\boxed{\\frac{1}{2}}", "0.5"),
        ("The answer is 1,234.", "Add.\n#### 1234"),
        ("\\boxed{x+1}", "1+x"),
        ("\\boxed{3}", "4"),
        ("", "No answer follows ####"),
    ]
    async with RewardPool.running(DatasetConfig(reward=RewardConfig(workers=1))) as rewards:
        scores = await rewards.score([{"response": response, "ground_truth": truth} for response, truth in examples])
    assert [score.overall for score in scores] == [1, 1, 1, 0, 0]
