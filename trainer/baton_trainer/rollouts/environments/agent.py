"""Runs a user's agent program unchanged, with a process, a folder and an API base URL for each episode."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from baton.runtime.user_code import split_reference
from baton_trainer.data.tables import column, has_column
from baton_trainer.data.tasks import Tasks
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.rollouts.environments.recorder import recording
from baton_trainer.rollouts.environments.unconfined import Unconfined
from baton_trainer.rollouts.environments.workspace import COLUMNS, Workspace, WorkspaceSettings, check_workspaces
from baton_trainer.rollouts.sandboxes.base import FOLDER, Sandbox
from baton_trainer.types import Task, question_of

_ERROR_CHARACTERS = 4000
_NO_LIMIT_SECONDS = 1e6  # The episode's own timeout ends the agent.
_CALLER = Path(__file__).with_name("agent_process.py")
_CLIENT_VARIABLES = {
    **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "unused"),
    # Tracing would send every prompt to OpenAI or LangSmith. LangChain has four variables that enable it.
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    **{f"{maker}_TRACING{suffix}": "false" for maker in ("LANGSMITH", "LANGCHAIN") for suffix in ("", "_V2")},
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


class _Settings(WorkspaceSettings):
    """The arguments of the `agent` environment."""

    # The function takes the task's prompt and returns its result.
    function: str | None = None
    # The command reads the prompt from stdin, and gives its result by `channel`.
    command: list[str] | None = Field(default=None, min_length=1)
    result: Literal["answer", "reward", "folder"] = "answer"
    channel: Literal["stdout", "file"] = "stdout"
    sandbox: bool = False
    # The columns of its row that the agent gets. Unset, all of them outside a sandbox, and none inside.
    columns: list[str] | None = None
    env: dict[str, str] = Field(default_factory=dict)
    max_calls: PositiveInt = 100

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if (self.function is None) == (self.command is None):
            raise ValueError("give either function or command")
        if self.result == "folder" and not self.sandbox:
            raise ValueError("result: a folder is graded by running what the policy wrote, so set sandbox to true")
        return self


class Agent:
    """The environment in which a user's own program calls the policy through an API."""

    needs_reward = True
    offers_tools = True

    def __init__(self, **arguments: Any) -> None:
        self._settings = settings = _Settings.of(arguments)
        self.needs_reward = settings.result == "answer"
        self.needs_sandbox = settings.sandbox
        self.columns = [*(settings.columns or ()), *(COLUMNS if settings.sandbox else ())]
        self._command = settings.command or []
        if settings.function is not None:
            # The file is not imported here, since that could create an API client before its base URL is set.
            path, name = split_reference(settings.function)
            self._command = ["python", str(_CALLER), str(path.absolute()), name, settings.result]

    def check_rows(self, rows: Tasks) -> None:
        for count, part in ((rows.with_images, "images"), (rows.with_history, "earlier turns")):
            if count:
                raise ValueError(
                    f"environment.function: an agent gets only the text of a prompt's last message, and {count} rows "
                    f"of {rows.source} have {part}; change those rows, or write an environment of your own"
                )
        for name in self._settings.columns or ():
            if not has_column(rows[0].row, name):
                raise ValueError(f"environment.arguments.columns: {rows.source} has no column {name!r}")
        if self._settings.sandbox:
            check_workspaces(rows, are_graded=self._settings.result == "folder")

    async def __call__(self, task: Task, policy: Policy) -> Any:
        settings = self._settings
        if not settings.sandbox:
            async with Unconfined.opened() as place:
                command = [sys.executable, *self._command[1:]] if self._command[0] == "python" else self._command
                return await self._play(task, policy, place, command, place.folder, place.exchange)
        workspace = Workspace.of(task.row)
        async with policy.sandbox(**workspace.sandbox_arguments) as sandbox:
            await workspace.set_up(sandbox, settings)
            exchange = "/tmp/baton"
            command = [await _inside(word, sandbox, f"{exchange}/{at}") for at, word in enumerate(self._command)]
            command[0] = "python3" if command[0] == "python" else command[0]
            result = await self._play(task, policy, sandbox, command, FOLDER, exchange)
            return await workspace.graded(sandbox, settings) if settings.result == "folder" else result

    async def _play(
        self, task: Task, policy: Policy, place: Sandbox, command: list[str], folder: str, exchange: str
    ) -> Any:
        """`exchange` is the folder for the files that pass between the run and the agent."""
        settings = self._settings
        variables = _CLIENT_VARIABLES | settings.env
        variables["BATON_FOLDER"] = folder
        variables["BATON_ROW"] = f"{exchange}/row.json"
        variables["BATON_RESULT"] = f"{exchange}/result"
        await place.write(variables["BATON_ROW"], json.dumps(self._row_of(task), default=str))
        async with recording(policy, settings.max_calls) as address:
            base_url = replace(address, port=await place.forward(address.port)).url
            variables |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{base_url}/v1")
            variables["ANTHROPIC_BASE_URL"] = base_url
            done = await place.run(command, input=question_of(task.prompt), env=variables, timeout=_NO_LIMIT_SECONDS)
        if done.status:
            # Some programs print their errors to stdout.
            output = (done.stdout[-_ERROR_CHARACTERS:] + done.stderr)[-_ERROR_CHARACTERS:]
            raise RuntimeError(f"the agent exited with status {done.status}:\n{output}".rstrip())
        if settings.result == "folder":
            return None
        if settings.function is not None:
            return json.loads(await place.read(variables["BATON_RESULT"]))
        text = done.stdout
        if settings.channel == "file":
            text = (await place.read(variables["BATON_RESULT"])).decode(errors="replace")
        return text.strip() if settings.result == "answer" else _reward_in(text)

    def _row_of(self, task: Task) -> dict[str, Any]:
        """In a sandbox, the model's code can read all that the agent gets, and any column may hold an answer."""
        if self._settings.columns is None:
            return {} if self._settings.sandbox else task.row
        return {name: column(task.row, name) for name in self._settings.columns if has_column(task.row, name)}


async def _inside(word: str, sandbox: Sandbox, folder: str) -> str:
    """Copies a script that the command names into `folder`, unless the sandbox shows it. Its neighbours stay out."""
    path = Path(word)
    if not (path.is_absolute() and path.suffix in (".py", ".sh") and len(word) < 1024 and path.is_file()):
        return word
    if any(path.is_relative_to(mount) for mount in sandbox.config.mounts):
        return word
    copy = f"{folder}/{path.name}"
    await sandbox.write(copy, path.read_bytes())
    await sandbox.run(["chmod", "+x", copy])
    return copy


def _reward_in(text: str) -> Any:
    try:
        reward = json.loads(text)
    except ValueError:
        reward = None
    if not isinstance(reward, int | float | dict):
        raise ValueError(f"the agent's result must be a number, or a JSON object with `overall`, not {text[:200]!r}")
    return reward
