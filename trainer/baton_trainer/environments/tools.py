"""Several turns with tools. The policy's last reply is scored; what the tools said is masked from the loss."""

import asyncio
import inspect
import json
import time
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt, validate_call
from transformers.utils import get_json_schema

from baton.prompts import Chat
from baton.tool_calls import ToolCall
from baton.user_code import load_function
from baton_trainer.data.tasks import Task
from baton_trainer.environments.isolation import Failure, isolated
from baton_trainer.environments.policy import Policy
from baton_trainer.section import Arguments

_INSTRUCTION = (
    "You can use these tools:\n{tools}\n"
    'To use one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call> and wait for the result.'
)


class _Settings(Arguments):
    tools: list[str] = Field(min_length=1)
    max_turns: PositiveInt = 8
    # After this long no new turn begins, and the last reply is scored as it is.
    max_seconds: PositiveFloat = 600
    tool_timeout: PositiveFloat = 60
    max_output_characters: PositiveInt = 4000


class Tools:
    def __init__(self, **arguments: Any) -> None:
        self._settings = _Settings.of(arguments)
        functions = [load_function(reference) for reference in self._settings.tools]
        self._schemas = [get_json_schema(function) for function in functions]  # From type hints and docstrings.
        self._functions = {function.__name__: validate_call(function) for function in functions}

    async def __call__(self, task: Task, policy: Policy) -> None:
        settings, deadline = self._settings, time.monotonic() + self._settings.max_seconds
        if policy._backstage.prompting.shows(self._schemas):
            chat = policy.chat(tools=self._schemas)
        else:
            chat = policy.chat(self._with_instruction(task.prompt), images=task.images)
        while True:
            reply = await chat.reply()
            _, calls = policy._backstage.tool_parser.split(reply.text, self._schemas)
            if not calls or len(chat.replies) == settings.max_turns or time.monotonic() > deadline:
                return
            for call, output in zip(calls, await asyncio.gather(*map(self._run, calls)), strict=True):
                chat.add(output[: settings.max_output_characters], role="tool", name=call.name)
            if chat.room < 1 or time.monotonic() > deadline:
                return

    async def _run(self, call: ToolCall) -> str:
        """A tool's failure is its output, so that the policy can learn from it."""

        async def run() -> str:
            try:
                result = self._functions[call.name](**call.arguments)
                result = await result if inspect.isawaitable(result) else result
            except Exception as error:
                return f"{type(error).__name__}: {error}"
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)

        try:
            output = await isolated(run, self._settings.tool_timeout)
        except Failure as failure:
            output = failure.last_line
        return output.encode(errors="replace").decode()

    def _with_instruction(self, prompt: str | Chat) -> str | Chat:
        """For a model whose template knows no tools."""
        instruction = _INSTRUCTION.format(tools="\n".join(json.dumps(each["function"]) for each in self._schemas))
        if isinstance(prompt, str):
            return f"{instruction}\n\n{prompt}"
        if prompt[0]["role"] == "system":
            return [{"role": "system", "content": f"{prompt[0]['content']}\n\n{instruction}"}, *prompt[1:]]
        return [{"role": "system", "content": instruction}, *prompt]
