"""What an agent gets and gives, inside a sandbox and outside, with a scripted policy."""

import json
from pathlib import Path

import pytest

from baton_trainer.config import EnvironmentConfig
from baton_trainer.rollouts.environments.loading import load_environment
from tests.support.scripted import call, in_turns

ASK = """
import json, os, pathlib, sys, urllib.error, urllib.request

def post(path, **body):
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + path, json.dumps(body).encode())
    try:
        return json.load(urllib.request.urlopen(request))
    except urllib.error.HTTPError as error:
        return json.load(error)

def ask(text="hi", **options):
    return post("/chat/completions", messages=[{"role": "user", "content": text}], **options)
"""
PLACES = pytest.mark.parametrize("sandbox", [False, True], ids=["outside", "inside"])


def agent(**arguments):
    return {"function": "agent", "arguments": {"function": "mine.py:solve"} | arguments}


async def result_of(episodes, code, script=None, environment=None, **options):
    async with episodes(script or in_turns("Hi."), environment or agent(), code=ASK + code, **options) as fleet:
        [trajectory] = await fleet.play()
    assert not trajectory.score.failure, trajectory.score.failure
    return json.loads(trajectory.text), trajectory, fleet


LOOKS = """
def solve(prompt, row, folder):
    ask()
    print("stray output " * 1_000_000)
    was_empty = not os.listdir(folder)
    pathlib.Path(folder, "mine").touch()
    beside = sorted(os.listdir(pathlib.Path(__file__).parent))
    return json.dumps([prompt, row, was_empty, folder, "train.jsonl" in beside, os.environ["WORD"]])
"""


@pytest.mark.parametrize(
    ("arguments", "row"),
    [
        ({}, {"prompt": "hello", "answer": "s3cret", "level": 3}),
        ({"sandbox": True}, {}),
        ({"sandbox": True, "columns": ["level"]}, {"level": 3}),
    ],
)
async def test_an_agent_gets_a_folder_and_its_row_but_in_a_sandbox_only_named_columns(episodes, arguments, row):
    environment = agent(env={"WORD": "mine"}, **arguments)
    seen, _, _ = await result_of(episodes, LOOKS, environment=environment, row={"level": 3})
    prompt, given_row, was_empty, folder, sees_data, word = seen
    assert (prompt, given_row, was_empty, sees_data, word) == ("hello", row, True, not arguments, "mine")
    assert not Path(folder, "mine").exists()


@PLACES
@pytest.mark.parametrize(
    ("arguments", "code", "reward"),
    [
        ({"function": "mine.py:solve", "result": "reward"}, "def solve(p): ask(); return {'overall': 0.25}", 0.25),
        ({"function": "mine.py:solve"}, "def solve(p): ask(); return 1234", 4),
        ({"result": "reward"}, "ask(); print(0.5)", 0.5),
        ({}, "ask(); print('abc'); open(os.environ['BATON_RESULT'], 'w').write('9')", 3),
        ({"channel": "file"}, "ask(); print('stray'); open(os.environ['BATON_RESULT'], 'w').write('ab')", 2),
        (
            {"channel": "file", "result": "reward"},
            "ask(); print(1); open(os.environ['BATON_RESULT'], 'w').write('7')",
            7,
        ),
        ({"result": "reward"}, "ask(); print('stray'); print(1)", None),
        ({"channel": "file"}, "ask(); print('no file')", None),
    ],
)
async def test_a_result_counts_only_from_the_chosen_channel(episodes, sandbox, arguments, code, reward):
    arguments = arguments if "function" in arguments else arguments | {"command": ["python", "mine.py"]}
    environment = {"function": "agent", "arguments": arguments | {"sandbox": sandbox}}
    async with episodes(in_turns("Hi."), environment, code=ASK + code) as fleet:
        [trajectory] = await fleet.play()
    assert trajectory.reward == reward, trajectory.score.failure


async def test_an_agents_folder_is_graded_by_its_row(episodes):
    row = {"files": {"a": "1"}, "test_files": {"b": "1Hi."}, "grade": "cmp a b"}
    code = ASK + "def solve(p): open('a', 'a').write(ask()['choices'][0]['message']['content'])"
    for reply, reward in (("Hi.", 1), ("No.", 0)):
        async with episodes(in_turns(reply), agent(sandbox=True, result="folder"), row, code) as fleet:
            assert (await fleet.play())[0].reward == reward
    with pytest.raises(ValueError, match="set sandbox to true"):
        load_environment(EnvironmentConfig(function="agent", arguments={"command": ["true"], "result": "folder"}))


CRASHES_ONCE = (
    ASK + "def solve(p): return {'crash': lambda: 1 / 0, 'go': lambda: -2}[ask()['choices'][0]['message']['content']]()"
)


@pytest.mark.parametrize(("rule", "reward"), [("skip", None), ("worst", -2), (-5, -5)])
async def test_a_crash_gets_the_score_that_the_config_gives_it(episodes, rule, reward):
    replies = iter(["crash", "go"])
    environment = agent(result="reward") | {"on_error": rule}
    async with episodes(lambda _: next(replies), environment, code=CRASHES_ONCE, samples=2) as fleet:
        crashed, other = sorted(await fleet.play(), key=lambda trajectory: not trajectory.score.failure)
    assert (crashed.reward, other.reward, bool(crashed.segments)) == (reward, -2, reward is not None)
    assert "ZeroDivisionError" in crashed.score.failure


TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
FORCES = f"""
def solve(prompt):
    choice = ask(tools={TOOLS}, tool_choice="required", stop=["Observation:"], logprobs=True)["choices"][0]
    tokens = [each["token"] for each in choice["logprobs"]["content"]]
    return json.dumps([choice["message"].get("tool_calls", []), tokens])
"""


@pytest.mark.parametrize("reply", [call("add", a=1), "I will not."])
async def test_a_forced_call_is_sampled_freely_and_trained(episodes, reply):
    (calls, tokens), trajectory, fleet = await result_of(episodes, FORCES, in_turns(reply))
    assert [each["function"]["arguments"] for each in calls] == (['{"a": 1}'] if "add" in reply else [])
    assert "".join(tokens) == f"{reply}<|im_end|>"
    assert fleet.requests[0]["stop"] == ["Observation:"]
    fleet.assert_trained_as_sampled([trajectory])


OVERFLOWS = """
def solve(prompt):
    short, long = ([{"role": "user", "content": text}] for text in ("hi", "word " * 300))
    counts = [post("/messages/count_tokens", messages=short), post("/responses/input_tokens", input=long)]
    errors = [ask("word " * 300), ask("word " * 30_000)]
    errors += [post("/responses", input=long), post("/messages", messages=long)]
    used = post("/messages", messages=short)["usage"]
    counts = [count["input_tokens"] for count in counts]
    return json.dumps([counts, used["input_tokens"], [each["error"] for each in errors]])
"""


async def test_counting_uses_no_call_and_a_full_context_has_the_error_that_harnesses_know(episodes):
    ((short, long), used, errors), _, fleet = await result_of(episodes, OVERFLOWS, context=1000)
    assert (short, long > 1000, len(fleet.sampled)) == (used, True, 1)
    for error in errors:
        assert (error["code"], error["type"]) == ("context_length_exceeded", "invalid_request_error")
        assert error["message"].startswith("prompt is too long")
    assert f"{long} tokens > 999 maximum" in errors[-1]["message"]
