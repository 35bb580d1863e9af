"""The multi-turn tool environment. The last reply is scored, and tool output is masked from the loss."""

import json
import time
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt
from transformers.utils import get_json_schema

from baton.model.chat_format import Chat
from baton.model.tool_calls import ToolCall
from baton.runtime import tasks
from baton.runtime.access import environment_without_keys
from baton.runtime.user_code import load_function
from baton.runtime.workers import WorkerLost, WorkerPool, WorkerProcess
from baton_trainer.config import Arguments
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.types import Task

_WORKER = "baton_trainer.rollouts.environments.tool_worker:ToolWorker"
_INSTRUCTION = (
    "You can use these tools:\n{tools}\n"
    'To use one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call> and wait for the result.'
)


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

    def __init__(self, **arguments: Any) -> None:
        self._settings = settings = _Settings.of(arguments)
        self._schemas = [get_json_schema(load_function(reference)) for reference in settings.tools]
        self._workers = WorkerPool(
            lambda: WorkerProcess(_WORKER, environment_without_keys()), settings.workers, settings.tools
        )

    async def __call__(self, task: Task, policy: Policy) -> None:
        settings = self._settings
        deadline = time.monotonic() + settings.max_seconds
        formatter = policy.formatter
        knows_tools = formatter.shows_tools
        if knows_tools:
            chat = policy.chat(tools=self._schemas)
            chat_format = formatter.format
        else:
            chat = policy.chat(self._with_instruction(task.prompt), images=task.images)
            chat_format = formatter.format.with_parser("hermes")
            policy.offer(self._schemas)
        while True:
            calls = chat_format.calls_in(formatter.read(await chat.reply()).to_parse, self._schemas)
            if not calls or len(chat.replies) == settings.max_turns or time.monotonic() > deadline:
                return
            outputs = await tasks.all_of(map(self._run, calls))
            if knows_tools:
                for call, output in zip(calls, outputs, strict=True):
                    chat.add(output, role="tool", name=call.name)
            else:
                chat.add("\n".join(f"<tool_response>{output}</tool_response>" for output in outputs))
            if chat.room < 1 or time.monotonic() > deadline:
                return

    async def _run(self, call: ToolCall) -> str:
        """Runs a tool. If it fails, the error text is returned as its output, for the policy to learn from."""
        seconds = self._settings.tool_timeout
        try:
            output: str = await self._workers.call("run", call.name, call.arguments, seconds=seconds)
        except WorkerLost:
            return f"Error: the tool crashed, or did not end within {seconds:g} s"
        return output[: self._settings.max_output_characters].encode(errors="replace").decode()

    def _with_instruction(self, prompt: str | Chat) -> str | Chat:
        """Describes the tools in the prompt, for a chat template that does not render them."""
        instruction = _INSTRUCTION.format(tools="\n".join(json.dumps(tool["function"]) for tool in self._schemas))
        if isinstance(prompt, str):
            return f"{instruction}\n\n{prompt}"
        if prompt[0]["role"] == "system":
            return [{"role": "system", "content": f"{prompt[0]['content']}\n\n{instruction}"}, *prompt[1:]]
        return [{"role": "system", "content": instruction}, *prompt]
