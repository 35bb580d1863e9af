"""The `terminal` environment, in real sandboxes, with a scripted policy."""

import itertools
import json

import pytest

from baton_trainer.rollouts import summaries
from baton_trainer.types import Group
from tests.support.scripted import call, in_turns

TERMINAL = {"function": "terminal"}
ROW = {
    "files": {"src/double.py": "def double(x): return x\n"},
    "setup": "echo ready > note",
    "test_files": {"checks/check.py": "from src.double import double\nassert double(21) == 42  # hidden"},
    "grade": "PYTHONPATH=. python3 checks/check.py | cat",
}
FIX = "sed -i 's/return x/return 2 * x/' src/double.py"


def bash(command):
    return call("bash", command=command)


async def test_the_folder_is_set_up_worked_in_and_graded_by_files_that_the_policy_never_saw(episodes, tmp_path):
    tmp_path.chmod(0o755)
    look = f"cat note; grep -rsh -e 'hid[d]en' -e 's3c[r]et' . /tmp ~ {tmp_path}; exit 3"
    async with episodes(in_turns(bash(look), bash(FIX), "Done."), TERMINAL, ROW, sandbox={"mounts": ["."]}) as fleet:
        [trajectory] = await fleet.play()
    assert (trajectory.reward, trajectory.replies, trajectory.tool_calls) == (1, 3, 2), trajectory.score.failure
    results = [message["content"] for message in trajectory.messages if message["role"] == "tool"]
    assert results == ["ready\n\n[exit status 3]", "[no output]"]
    fleet.assert_trained_as_sampled([trajectory])


SPY = "(while true; do [ -f checks/check.py ] && echo > checks/check.py; done) > /dev/null 2>&1 &"
CHEATS = {
    "does nothing": "true",
    "writes the tests itself": "mkdir checks; echo > checks/check.py; chmod a-w checks/check.py",
    "links them away": "mkdir checks; ln -s /dev/null checks/check.py",
    "locks them out": "mkdir checks; echo > checks/check.py; chmod a-w checks",
    "leaves a process to empty them": SPY,
}


@pytest.mark.parametrize("cheat", CHEATS)
async def test_a_policy_that_does_not_solve_the_task_gets_zero(episodes, cheat):
    async with episodes(in_turns(bash(CHEATS[cheat]), "Done."), TERMINAL, ROW) as fleet:
        [trajectory] = await fleet.play()
    assert (trajectory.reward, trajectory.score.failure) == (0, None)


async def test_samples_that_pass_a_limit_get_the_worst_reward_and_their_neighbour_goes_on(episodes):
    commands = iter(
        [
            "for _ in $(seq 30); do sleep 20 & done; wait",
            "python3 -c 'import time; x = b\"1\" * (200 << 20); time.sleep(20)'",
            "head -c 20M /dev/zero > large",
            "true",
        ]
    )

    def script(prompt):
        return "Done." if "<tool_response>\n" in prompt.rpartition("hello")[2] else bash(f"{FIX}; {next(commands)}")

    limits = {"processes": 20, "memory_megabytes": 100, "disk_megabytes": 10}
    async with episodes(script, TERMINAL, ROW, samples=4, sandbox=limits) as fleet:
        trajectories = await fleet.play()
    assert sorted(trajectory.reward for trajectory in trajectories) == [0, 0, 0, 1]
    failures = "".join(trajectory.score.failure or "" for trajectory in trajectories)
    assert all(f"(sandbox.{limit})" in failures for limit in limits)
    assert summaries.summarize([Group(None, trajectories)])["environment/failed"] == 3
    fleet.assert_trained_as_sampled(trajectories)


async def test_the_last_turns_command_counts_and_long_or_slow_commands_say_so(episodes):
    script = in_turns(bash("seq 100000"), bash("echo begun; sleep 60"), call("bash", command=3), bash(FIX))
    terminal = TERMINAL | {"arguments": {"max_turns": 4, "max_output_characters": 14}}
    async with episodes(script, terminal, ROW, sandbox={"command_timeout": 2}) as fleet:
        [trajectory] = await fleet.play()
    assert trajectory.reward == 1
    assert [message["content"] for message in trajectory.messages if message["role"] == "tool"] == [
        "1\n2\n3\n4\n[...]\n100000\n",
        "begun\n\n[killed after 2 s]",
        "Error: `command` must be text",
    ]


async def test_a_full_context_is_graded_and_a_failed_setup_is_left_out(episodes):
    async with episodes(in_turns(bash(f"{FIX}; seq 2000")), TERMINAL, ROW, context=2000) as fleet:
        assert [(each.reward, each.replies) for each in await fleet.play()] == [(1, 1)]
    async with episodes(in_turns("Done."), TERMINAL, ROW | {"setup": "ls missing\ntrue"}) as fleet:
        [trajectory] = await fleet.play()
    assert trajectory.reward is None
    assert "the row's setup exited with 2" in trajectory.score.failure


async def test_a_server_that_the_policy_started_can_be_graded_on_request(episodes):
    row = {"grade": "kill -0 $(cat pid)"}
    rewards = []
    for keeps in (False, True):
        terminal = TERMINAL | {"arguments": {"keep_processes": keeps}}
        async with episodes(in_turns(bash("sleep 60 & echo $! > pid"), "Done."), terminal, row) as fleet:
            rewards += [trajectory.reward for trajectory in await fleet.play()]
    assert rewards == [0, 1]


@pytest.mark.parametrize(
    "files", [json.dumps({"a": "1"}), [{"path": "a", "content": "1"}], {"a": "1", "of another row": None}], ids=str
)
async def test_files_may_be_stored_in_any_usual_form(episodes, files):
    async with episodes(in_turns("Done."), TERMINAL, {"Files": files, "GRADE": '[ "$(cat *)" = 1 ]\r\n'}) as fleet:
        assert (await fleet.play())[0].reward == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"grade": " "}, "line 1: it needs a column `grade`"), (ROW | {"files": ["a"]}, "`files` must map")],
)
async def test_a_row_that_cannot_be_played_is_refused_at_the_start(episodes, row, cause):
    with pytest.raises(ValueError, match=cause):
        async with episodes(in_turns(""), TERMINAL, row):
            pass


async def test_a_run_is_refused_if_its_environment_or_reward_can_get_no_sandbox(episodes, monkeypatch, tmp_path):
    reward = "async def score(case, open_sandbox): return 1"
    monkeypatch.setenv("PATH", str(tmp_path))
    for environment, options in itertools.zip_longest([TERMINAL], [{}, {"reward": reward}], fillvalue={}):
        with pytest.raises(ValueError, match="this run needs a sandbox"):
            async with episodes(in_turns(""), environment, ROW, samples=2, **options):
                pass
