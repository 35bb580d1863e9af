"""The adapter that runs a verifiers environment. It imports nothing of Baton's, since its Python may not have that.

Its arguments are a listening socket's descriptor and the environment's config. A request lists tasks, or plays one.
"""

import asyncio
import contextlib
import itertools
import json
import os
import socket
import sys
from typing import Any

_MAX_TASKS = 1_000_000


class Adapter:
    """Holds the environment, and the tasks that it has loaded so far."""

    def __init__(self, settings: dict[str, Any]) -> None:
        try:
            from verifiers.v1.configs.agent import agent_config_fields
            from verifiers.v1.utils.loaders import load_environment, resolve_env_config
        except ImportError as error:
            raise ValueError(f"{sys.executable} needs verifiers 0.4 ({error})") from None
        config = resolve_env_config(settings)
        agents = agent_config_fields(config)
        of_policy = [name for name, agent in agents.items() if agent.client is None]
        if len(of_policy) != 1:
            raise ValueError(f"exactly one agent must be without a `client` of its own, not {of_policy}")
        [self._role] = of_policy
        for name in agents:
            if "runtime" not in (settings.get(name) or {}):
                settings = settings | {name: (settings.get(name) or {}) | {"runtime": _local_runtime(config, name)}}
        self.environment = load_environment(resolve_env_config(settings))
        self._unread = iter(self.environment.taskset)
        self._tasks: list[Any] = []

    def rows(self, start: int, stop: int | None) -> list[dict[str, Any]]:
        if stop is None and not self.environment.taskset.bounded:
            raise ValueError("the task set has no end; name a range of it, such as `environment:0-10000`")
        self._load(stop or _MAX_TASKS)
        return [
            {"prompt": task.data.prompt_text or task.data.name or task.key, "task_index": index, "task_key": task.key}
            for index, task in enumerate(self._tasks[start:stop], start)
        ]

    async def play(self, index: int, base_url: str) -> dict[str, float]:
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig
        from verifiers.v1.types import SamplingConfig

        self._load(index + 1)
        client = EvalClientConfig(base_url=base_url, api_key_var="BATON_RECORDER_HAS_NO_KEY")
        context = ModelContext(client=client, model="policy", sampling=SamplingConfig())
        episode = await self.environment.run_episode(self._tasks[index], context)
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        traces = [trace for trace in episode.traces if trace.agent.name == self._role]
        if len(traces) != 1:
            raise ValueError(f"the policy played {len(traces)} times in one episode, and only one can be trained")
        [trace] = traces
        parts = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        return {**trace.metrics, **parts, "overall": trace.reward}

    def _load(self, count: int) -> None:
        self._tasks += itertools.islice(self._unread, max(count - len(self._tasks), 0))


def _local_runtime(config: Any, agent: str) -> dict[str, str]:
    """verifiers' own default is a paid service. A model's code gets a container, and a plain chat needs none."""
    from verifiers.v1.utils.loaders import harness_class, task_type

    harness = harness_class(config.agent_harnesses()[agent].id)
    is_harmless = not (harness.EXECUTES_CODE or harness.NEEDS_CONTAINER or task_type(config.taskset.id).NEEDS_CONTAINER)
    return {"type": "subprocess" if is_harmless else "docker"}


async def _answer(adapter: Adapter | Exception, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async def result(request: dict[str, Any]) -> Any:
        if isinstance(adapter, Exception):
            raise adapter
        return await adapter.play(**request) if "index" in request else adapter.rows(**request)

    with contextlib.closing(writer):
        work = asyncio.create_task(result(json.loads(await reader.readline())))
        hang_up = asyncio.create_task(reader.read())
        await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        hang_up.cancel()
        if work.cancel():
            await asyncio.wait([work])
            return
        error = work.exception()
        answer = {"error": f"{type(error).__name__}: {error}"} if error else {"result": work.result()}
        writer.write(json.dumps(answer).encode() + b"\n")


async def main(listener: socket.socket, settings: dict[str, Any]) -> None:
    listener.set_inheritable(False)
    run_has_ended = asyncio.Event()
    asyncio.get_running_loop().add_reader(os.dup(0), run_has_ended.set)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    async with contextlib.AsyncExitStack() as exits:
        adapter: Adapter | Exception
        try:
            adapter = Adapter(settings)
            await exits.enter_async_context(adapter.environment.serving())
        except Exception as error:
            adapter = error
        await asyncio.start_unix_server(lambda *streams: _answer(adapter, *streams), sock=listener, backlog=4096)
        await run_has_ended.wait()


if __name__ == "__main__":
    asyncio.run(main(socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2])))
