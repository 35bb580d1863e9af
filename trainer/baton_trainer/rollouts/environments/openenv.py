"""An OpenEnv server as an environment. Each sample is one episode in a session of its own, and a turn is one step."""

import importlib.util
import json
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from baton_trainer.config import Arguments
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.types import Task


class _Settings(Arguments):
    """The arguments of the `openenv` environment."""

    url: str
    # The server gets the `action` dict below, with the policy's reply added under the key `action_field`.
    action_field: str = "message"
    action: dict[str, Any] = Field(default_factory=dict)
    # The policy sees this field of the observation, or by default all of it as JSON.
    observation_field: str | None = None
    # The server's `reset` gets these columns of the row as keyword arguments.
    reset_columns: list[str] = Field(default_factory=list)
    max_turns: PositiveInt = 16
    step_timeout: PositiveFloat = 60


class OpenEnv:
    """The environment in which each reply is an action on an OpenEnv server, which gives the reward."""

    def __init__(self, **arguments: Any) -> None:
        self._settings = _Settings.of(arguments)
        if importlib.util.find_spec("openenv") is None:
            raise ValueError("openenv is not installed; it comes with Baton's extra of that name")
        from openenv.core.generic_client import GenericEnvClient

        self._client_class = GenericEnvClient

    async def __call__(self, task: Task, policy: Policy) -> float:
        settings = self._settings
        total = 0.0
        # The samples of a group are compared with each other, so they must all play the same episode.
        keywords = {"seed": task.row_number} | {name: task.row[name] for name in settings.reset_columns}
        async with self._client_class(settings.url, message_timeout_s=settings.step_timeout) as session:
            opening = self._shown(await session.reset(**keywords))
            chat = policy.chat(_followed_by(task.prompt, opening), images=task.images)
            while True:
                _, move = policy.formatter.format.split(policy.formatter.read(await chat.reply()).to_parse)
                result = await session.step(settings.action | {settings.action_field: move})
                total += result.reward or 0
                if result.done or len(chat.replies) == settings.max_turns:
                    return total
                chat.add(self._shown(result))
                if chat.room < 1:
                    return total

    def _shown(self, result: Any) -> str:
        observation = result.observation
        name = self._settings.observation_field
        if name is not None and name not in observation:
            raise ValueError(f"observation_field: the observation has {', '.join(observation)}, not {name!r}")
        shown = observation if name is None else observation[name]
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _followed_by(prompt: Any, text: str) -> Any:
    if isinstance(prompt, str):
        return f"{prompt}\n\n{text}"
    if prompt[-1]["role"] != "user":
        return [*prompt, {"role": "user", "content": text}]
    return [*prompt[:-1], {**prompt[-1], "content": f"{prompt[-1]['content']}\n\n{text}"}]
