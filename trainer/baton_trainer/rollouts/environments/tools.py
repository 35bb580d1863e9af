"""The multi-turn tool environment. The last reply is scored, and tool output is masked from the loss."""

import time
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt
from transformers.utils import get_json_schema

from baton.model.tool_calls import ToolCall
from baton.runtime import tasks
from baton.runtime.access import environment_without_keys
from baton.runtime.user_code import load_function
from baton.runtime.workers import WorkerLost, WorkerPool, WorkerProcess
from baton_trainer.config import Arguments
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.rollouts.environments.tool_chat import ToolChat
from baton_trainer.types import Task

_WORKER = "baton_trainer.rollouts.environments.tool_worker:ToolWorker"


class _Settings(Arguments):
    """The arguments of the `tools` environment."""

    tools: list[str] = Field(min_length=1)
    max_turns: PositiveInt = 8
    # After this long no new turn begins, and the last reply is scored as it is.
    max_seconds: PositiveFloat = 600
    workers: PositiveInt = 8
    tool_timeout: PositiveFloat = 60
    max_output_characters: PositiveInt = 4000


class Tools:
    """Lets the policy call Python functions, which run in a pool of processes, until it replies without a call."""

    needs_reward = True
    offers_tools = True

    def __init__(self, **arguments: Any) -> None:
        self._settings = settings = _Settings.of(arguments)
        self._schemas = [get_json_schema(load_function(reference)) for reference in settings.tools]
        self._workers = WorkerPool(
            lambda: WorkerProcess(_WORKER, environment_without_keys()), settings.workers, settings.tools
        )

    async def __call__(self, task: Task, policy: Policy) -> None:
        settings = self._settings
        deadline = time.monotonic() + settings.max_seconds
        chat = ToolChat(policy, task, self._schemas)
        while True:
            calls = await chat.next_calls()
            if not calls or chat.turns == settings.max_turns or time.monotonic() > deadline:
                return
            chat.add_results(calls, await tasks.all_of(map(self._run, calls)))
            if chat.is_full or time.monotonic() > deadline:
                return

    async def _run(self, call: ToolCall) -> str:
        """Runs a tool. If it fails, the error text is returned as its output, for the policy to learn from."""
        seconds = self._settings.tool_timeout
        try:
            output: str = await self._workers.call("run", call.name, call.arguments, seconds=seconds)
        except WorkerLost:
            return f"Error: the tool crashed, or did not end within {seconds:g} s"
        return output[: self._settings.max_output_characters].encode(errors="replace").decode()
