"""A conversation in which the policy may call tools."""

import json
from collections.abc import Sequence

from baton.model.chat_format import Chat, Tools
from baton.model.tool_calls import ToolCall
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.types import Task

_INSTRUCTION = (
    "You can use these tools:\n{tools}\n"
    'To use one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call> and wait for the result.'
)


class ToolChat:
    """If the chat template knows no tools, the prompt teaches the `hermes` form, and results come as the user's."""

    def __init__(self, policy: Policy, task: Task, schemas: Tools, prompt: str | Chat | None = None) -> None:
        """`prompt` takes the place of the task's."""
        self._formatter = policy.formatter
        self._schemas = schemas
        self._knows_tools = policy.formatter.shows_tools
        if self._knows_tools:
            self._chat = policy.chat(prompt, tools=schemas, images=task.images)
            self._format = policy.formatter.format
        else:
            self._chat = policy.chat(_with_instruction(prompt or task.prompt, schemas), images=task.images)
            self._format = policy.formatter.format.with_parser("hermes")
            policy.offer(schemas)

    @property
    def turns(self) -> int:
        return len(self._chat.replies)

    @property
    def is_full(self) -> bool:
        return self._chat.room < 1

    async def next_calls(self) -> list[ToolCall]:
        """Has the policy reply, and returns the calls in that reply."""
        reply = await self._chat.reply()
        return self._format.calls_in(self._formatter.read(reply).to_parse, self._schemas)

    def add_results(self, calls: Sequence[ToolCall], outputs: Sequence[str]) -> None:
        if not self._knows_tools:
            self._chat.add("\n".join(f"<tool_response>{output}</tool_response>" for output in outputs))
            return
        for call, output in zip(calls, outputs, strict=True):
            self._chat.add(output, role="tool", name=call.name)


def _with_instruction(prompt: str | Chat, schemas: Tools) -> str | Chat:
    instruction = _INSTRUCTION.format(tools="\n".join(json.dumps(tool["function"]) for tool in schemas))
    if isinstance(prompt, str):
        return f"{instruction}\n\n{prompt}"
    if prompt[0]["role"] == "system":
        return [{"role": "system", "content": f"{prompt[0]['content']}\n\n{instruction}"}, *prompt[1:]]
    return [{"role": "system", "content": instruction}, *prompt]
