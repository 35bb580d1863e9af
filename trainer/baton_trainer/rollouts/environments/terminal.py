"""The policy works in a sandboxed folder with a shell, and the row's command grades what it leaves there."""

import time
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from baton.model.tool_calls import ToolCall
from baton_trainer.data.tasks import Tasks
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.rollouts.environments.tool_chat import ToolChat
from baton_trainer.rollouts.environments.workspace import COLUMNS, Workspace, WorkspaceSettings, check_workspaces
from baton_trainer.rollouts.sandboxes.base import Sandbox
from baton_trainer.types import Task

_BASH = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Runs a command in a new shell, in the task's folder, and returns its output.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string", "description": "The command."}},
            "required": ["command"],
        },
    },
}


class _Settings(WorkspaceSettings):
    """The arguments of the `terminal` environment."""

    max_turns: PositiveInt = 32
    # After this long no new turn begins, and the folder is graded as it is.
    max_seconds: PositiveFloat = 900
    max_output_characters: PositiveInt = 8000


class Terminal:
    """The episode ends when the policy replies without a call, or has used up its turns, its time or its context."""

    needs_sandbox = True
    offers_tools = True
    columns = COLUMNS

    def __init__(self, **arguments: Any) -> None:
        self._settings = _Settings.of(arguments)

    def check_rows(self, rows: Tasks) -> None:
        check_workspaces(rows, are_graded=True)

    async def __call__(self, task: Task, policy: Policy) -> float:
        settings = self._settings
        workspace = Workspace.of(task.row)
        async with policy.sandbox(**workspace.sandbox_arguments) as sandbox:
            await workspace.set_up(sandbox, settings)
            deadline = time.monotonic() + settings.max_seconds
            chat = ToolChat(policy, task, [_BASH])
            while True:
                calls = await chat.next_calls()
                outputs = [await self._run(call, sandbox) for call in calls]
                if not calls or chat.turns == settings.max_turns or time.monotonic() > deadline:
                    break
                chat.add_results(calls, outputs)
                if chat.is_full:
                    break
            return await workspace.graded(sandbox, settings)

    async def _run(self, call: ToolCall, sandbox: Sandbox) -> str:
        command = call.arguments.get("command")
        if not isinstance(command, str):
            return "Error: `command` must be text"
        done = await sandbox.run(f"exec 2>&1\n{command}")
        output = done.stdout + done.stderr
        half = self._settings.max_output_characters // 2
        if len(output) > 2 * half:
            output = f"{output[:half]}\n[...]\n{output[len(output) - half :]}"
        if done.timed_out:
            return f"{output}\n[killed after {sandbox.config.command_timeout:g} s]".lstrip()
        return f"{output}\n[exit status {done.status}]".lstrip() if done.status else output or "[no output]"
