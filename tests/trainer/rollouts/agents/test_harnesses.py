"""Other projects' agents, with their defaults, inside the sandbox, on a scripted policy.

Each is told only which model to ask for, and that it may act without asking. `make test-long` installs them.
"""

import pytest

from tests.support.scripted import call, in_turns
from tests.support.services import ROOT

pytestmark = pytest.mark.long

INSTALLED = ROOT / ".venv-harnesses"
COMMAND = "echo the other > done"
ROW = {"prompt": "Write the file.", "grade": "grep -x 'the other' done"}
THOUGHT = "<think>\nthe theory\n</think>\n\n"
AGENTS = '''
import subprocess, sys

def report_code(kind, error, traceback):
    """These libraries leave a full context to their caller, who tells it by the error's code."""
    while error.__cause__ and not hasattr(error, "code"):
        error = error.__cause__
    print(getattr(error, "code", error), file=sys.stderr)

sys.excepthook = report_code

def shell(command: str) -> str:
    """Runs a command.

    Args:
        command: The command.
    """
    return subprocess.run(command, shell=True, capture_output=True, text=True).stdout

def smolagents_of(kind, prompt):
    import smolagents
    return getattr(smolagents, kind)([smolagents.tool(shell)], smolagents.OpenAIModel("policy")).run(prompt)

def tool_calling(prompt):
    return smolagents_of("ToolCallingAgent", prompt)

def code(prompt):
    return smolagents_of("CodeAgent", prompt)

def openai_agents(prompt):
    import agents
    return agents.Runner.run_sync(agents.Agent("a", tools=[agents.function_tool(shell)]), prompt).final_output
'''
CODEX = (
    f"{INSTALLED}/node_modules/.bin/codex exec --model policy --skip-git-repo-check --sandbox danger-full-access"
    " -c model_provider=baton -c model_providers.baton.name=baton -c model_providers.baton.base_url=$OPENAI_BASE_URL"
    " -c web_search=disabled"
)
# For each: its arguments, the policy's replies, and what it reports once it has recognised a full context.
HARNESSES = {
    "mini-swe-agent": (
        {
            "command": ["bash", "-c", 'mini --model openai/policy --yolo --exit-immediately --task "$(cat)"'],
            "env": {"MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors"},
        },
        [call("bash", command=COMMAND), call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")],
        "ContextWindowExceededError",
    ),
    "smolagents with tool calls": (
        {"function": "mine.py:tool_calling"},
        [call("shell", command=COMMAND), call("final_answer", answer="Done.")],
        "context_length_exceeded",
    ),
    "smolagents with code": (
        {"function": "mine.py:code"},
        [f"Thought: go.\n<code>\nshell({COMMAND!r})\n</code>", "Thought: end.\n<code>\nfinal_answer(1)\n</code>"],
        "context_length_exceeded",
    ),
    "openai-agents": (
        {"function": "mine.py:openai_agents"},
        [call("shell", command=COMMAND), "Done."],
        "context_length_exceeded",
    ),
    "Claude Code": (
        {"command": [f"{INSTALLED}/node_modules/.bin/claude", "--print", "--dangerously-skip-permissions"]},
        [call("Bash", command=COMMAND), "Done."],
        "Prompt is too long",
    ),
    "Codex": (
        {"command": ["bash", "-c", CODEX]},
        [call("exec_command", cmd=COMMAND), "Done."],
        "ran out of room in the model's context window",
    ),
}


def episode_of(episodes, name, script):
    assert INSTALLED.exists(), "run make .venv-harnesses/ready"
    environment = {"function": "agent", "arguments": HARNESSES[name][0] | {"sandbox": True, "result": "folder"}}
    sandbox = {"arguments": {"python_environment": str(INSTALLED)}, "mounts": [str(INSTALLED / "node_modules")]}
    return episodes(script, environment | {"timeout": 300}, ROW, AGENTS, sandbox=sandbox)


@pytest.mark.parametrize("name", HARNESSES)
async def test_a_harness_solves_a_task_and_is_trained_on_what_was_sampled(episodes, name):
    async with episode_of(episodes, name, in_turns(*(THOUGHT + reply for reply in HARNESSES[name][1]))) as fleet:
        [trajectory] = await fleet.play()
    assert (trajectory.reward, trajectory.replies) == (1, 2), trajectory.score.failure
    fleet.assert_trained_as_sampled([trajectory])


@pytest.mark.parametrize("name", HARNESSES)
async def test_a_harness_recognises_a_full_context(episodes, name):
    def fill_the_context(prompt):
        fleet.inputs.formatters[""].context = len(fleet.tokenizer.encode(prompt))
        return HARNESSES[name][1][0]

    async with episode_of(episodes, name, fill_the_context) as fleet:
        [trajectory] = await fleet.play()
    assert HARNESSES[name][2] in (trajectory.score.failure or ""), trajectory.score
    assert (trajectory.is_cut_short, trajectory.score.timed_out) == (True, True)
    fleet.assert_trained_as_sampled([trajectory])
