"""What runs in the worker process of a tool. It imports little, since a run starts several."""

import asyncio
import inspect
import json
from collections.abc import Awaitable, Sequence
from typing import Any

from pydantic import validate_call

from baton.runtime.user_code import ending_forks, load_function


class ToolWorker:
    """Checks a call's arguments and runs the user's tool, inside a worker process."""

    def load(self, references: Sequence[str]) -> None:
        self._functions = {tool.__name__: validate_call(tool) for tool in map(load_function, references)}
        self._runner = asyncio.Runner()  # The loop is reused, so that a tool can keep an async client.

    def run(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            with ending_forks():
                result = self._functions[name](**arguments)
            if inspect.iscoroutine(result):
                result = self._runner.run(_awaited(result))
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:
            return f"{type(error).__name__}: {error}"


async def _awaited(call: Awaitable[Any]) -> Any:
    """A forked child must end before it is back in the event loop, whose descriptors it shares with the worker."""
    with ending_forks():
        return await call
