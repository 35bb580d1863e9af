"""Tools run in worker processes, since their input comes from a model: one that hangs or exits is replaced."""

import asyncio
import inspect
import json
import os
import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import validate_call

from baton.process.worker import WorkerLost, WorkerProcess
from baton.timeouts import timeouts
from baton.user_code import load_function


class ToolWorker:
    def load(self, references: Sequence[str]) -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        self._functions = {each.__name__: validate_call(each) for each in map(load_function, references)}
        self._runner = asyncio.Runner()  # One loop for good, so that a tool's client can be kept.

    def run(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            result = self._functions[name](**arguments)
            result = self._runner.run(result) if inspect.iscoroutine(result) else result
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        except Exception as error:
            return f"{type(error).__name__}: {error}"


class ToolWorkers:
    """Any thread's event loop may call. Workers start when they are first needed, and end with this process."""

    def __init__(self, references: Sequence[str], count: int, seconds: float) -> None:
        self._references = references
        self._seconds = seconds
        self._idle: queue.LifoQueue[WorkerProcess | None] = queue.LifoQueue()  # None is room for a new one.
        for _ in range(count):
            self._idle.put(None)
        self._threads = ThreadPoolExecutor(count, "tool")  # Each waits for one worker's answer.

    async def run(self, name: str, arguments: dict[str, Any]) -> str:
        """A tool's failure is its output, so that the policy can learn from it."""
        return await asyncio.wrap_future(self._threads.submit(self._call, name, arguments))

    def _call(self, name: str, arguments: dict[str, Any]) -> str:
        worker, fit = self._idle.get_nowait(), False  # There are as many entries as threads.
        try:
            if worker is None:
                worker = WorkerProcess(f"{__name__}:ToolWorker")
                worker.call("load", self._references, timeout=timeouts().startup)
            try:
                output: str = worker.call("run", name, arguments, timeout=self._seconds)
            except WorkerLost:
                return f"Error: the tool crashed, or did not end within {self._seconds:g} s"
            fit = True
            return output.encode(errors="replace").decode()
        finally:
            if worker and not fit:
                worker.kill()
            self._idle.put(worker if fit else None)
