"""An episode that runs out of time, calls or context is penalized, unless the fleet kept it waiting."""

import asyncio
import itertools

import pytest

from baton import Generation, Span
from baton_launcher.config.run_config import load_config
from baton_trainer.rollouts import summaries
from baton_trainer.rollouts.inputs import Inputs
from tests.support.runs import write_config

SLOW_REWARD = """
import asyncio
async def score(case):
    await asyncio.sleep(100 if case["response"] == "hang" else 0)
    return -2
"""
# The first sample to begin does `{odd}`, and the others end at once.
PLAY = """
import asyncio, itertools
turns = itertools.count()

async def play(task, policy):
    if next(turns) >= {count}:
        await policy.generate()
        return -2
    {odd}
"""
HANGS = "await policy.generate(); await asyncio.Event().wait()"


class Client:
    """Answers with one token. It never answers the prompt [13], and takes a moment over the prompt [14]."""

    def __init__(self):
        self.numbers = itertools.count()

    async def generate(self, prompt_ids, **_):
        await asyncio.sleep({(13,): 100, (14,): 0.02}.get(tuple(prompt_ids), 0))
        span = Span(start=0, end=1, version=0, global_steps=None, replica="r0", stale_kv=False, constrained=False)
        steps = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"))
        tokens = {"prompt_ids": prompt_ids, "token_ids": [70], "log_probs": [-1.0], "spans": [span]}
        return Generation(request_id=str(next(self.numbers)), text="a", stop_reason="stop", **tokens, **steps)


@pytest.fixture
def group_of(llama, tmp_path):
    async def group_of(odd, *overrides, count=1):
        (tmp_path / "mine.py").write_text(PLAY.format(odd=odd, count=count))
        path = write_config(tmp_path, llama, reward=SLOW_REWARD, environment={"function": "mine.py:play", "timeout": 1})
        config = load_config(str(path), ["batch.group_size=3", *overrides])
        async with Inputs.opened(config, config.backend_spec().source_of("policy"), None, training=True) as inputs:
            [environment] = inputs.environments(config, Client(), {}).values()
            return await environment.training_group(config, inputs.train[""][0], 0, 0)

    return group_of


def rewards(group):
    return sorted(trajectory.reward for trajectory in group.scored)


@pytest.mark.parametrize(
    ("odd", "rule", "expected"),
    [
        (HANGS, "worst", [-2, -2, -2]),
        (HANGS, "skip", [-2, -2]),
        ("while True: await policy.generate([14])", "-5", [-5, -2, -2]),
        ("await policy.generate(); await policy.generate([5] * 100_000)", "-5", [-5, -2, -2]),
        ("await policy.generate(); await policy.generate([13])", "-5", [-2, -2]),
        ("await policy.generate(); 1 / 0", "-5", [-2, -2]),
    ],
    ids=["hangs", "skipped", "loops", "fills its context", "waits for the fleet", "raises"],
)
async def test_an_overrun_follows_on_timeout_only_if_the_policy_may_be_at_fault(group_of, odd, rule, expected):
    # On a busy machine, one call of the loop could take half of a second, and so count as a wait for the fleet.
    timeout = 5 if odd.startswith("while") else 1
    group = await group_of(odd, f"reward.on_timeout={rule}", "reward.function=math", f"environment.timeout={timeout}")
    assert rewards(group) == expected
    assert all(trajectory.trained_length for trajectory in group.scored)
    metrics = summaries.summarize([group])
    assert (metrics["environment/failed"], metrics["reward/failed"]) == (1, 0)


async def test_a_group_whose_episodes_all_hang_is_skipped(group_of):
    assert rewards(await group_of(HANGS, "reward.function=math", count=3)) == []


@pytest.mark.parametrize(
    ("rule", "count", "expected"), [("worst", 1, [-2, -2, -2]), ("-5", 1, [-5, -2, -2]), ("-5", 3, [])]
)
async def test_a_score_that_times_out_follows_on_timeout(group_of, rule, count, expected):
    odd = "await policy.generate(); return (await policy.score('hang'))['overall']"
    settings = (f"reward.on_timeout={rule}", "reward.timeout=0.05", "reward.workers=3", "environment.timeout=100")
    group = await group_of(odd, *settings, count=count)
    assert rewards(group) == expected
    assert summaries.summarize([group])["reward/failed"] == count
