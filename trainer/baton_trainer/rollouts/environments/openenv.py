"""An OpenEnv server as an environment. Each sample is one episode in a session of its own.

The schema of the server's actions says how the policy moves: by a reply that fills one field, or by tool calls.
"""

import importlib.util
import json
import math
import re
from typing import Any

import httpx
from pydantic import Field, PositiveFloat, PositiveInt

from baton.model.chat_format import Chat
from baton_trainer.config import Arguments
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.rollouts.environments.tool_chat import ToolChat
from baton_trainer.types import Task

Json = dict[str, Any]


class _Settings(Arguments):
    """The arguments of the `openenv` environment."""

    url: str
    # The server gets the `action` dict below, with the policy's reply added under the key `action_field`. Unset, that
    # is `message` or else the only field left.
    action_field: str | None = None
    action: Json = Field(default_factory=dict)
    # The policy sees this field of the observation, or by default all of it as JSON.
    observation_field: str | None = None
    # The server's `reset` gets these columns of the row as keyword arguments.
    reset_columns: list[str] = Field(default_factory=list)
    max_turns: PositiveInt = 16
    step_timeout: PositiveFloat = 60


class _MalformedMove(Exception):
    """The policy's reply is no action that the server takes."""


class OpenEnv:
    """The environment in which the policy acts on an OpenEnv server, which gives the reward."""

    def __init__(self, **arguments: Any) -> None:
        self._settings = _Settings.of(arguments)
        if importlib.util.find_spec("openenv") is None:
            raise ValueError("openenv is not installed; it comes with Baton's extra of that name")
        from openenv.core.generic_client import GenericEnvClient

        self._client_class = GenericEnvClient
        self._action_schema: Json | None = None

    async def __call__(self, task: Task, policy: Policy) -> dict[str, float]:
        """A malformed move ends the episode with the worst reward, or it could be a way out of a losing game."""
        settings = self._settings
        self._action_schema = self._action_schema or await self._read_action_schema()
        # The samples of a group are compared with each other, so they must all play the same episode.
        keywords = {"seed": task.row_number} | {name: task.row[name] for name in settings.reset_columns}
        async with self._client_class(settings.url, message_timeout_s=settings.step_timeout) as session:
            episode = _Episode(settings, self._action_schema, session, task, policy)
            try:
                return {"overall": await episode.play(await session.reset(**keywords)), "malformed": 0}
            except _MalformedMove:
                return {"overall": -math.inf, "malformed": 1}

    async def _read_action_schema(self) -> Json:
        url = httpx.URL(re.sub(r"^ws", "http", self._settings.url).rstrip("/") + "/schema")
        is_local = url.host in ("localhost", "127.0.0.1", "::1")
        async with httpx.AsyncClient(timeout=self._settings.step_timeout, trust_env=not is_local) as client:
            response = await client.get(url, follow_redirects=True)
        schema: Json = response.raise_for_status().json()["action"]
        return schema


class _Episode:
    """One session with the server."""

    def __init__(self, settings: _Settings, schema: Json, session: Any, task: Task, policy: Policy) -> None:
        self._settings = settings
        self._schema = schema
        self._session = session
        self._task = task
        self._policy = policy
        self._total = 0.0
        # These are the fields of an action that the policy has to fill.
        given = {"metadata", *settings.action}
        self._fields = {name: field for name, field in schema.get("properties", {}).items() if name not in given}

    async def play(self, start: Any) -> float:
        field = self._reply_field()
        if field is not None:
            await self._play_by_replies(_followed_by(self._task.prompt, self._shown(start)), field)
        else:
            await self._play_by_calls(start)
        return self._total

    def _reply_field(self) -> str | None:
        """Returns None if an action takes more than one field, or is a call of one of the server's tools."""
        named = self._settings.action_field
        if named is not None and named not in self._fields:
            raise ValueError(f"action_field: the server's actions have {', '.join(self._fields)}, not {named!r}")
        if named is not None or "message" in self._fields:
            return named or "message"
        needed = [name for name in self._fields if name in self._schema.get("required", ())] or list(self._fields)
        return needed[0] if len(needed) == 1 and "tool_name" not in self._fields else None

    async def _play_by_replies(self, opening: str | Chat, field: str) -> None:
        formatter = self._policy.formatter
        chat = self._policy.chat(opening, images=self._task.images)
        while True:
            _, move = formatter.format.split(formatter.read(await chat.reply()).to_parse)
            result = await self._step({field: move if self._takes_text(field) else _json_value(move)})
            if result.done or len(chat.replies) == self._settings.max_turns:
                return
            chat.add(self._shown(result))
            if chat.room < 1:
                return

    async def _play_by_calls(self, start: Any) -> None:
        has_own_tools = "tool_name" in self._fields
        tools = await self._listed_tools() if has_own_tools else [self._action_as_tool()]
        schemas = [{"type": "function", "function": tool} for tool in tools]
        opening = self._shown(start) if start.observation and not has_own_tools else ""
        chat = ToolChat(self._policy, self._task, schemas, _followed_by(self._task.prompt, opening))
        while True:
            calls = await chat.next_calls()
            # With the server's own tools, a reply without a call may be the answer that the work led to.
            if not calls and has_own_tools and chat.turns > 1:
                return
            if not calls:
                raise _MalformedMove
            outputs = []
            for call in calls:
                own_call = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
                result = await self._step(own_call if has_own_tools else call.arguments)
                if result.done:
                    return
                outputs.append(self._shown(result))
            chat.add_results(calls, outputs)
            if chat.turns == self._settings.max_turns or chat.is_full:
                return

    async def _listed_tools(self) -> list[Json]:
        listed = await self._session.step({"type": "list_tools"})
        return [
            {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
            for tool in listed.observation["tools"]
        ]

    def _action_as_tool(self) -> Json:
        required = [name for name in self._schema.get("required", ()) if name in self._fields]
        parameters = {"type": "object", "properties": self._fields, "required": required}
        if "$defs" in self._schema:
            parameters["$defs"] = self._schema["$defs"]
        return {
            "name": "act",
            "description": self._schema.get("description", "Makes a move."),
            "parameters": parameters,
        }

    def _takes_text(self, field: str) -> bool:
        schema = self._fields[field]
        options = [schema, *schema.get("anyOf", ())]
        definitions = self._schema.get("$defs", {})
        options += [definitions.get(option.get("$ref", "").rpartition("/")[2], {}) for option in options]
        types = {option["type"] for option in options if "type" in option}
        return "string" in types or not types

    async def _step(self, move: Json) -> Any:
        try:
            result = await self._session.step(move | self._settings.action)
        except RuntimeError as error:  # OpenEnv's client puts the server's code into the message.
            if "VALIDATION_ERROR" in str(error):
                raise _MalformedMove from None
            # An illegal move and a fault of the server look alike, so this is both penalized and counted as a failure.
            if "EXECUTION_ERROR" in str(error):
                self._policy.note_ran_out()
            raise
        self._total += result.reward or 0
        return result

    def _shown(self, result: Any) -> str:
        observation = result.observation
        name = self._settings.observation_field
        if name is not None and name not in observation:
            raise ValueError(f"observation_field: the observation has {', '.join(observation)}, not {name!r}")
        shown = observation if name is None else observation[name]
        return shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)


def _json_value(move: str) -> Any:
    try:
        value = json.loads(move)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        raise _MalformedMove from None
    return value


def _followed_by(prompt: Any, text: str) -> Any:
    if not text:
        return prompt
    if isinstance(prompt, str):
        return f"{prompt}\n\n{text}"
    if prompt[-1]["role"] != "user":
        return [*prompt, {"role": "user", "content": text}]
    return [*prompt[:-1], {**prompt[-1], "content": f"{prompt[-1]['content']}\n\n{text}"}]
