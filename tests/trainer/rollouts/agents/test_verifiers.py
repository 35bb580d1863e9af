"""The real verifiers package, in a Python of its own, on a scripted policy. `make test-long` installs it."""

import json
import subprocess

import psutil
import pytest

from tests.support.scripted import in_turns
from tests.support.services import ROOT
from tests.support.waiting import until

pytestmark = pytest.mark.long

INSTALLED = ROOT / ".venv-verifiers"
# verifiers' own harnesses install packages when they start, so this task set brings one that needs none.
TASKSET = '''
import itertools, sys
import verifiers.v1 as vf

class Sum(vf.TaskData):
    total: int

class SumTask(vf.Task[Sum]):
    @vf.reward(weight=2)
    async def right(self, trace) -> float:
        if self.data.total == 4:
            raise KeyError("a broken grader")
        return float(trace.last_reply == str(self.data.total))

class Sums(vf.Taskset[SumTask]):
    INFINITE = True

    def load(self):
        for number in itertools.count():
            yield SumTask(Sum(prompt=f"What is {number} plus 1?", total=number + 1), self.config.task)

PROGRAM = """
import openai, sys
client, chat = openai.OpenAI(base_url=sys.argv[1], api_key=sys.argv[2]), []
for text in (sys.argv[3], "Sure?"):
    chat.append({"role": "user", "content": text})
    chat.append(client.chat.completions.create(model="any", messages=chat).choices[0].message)
"""

class AskTwice(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, **_):
        return await runtime.run([sys.executable, "-c", PROGRAM, endpoint, secret, data.prompt], {})

__all__ = ["Sums", "AskTwice"]
'''


@pytest.fixture
def verifiers(episodes, tmp_path, monkeypatch):
    assert INSTALLED.exists(), "run make .venv-verifiers/ready"
    (tmp_path / "sums.py").write_text(TASKSET)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))

    def opened(taskset, source, **options):
        arguments = {"env": {"taskset": taskset}, "python_environment": str(INSTALLED)}
        environment = {"function": "verifiers", "arguments": arguments}
        data = {"train": source, "shuffle": False}
        return episodes(in_turns("I think 3", "3"), environment, data=data, template="qwen2_5", **options)

    return opened


def adapters():
    return [child for child in psutil.Process().children() if "verifiers_process" in " ".join(child.cmdline())]


async def test_its_tasks_are_the_rows_and_its_rewards_the_scores(verifiers):
    before = adapters()
    async with verifiers({"id": "sums"}, "environment:1-4", samples=2) as fleet:
        assert [task.row["prompt"] for task in fleet.inputs.train[""]] == [f"What is {n} plus 1?" for n in (1, 2, 3)]
        wrong = await fleet.play(0)
        [adapter] = set(adapters()) - set(before)
        adapter.kill()
        await until(lambda: adapter.status() == "zombie" and adapter.num_threads() == 1)
        right = await fleet.play(1)
        fleet.assert_trained_as_sampled(wrong + right)
        broken = await fleet.play(2)
    assert [each.rewards for each in wrong] == [{"overall": 0, "right": 0}] * 2
    assert [(each.rewards, len(each.segments)) for each in right] == [({"overall": 2, "right": 1}, 1)] * 2
    assert all(each.reward is None and "a broken grader" in each.score.failure for each in broken)


@pytest.mark.parametrize(
    ("taskset", "source", "cause"),
    [("sums", "environment", "has no end"), ("none", "environment", "not found"), ("sums", "train.jsonl", "own tasks")],
)
async def test_what_cannot_work_is_refused_at_the_start(verifiers, taskset, source, cause):
    with pytest.raises(ValueError, match=cause):
        async with verifiers({"id": taskset}, source):
            pass


async def test_a_harbor_task_loads(verifiers, tmp_path):
    task = tmp_path / "greet"
    for name, text in {
        "instruction.md": "Write hello to greeting.txt.",
        "task.toml": '[environment]\ndocker_image = "python:3.12-slim"\n',
        "tests/test.sh": "#!/bin/bash\necho 1 > /logs/verifier/reward.txt\n",
        "environment/.keep": "",
    }.items():
        (task / name).parent.mkdir(parents=True, exist_ok=True)
        (task / name).write_text(text)
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "greet"], ["commit", "-qm", "A task"]):
        subprocess.run([*git, *words], check=True, timeout=60)
    listed = {"name": "greet", "git_url": tmp_path.as_uri(), "path": "greet"}
    (tmp_path / "registry.json").write_text(
        json.dumps([{"name": "mine", "version": "1", "description": "", "tasks": [listed]}])
    )
    taskset = {"id": "harbor", "dataset": "mine@1", "registry_path": str(tmp_path / "registry.json")}
    async with verifiers(taskset, "environment") as fleet:
        assert [task.row["prompt"] for task in fleet.inputs.train[""]] == ["Write hello to greeting.txt."]
