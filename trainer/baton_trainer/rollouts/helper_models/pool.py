"""The replicas of one helper model, and their request queues.

A free replica takes a batch: first the items pinned to it, then its share of the common queue. A replica that dies or
hangs is replaced, and its items are retried once, one by one.
"""

import asyncio
import contextlib
import functools
import inspect
import itertools
import logging
import math
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton.cluster.group import WorkerFailure, WorkerGroup
from baton.errors import one_line
from baton.runtime import tasks
from baton.runtime.user_code import load_function
from baton.runtime.workers import WorkerLost, WorkerPool
from baton_trainer.config import HelperModelConfig

log = logging.getLogger(__name__)

_BATCHING_SECONDS = 0.005  # A group's samples end almost together, so a short wait puts them in one batch.


@dataclass(frozen=True)
class _Request:
    """One pickled item in a queue, and the future on which its caller waits."""

    item: bytes
    answer: "asyncio.Future[Any]"


class _RayWorker:
    """One replica's Ray worker, in the form that `WorkerPool` calls and kills."""

    def __init__(self, start: Callable[[int], WorkerGroup], index: int) -> None:
        self._group = start(index)
        self.kill = self._group.kill

    def call(self, method: str, *args: Any, timeout: float) -> Any:
        try:
            return self._group.on_first(method, *args, seconds=timeout).result()
        except WorkerFailure as failure:
            raise WorkerLost(str(failure)) from failure


class ModelPool:
    """Queues the calls to one helper model, and hands them to its replicas in batches."""

    def __init__(self, name: str, config: HelperModelConfig, start_replica: Callable[[int], WorkerGroup]) -> None:
        self._name = name
        self._config = config
        starts = [functools.partial(_RayWorker, start_replica, index) for index in range(config.replicas)]
        self._replicas = [WorkerPool(start, 1, name, config) for start in starts]
        self._own = [deque[_Request]() for _ in self._replicas]
        self._shared: deque[_Request] = deque()
        self._slots = asyncio.Semaphore(config.queue)
        self._changed = tasks.Signal()
        self._homes = itertools.cycle(range(config.replicas))
        self._free = 0

    async def ready(self) -> None:
        await tasks.all_of(replica.start_one() for replica in self._replicas)

    async def serve(self) -> None:
        """Feeds queued inputs to the helper model's replicas, until cancelled or until one fails to restart."""
        with contextlib.ExitStack() as exits:
            for replica in self._replicas:
                exits.callback(replica.close)
            await tasks.all_of(self._serve(index) for index in range(len(self._replicas)))

    def next_sticky_replica(self) -> int:
        return next(self._homes)

    async def ask(self, item: Any, home: int | None) -> Any:
        """Returns the helper model's result for `item`, from the replica `home` if one is given.

        Items are pickled separately, so that an unpicklable one does not fail its batch.
        """
        async with self._slots:
            request = _Request(pickle.dumps(item), asyncio.get_running_loop().create_future())
            (self._shared if home is None else self._own[home]).append(request)
            self._changed.notify()
            return pickle.loads(await request.answer)

    async def _serve(self, index: int) -> None:
        own = self._own[index]
        size = self._config.batch_size
        while True:
            self._free += 1
            await self._changed.until(lambda: own or self._shared, None)
            await asyncio.sleep(_BATCHING_SECONDS)
            batch = [own.popleft() for _ in range(min(size, len(own)))]
            share = min(size - len(batch), math.ceil(len(self._shared) / self._free))
            batch += [self._shared.popleft() for _ in range(share)]
            self._free -= 1
            if await self._run(index, batch):
                for request in batch:
                    failure = await self._run(index, [request])
                    if failure:
                        self._resolve(request, None, failure)

    async def _run(self, index: int, batch: list[_Request]) -> str | None:
        """Runs a batch on one replica of the model. Returns an error message if that replica died or hung."""
        wanted = [request for request in batch if not request.answer.done()]
        if not wanted:
            return None
        try:
            items = [request.item for request in wanted]
            outcomes = await self._replicas[index].call("run", items, seconds=self._config.timeout)
        except WorkerLost as failure:
            log.warning("starting a replica again: %s", failure)
            return str(failure)
        for request, outcome in zip(wanted, outcomes, strict=True):
            self._resolve(request, *outcome)
        return None

    def _resolve(self, request: _Request, result: Any, failure: str | None) -> None:
        if request.answer.done():
            return
        if failure is None:
            request.answer.set_result(result)
        else:
            request.answer.set_exception(RuntimeError(f"model {self._name}: {failure}"))


_BUILT_IN = {"classifier": "Classifier", "judge": "Judge", "reference": "Reference"}


def find_model(name: str, config: HelperModelConfig) -> Callable[..., Any]:
    """Returns the model's class, checked against its arguments. No weights are loaded."""
    built_in = _BUILT_IN.get(config.function)
    found = load_function(f"{__package__}.built_in:{built_in}" if built_in else config.function)
    try:
        inspect.signature(found).bind(**config.arguments)
    except TypeError as error:
        raise ValueError(f"models.{name}.arguments: {error}") from None
    return found


class ModelWorker:
    """Holds a helper model inside a replica's process, and runs batches on it."""

    def load(self, name: str, config: HelperModelConfig) -> None:
        self._model = find_model(name, config)(**config.arguments)

    def run(self, items: list[bytes]) -> list[tuple[bytes | None, str | None]]:
        """Returns (result, error) for each item. A failed batch is retried item by item."""
        try:
            results = self._model([pickle.loads(item) for item in items])
            results = results.tolist() if hasattr(results, "tolist") else list(results)
            if len(results) != len(items):
                raise ValueError(f"it returned {len(results)} results for {len(items)} items")
            return [(pickle.dumps(result), None) for result in results]
        except Exception as error:
            failure = one_line(error)
        return [self.run([item])[0] for item in items] if len(items) > 1 else [(None, failure)]
