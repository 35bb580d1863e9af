"""Runs a user's agent program unchanged, with one process and one API base URL for each episode."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self

from pydantic import Field, PositiveInt, model_validator

from baton.runtime.access import environment_without_keys
from baton.runtime.user_code import split_reference
from baton_trainer.config import Arguments
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.rollouts.environments.recorder import recording
from baton_trainer.types import Task, question_of

_ERROR_CHARACTERS = 4000
_CLIENT_ENV = {
    **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused"),
    # Tracing would send every prompt to OpenAI or LangSmith. LangChain has four variables that enable it.
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    **{f"{maker}_TRACING{suffix}": "false" for maker in ("LANGSMITH", "LANGCHAIN") for suffix in ("", "_V2")},
}


class _Settings(Arguments):
    """The arguments of the `agent` environment."""

    # The function takes the task's prompt and returns the answer.
    function: str | None = None
    # The command reads the prompt from stdin and prints the answer.
    command: list[str] | None = Field(default=None, min_length=1)
    max_calls: PositiveInt = 100

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.function is None) == (self.command is None):
            raise ValueError("give either function or command")
        return self


class Agent:
    """The environment in which a user's own program calls the policy through an API."""

    def __init__(self, **arguments: Any) -> None:
        self._settings = settings = _Settings.of(arguments)
        if settings.function is not None:
            # This only checks that the agent's file exists. Importing it could create an API client before its base URL
            # is set.
            split_reference(settings.function)
        script = str(Path(__file__).with_name("agent_process.py"))
        self._command = settings.command or [sys.executable, "-P", script, settings.function or ""]
        if self._command[0] == "python":
            self._command = [sys.executable, *self._command[1:]]

    async def __call__(self, task: Task, policy: Policy) -> Any:
        prompt = question_of(task.prompt)
        async with recording(policy, self._settings.max_calls) as base_url:
            env = environment_without_keys()
            env |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{base_url}/v1") | _CLIENT_ENV
            env["ANTHROPIC_BASE_URL"] = base_url
            env["no_proxy"] = env["NO_PROXY"] = f"127.0.0.1,{env.get('no_proxy') or env.get('NO_PROXY', '')}"
            output = await _output_of(self._command, prompt, env)
        return json.loads(output) if self._settings.function else output.strip()


async def _output_of(command: list[str], text: str, env: dict[str, str]) -> str:
    """Runs the agent's command with `text` as its input, and returns its output.

    The output goes to files, since a pipe would stay open while any child of the agent runs.
    """
    with TemporaryFile() as prompt, TemporaryFile() as output, TemporaryFile() as errors:
        os.pwrite(prompt.fileno(), text.encode(), 0)
        process = await asyncio.create_subprocess_exec(
            *command, stdin=prompt, stdout=output, stderr=errors, env=env, start_new_session=True
        )
        try:
            status = await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
        file = errors if status else output
        file.seek(0)
        text = file.read().decode(errors="replace")
    if status:
        raise RuntimeError(f"the agent exited with status {status}:\n{text[-_ERROR_CHARACTERS:]}".rstrip())
    return text
