"""Rewards that were written for TRL or verl, several at once, and those of task libraries."""

import contextlib
import json
import runpy

import pytest
import reasoning_gym
import trl.rewards

from baton_launcher.config.run_config import load_config
from baton_trainer.rollouts.environments.cases import case_of
from baton_trainer.rollouts.inputs import Inputs
from tests.support.runs import write_config

TRL = """
def format_reward(completions, **kwargs):
    return [1.0 if each[0]["content"].endswith(".") else 0.0 for each in completions]

def math_only(prompts, completions, task, solution, **kwargs):
    assert prompts[0] == [{"role": "user", "content": "2+2?"}]
    return [float(truth in each[0]["content"]) if kind == "math" else None
            for each, kind, truth in zip(completions, task, solution)]

async def short(completion_ids, trainer_state, log_metric, limit, **kwargs):
    log_metric("step", trainer_state.global_step)
    return [float(len(each) < limit) for each in completion_ids]

def on_text(prompts, completions):
    return [len(prompt) * len(each) for prompt, each in zip(prompts, completions)]

def raises(completions, **kwargs):
    raise KeyError("oops")
"""
VERL = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    right = str(ground_truth + 1) in solution_str
    return {"score": bonus + right * extra_info["level"], "acc": right, "pred": data_source}

def plain(solution_str, ground_truth, method="strict"):
    return len(solution_str) + ground_truth

def batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [len(each) - truth for each, truth in zip(solution_strs, ground_truths)]
"""
QUESTION = [{"role": "user", "content": "2+2?"}]
TEXTS = ["It is 4.", "5", r"<think>a</think> \boxed{4}"]


@pytest.fixture
def scored(llama, tmp_path):
    @contextlib.asynccontextmanager
    async def opened(code, rows, reward, **data):
        path = write_config(tmp_path, llama, reward=code, data={"train": "train.jsonl"} | data)
        (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = load_config(str(path), [f"reward={json.dumps(reward)}".replace("FILE", str(tmp_path / "reward.py"))])
        async with Inputs.opened(config, config.backend_spec().source_of("policy"), None, training=True) as inputs:

            async def score(row=0, texts=TEXTS):
                task = inputs.train[""][row]
                cases = [case_of(inputs.formatters[""], task, text, 1, None) for text in texts]
                return await inputs.rewards[""].score(cases)

            score.inputs = inputs
            yield score

    return opened


async def test_trl_functions_give_their_own_numbers_and_are_weighted(scored, tmp_path):
    rows = [{"prompt": QUESTION, "task": kind, "solution": "4"} for kind in ("math", "code")]
    names = ["FILE:format_reward", "FILE:math_only", "FILE:short", "trl.rewards:accuracy_reward"]
    async with scored(TRL, rows, {"function": names, "weights": [0.5, 2, 1, 3], "arguments": {"limit": 5}}) as score:
        on_math, on_code = await score(0), await score(1)
    own, completions = (
        runpy.run_path(tmp_path / "reward.py"),
        [[{"role": "assistant", "content": each}] for each in TEXTS],
    )
    direct = {
        "format_reward": own["format_reward"](completions),
        "math_only": own["math_only"]([QUESTION], completions, ["math"] * 3, ["4"] * 3),
        "short": [0, 1, 0],
        "accuracy_reward": trl.rewards.accuracy_reward(completions, solution=["4"] * 3),
    }
    for name, values in direct.items():
        assert [each.others[name] for each in on_math] == values
    totals = [0.5 * a + 2 * b + c + 3 * d for a, b, c, d in zip(*direct.values(), strict=True)]
    assert [each.overall for each in on_math] == totals
    assert [each.overall for each in on_code] == [a - 2 * b for a, b in zip(totals, direct["math_only"], strict=True)]
    assert ("math_only" not in on_code[0].others, on_code[0].others["short/step"]) == (True, 0)


async def test_trl_gets_text_for_a_dataset_of_text(scored):
    async with scored(TRL, [{"prompt": "abc"}], {"function": "FILE:on_text"}) as score:
        assert [each.overall for each in await score()] == [3 * len(text) for text in TEXTS]


async def test_a_sum_is_unknown_if_a_part_fails_or_none_applies(scored):
    rows = [{"prompt": QUESTION, "task": "code", "solution": "4"}]
    async with scored(TRL, rows, {"function": ["FILE:math_only"]}) as score:
        assert {(each.overall, each.failure) for each in await score()} == {(None, None)}
    async with scored(TRL, rows, {"function": ["FILE:format_reward", "FILE:raises"]}) as score:
        assert all(each.overall is None and "oops" in each.failure for each in await score())


@pytest.mark.parametrize("name", ["compute_score", "plain", "batched"])
async def test_verl_functions_give_their_own_numbers(scored, tmp_path, name):
    row = {"prompt": QUESTION, "data_source": "sums", "reward_model": {"ground_truth": 3}, "extra_info": {"level": 2}}
    arguments = {"bonus": 0.25} if name == "compute_score" else {}
    async with scored(VERL, [row], {"function": f"FILE:{name}", "arguments": arguments}) as score:
        scores = await score()
    function = runpy.run_path(tmp_path / "reward.py")[name]
    if name == "compute_score":
        direct = [function("sums", text, 3, {"level": 2}, **arguments) for text in TEXTS]
        assert [(each.overall, each.others) for each in scores] == [
            (d["score"], {"accuracy": d["acc"]}) for d in direct
        ]
    else:
        direct = [function(text, 3) for text in TEXTS] if name == "plain" else function(None, TEXTS, [3] * 3, None)
        assert [each.overall for each in scores] == direct


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ({"function": "FILE:math_only"}, "math_only cannot be called with .*missing.*'task'"),
        ({"function": "FILE:on_text", "arguments": {"typo": 1}}, "nothing takes 'typo'"),
        ({"function": ["FILE:on_text"] * 2}, "two functions are named on_text"),
        ({"function": ["FILE:on_text"], "weights": [1, 2]}, "got 2 for 1 functions"),
        ({"function": "no.such.module:score"}, "no.such.module:score could not be imported"),
        ({"function": []}, "needs at least one"),
    ],
)
async def test_a_mistake_shows_before_the_run(scored, reward, cause):
    with pytest.raises(ValueError, match=cause):
        async with scored(TRL, [{"prompt": "abc"}], reward):
            pass


async def test_reasoning_gym_gives_rows_and_scores_them(scored):
    source = "reasoning-gym:leg_counting?size=20&max_animals=3"
    async with scored("", [], {"function": "reasoning_gym"}, train=source, validation=source) as score:
        own = reasoning_gym.create_dataset("leg_counting", size=20, max_animals=3, seed=0)
        train, held_out = (
            [task.prompt[-1]["content"] for task in each[""]] for each in (score.inputs.train, score.inputs.held_out)
        )
        assert train == [entry["question"] for entry in own] != held_out
        answer = own[7]["answer"]
        texts = [answer, f"<think>1</think>So <answer>{answer}</answer>", f"It is {answer}", "none"]
        expected = [1, 1, own.score_answer(texts[2], own[7]), 0]
        assert [each.overall for each in await score(7, texts)] == expected


@pytest.mark.parametrize(("source", "cause"), [("nothing", "not registered"), ("leg_counting?legs=1", "legs")])
async def test_a_wrong_task_or_setting_is_named(scored, source, cause):
    with pytest.raises(ValueError, match=cause):
        async with scored("", [], {"function": "reasoning_gym"}, train=f"reasoning-gym:{source}"):
            pass
