"""The built-in environments and a user's own, on a real replica."""

import asyncio
import shutil
import threading

import pytest

from baton import BatonError
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.rollouts import summaries
from baton_trainer.rollouts.environments import runner, tools
from tests.support import models, parity
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TOKENIZER = models.tiny_tokenizer()
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
OPENING = "<s>tools: add\nuser: hello</s>\nassistant: "
TOOL = '''
import pathlib, time
def add(a: int) -> int:
    """Adds two.

    Args:
        a: A number.
    """
    folder = pathlib.Path(__file__).parent
    (folder / "called").touch()
    while (folder / "hold").exists():
        time.sleep(0.01)
    return a + 2
'''


def ids(text):
    return tuple(TOKENIZER.encode(text, add_special_tokens=False))


def assert_parity(segment, model_of):
    for span in segment.spans:
        context, own = (
            segment.prompt_ids + segment.response_ids[: span.start],
            segment.response_ids[span.start : span.end],
        )
        expected = parity.log_probs(model_of[span.version], context, own).tolist()
        assert segment.log_probs[span.start : span.end] == pytest.approx(expected, abs=parity.TOLERANCE)


@pytest.fixture(scope="module")
def tool_caller(up):
    return models.taught(
        up.base, {ids(OPENING): CALL, ids(f"{OPENING}{CALL}</s>\ntool: 3</s>\nassistant: "): "It is 3"}
    )


async def test_a_tool_turn_that_spans_an_update_has_exact_ids_a_mask_and_parity(up, environment, tool_caller, tmp_path):
    (tmp_path / "hold").touch()
    first = up.publish(tool_caller)
    async with environment(
        {"function": "tools", "arguments": {"tools": ["mine.py:add"], "tool_timeout": 600}}, TOOL
    ) as play:
        playing = asyncio.create_task(play(temperature=0))
        await until((tmp_path / "called").exists)
        second = await asyncio.to_thread(up.publish, models.perturbed(tool_caller, 1, only="layers.1.mlp"))
        (tmp_path / "hold").unlink()
        [trajectory] = (await playing).trajectories
    [segment] = trajectory.segments
    assert [span.version for span in segment.spans] == [first, second]
    one, two = segment.spans
    assert TOKENIZER.decode(segment.prompt_ids + segment.response_ids[: one.end]) == f"{OPENING}{CALL}</s>"
    assert TOKENIZER.decode(segment.response_ids[one.end : two.start]) == "\ntool: 3</s>\nassistant: "
    assert (trajectory.replies, trajectory.reward) == (2, len(trajectory.last_reply.text))
    assert_parity(segment, up.models)
    with pytest.raises(AssertionError):
        assert_parity(segment, {first: tool_caller, second: tool_caller})


@pytest.mark.parametrize(
    ("limit", "replies", "said"),
    [
        ({"max_turns": 1}, 1, ""),
        ({"max_seconds": 1e-9}, 1, ""),
        ({"tool_timeout": 0.1, "max_turns": 2}, 2, "tool: Error: the tool crashed, or did not end"),
    ],
)
async def test_limits_end_a_conversation_and_a_stuck_tool_says_so(
    up, environment, tool_caller, tmp_path, limit, replies, said
):
    (tmp_path / "hold").touch()
    up.publish(tool_caller)
    async with environment({"function": "tools", "arguments": {"tools": ["mine.py:add"], **limit}}, TOOL) as play:
        [trajectory] = (await play(temperature=0)).trajectories
    (tmp_path / "hold").unlink()
    assert (trajectory.replies, trajectory.score.failure) == (replies, None)
    assert said in TOKENIZER.decode(trajectory.segments[0].response_ids)


THREE_TURNS = """
async def play(task, policy):
    chat = policy.chat()
    for _ in range(3):
        await chat.reply(max_tokens=20)
        chat.add("more")
"""


async def test_sampled_ids_are_kept_across_turns_although_their_text_encodes_otherwise(up, environment):
    up.publish(up.base)
    async with environment({"function": "mine.py:play"}, THREE_TURNS) as play:
        segments = [segment for each in (await play(4)).trajectories for segment in each.segments]
    assert [len(segment.spans) for segment in segments] == [3] * 4
    assert any(ids(TOKENIZER.decode(each.response_ids)) != tuple(each.response_ids) for each in segments)
    for segment in segments:
        assert_parity(segment, up.models)


AGENT = """
import sys
from openai import OpenAI
client = OpenAI()

def solve(question):
    print("thinking aloud", file=sys.stderr if __name__ == "__main__" else sys.stdout)
    chat = [{"role": "user", "content": question}]
    tools = [{"type": "function", "function": {"name": "add"}}]
    message = client.chat.completions.create(model="gpt", messages=chat, tools=tools, temperature=2).choices[0].message
    chat += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}]
    chunks = client.chat.completions.create(model="gpt", messages=chat, tools=tools, stream=True)
    answer = "".join(chunk.choices[0].delta.content for chunk in chunks)
    client.chat.completions.create(model="gpt", messages=[{"role": "user", "content": "a fresh start"}], max_tokens=3)
    return answer + "!"

if __name__ == "__main__":
    print(solve(sys.stdin.read()))
"""


@pytest.mark.parametrize(
    "agent", [{"function": "mine.py:solve", "sandbox": True}, {"command": ["python", "mine.py"]}], ids=str
)
async def test_an_unchanged_agents_turns_merge_only_where_their_ids_match(up, environment, tool_caller, agent):
    up.publish(tool_caller)
    async with environment({"function": "agent", "arguments": agent}, AGENT) as play:
        trajectories = (await play(2, temperature=0)).trajectories
    for trajectory in trajectories:
        assert (trajectory.text, trajectory.reward) == ("It is 3!", 8), trajectory.score.failure
        assert [len(segment.spans) for segment in trajectory.segments] == [2, 1]
        for segment in trajectory.segments:
            assert_parity(segment, up.models)


RAISING = """
import itertools, sys
turns = itertools.count()

async def play(task, policy):
    turn = next(turns)
    await policy.generate(max_tokens=2)
    if turn == 0: raise KeyError("oops")
    if turn == 1: sys.exit(3)
    if turn == 2: return object()
    if turn == 3: await policy.generate([99_999])
    return 1
"""
# It never calls the fleet, so a short timeout is safe for the sample that does not hang.
HANGING = """
import asyncio, itertools, time
turns = itertools.count()

async def play(task, policy):
    turn = next(turns)
    if turn == 0: await asyncio.Event().wait()
    while turn == 1: time.sleep(0.1)
    while turn == 2: sum(range(1000)), time.sleep(0)
    return 1
"""


async def test_an_environment_that_raises_costs_its_own_sample_only(environment):
    async with environment({"function": "mine.py:play"}, RAISING) as play:
        group = await play(6)
    metrics = summaries.summarize([group])
    assert (metrics["environment/failed"], metrics["reward/mean"], len(group.scored)) == (4, 1, 2)
    failures = "".join(each.score.failure or "" for each in group.trajectories)
    assert all(cause in failures for cause in ("KeyError: 'oops'", "SystemExit: 3", "not a number", "token id 99999"))


async def test_samples_that_hang_are_ended_and_beside_a_good_one_do_not_stop_the_run(environment, monkeypatch):
    monkeypatch.setattr(runner, "MAX_FAILED_SAMPLES", 2)
    async with environment({"function": "mine.py:play", "timeout": 3}, HANGING) as play:
        group = await play(4)
    assert [each.reward for each in group.scored] == [1]
    assert sum("did not end within 3 s" in (each.score.failure or "") for each in group.trajectories) == 3
    await until(lambda: not any(thread.name == "baton-sample" for thread in threading.enumerate()))


async def test_an_environment_that_always_fails_stops_the_run_with_its_traceback(environment):
    async with environment({"function": "mine.py:play"}, "async def play(task, policy): 1 / 0") as play:
        with pytest.raises(BatonError, match="in a row: ZeroDivisionError") as failure:
            await play(runner.MAX_FAILED_SAMPLES)
    assert 'mine.py", line 1' in failure.value.__notes__[0]


@pytest.mark.parametrize("function", ["tools", "my_tools.py:Tools"], ids=["built in", "a user's copy"])
async def test_a_template_without_tools_gets_an_instruction_and_results_as_the_users(
    up, environment, tmp_path, function
):
    shutil.copy(tools.__file__, tmp_path / "my_tools.py")
    plain = {
        "train": "train.jsonl",
        "chat_template": "{{ messages[-1].role }}: {{ messages[-2:] | map(attribute='content') | join }}",
    }
    settings = {"function": function, "arguments": {"tools": ["mine.py:add"], "max_turns": 2}}
    async with environment(settings, TOOL, data=plain) as play:
        opening = (await play(temperature=0)).trajectories[0].segments[0].prompt_ids
        up.publish(models.taught(up.base, {tuple(opening): CALL}))
        [segment] = (await play(temperature=0)).trajectories[0].segments
    assert '"description": "Adds two."' in TOKENIZER.decode(opening)
    assert TOKENIZER.decode(segment.response_ids).startswith(f"{CALL}</s><tool_response>3</tool_response>")


BEGINNING = """
import os
def score(case):
    right = len(os.path.commonprefix([case["response"], case["ground_truth"]]))
    return {"overall": right / 8, "accuracy": float(right == 8)}
"""
BEST_OF = """
import asyncio
async def play(task, policy, calls):
    replies = await asyncio.gather(*(policy.generate() for _ in range(calls)))
    return max([await policy.score(reply) for reply in replies], key=lambda score: score["overall"])
"""


async def test_tree_search_beats_plain_sampling_at_the_same_number_of_calls(up, environment):
    """The policy tosses a coin for each of eight letters, and one of the 256 outcomes is the answer."""
    up.publish(models.tossing_coins(up.base, [ids("<s>user: hello</s>\nassistant: ")], "xy", 8))
    search = {"function": "tree_search", "arguments": {"iterations": 32, "step_tokens": 1}}
    found = {}
    for name, settings in {"search": search, "plain": {"function": "mine.py:play", "arguments": {"calls": 32}}}.items():
        async with environment(
            settings, BEST_OF, BEGINNING, sampling={"max_tokens": 8}, batch={"group_size": 2}
        ) as play:
            found[name] = summaries.summarize([await play(24)])["reward/accuracy/mean"]
            if name == "search":
                paths = (await play.training()).trajectories
    print(found)
    assert found["search"] > found["plain"] + 0.25
    assert len(paths) > 8
    assert {path.text[0] for path in paths} >= {"x", "y"}
    for path in paths:
        [segment] = path.segments
        assert TOKENIZER.decode(segment.response_ids, skip_special_tokens=True) == path.text
        assert path.length == len(segment.response_ids)
        assert_parity(segment, up.models)


async def test_a_path_is_read_after_the_tasks_prompt_which_may_open_the_reasoning(up, environment, monkeypatch):
    up.publish(models.tossing_coins(up.base, [prompt := ids("<s>user: hello</s>\nassistant: ")], "xy", 8))
    prompts, read = set(), PromptFormatter.read
    monkeypatch.setattr(
        PromptFormatter, "read", lambda own, reply: prompts.add(tuple(reply.prompt_ids)) or read(own, reply)
    )
    search = {"function": "tree_search", "arguments": {"iterations": 2, "step_tokens": 1}}
    async with environment(search, sampling={"max_tokens": 8}) as play:
        await play()
    assert prompts == {prompt}


async def test_should_stop_ends_a_search_early(up, environment):
    up.publish(up.base)
    settings = {"function": "tree_search", "arguments": {"should_stop": "mine.py:enough"}}
    async with environment(
        settings, "def enough(task, paths): return len(paths) == 3", batch={"group_size": 2}
    ) as play:
        assert len((await play.training()).trajectories) == 2 * 3
