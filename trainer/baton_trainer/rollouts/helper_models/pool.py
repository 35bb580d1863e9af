"""The replicas of one model, and the items that wait for them.

A free replica takes a batch: first the items that must stay with it, then its share of the rest. One that dies or
hangs is replaced, and its items get one more try, each alone.
"""

import asyncio
import itertools
import logging
import math
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton import tasks
from baton.cluster.group import WorkerFailure, WorkerGroup
from baton_trainer.config import HelperModelConfig

log = logging.getLogger(__name__)

_GATHERING_SECONDS = 0.005  # The samples of a group end at nearly the same moment.


@dataclass(frozen=True)
class _Question:
    item: bytes
    answer: "asyncio.Future[Any]"


class ModelPool:
    def __init__(self, name: str, config: HelperModelConfig, start_replica: Callable[[int], WorkerGroup]) -> None:
        self._name = name
        self._config = config
        self._start_replica = start_replica
        self._replicas = [start_replica(index) for index in range(config.replicas)]
        self._own = [deque[_Question]() for _ in self._replicas]
        self._shared: deque[_Question] = deque()
        self._room = asyncio.Semaphore(config.queue)
        self._changed = tasks.Signal()
        self._homes = itertools.cycle(range(config.replicas))
        self._free = 0

    async def ready(self) -> None:
        await tasks.all_of(replica.ready for replica in self._replicas)

    async def serve(self) -> None:
        """Runs until cancelled, or until a replica cannot be started again."""
        await tasks.all_of(self._serve(index) for index in range(len(self._replicas)))

    def next_home(self) -> int:
        return next(self._homes)

    async def ask(self, item: Any, home: int | None) -> Any:
        """Items and results travel pickled one by one, so that one which cannot fails alone."""
        async with self._room:
            question = _Question(pickle.dumps(item), asyncio.get_running_loop().create_future())
            (self._shared if home is None else self._own[home]).append(question)
            self._changed.notify()
            return pickle.loads(await question.answer)

    async def _serve(self, index: int) -> None:
        own, size = self._own[index], self._config.batch_size
        while True:
            self._free += 1
            await self._changed.until(lambda: own or self._shared, None)
            await asyncio.sleep(_GATHERING_SECONDS)
            batch = [own.popleft() for _ in range(min(size, len(own)))]
            share = min(size - len(batch), math.ceil(len(self._shared) / self._free))
            batch += [self._shared.popleft() for _ in range(share)]
            self._free -= 1
            if await self._run(index, batch):
                for question in batch:
                    if failure := await self._run(index, [question]):
                        self._settle(question, None, failure)

    async def _run(self, index: int, batch: list[_Question]) -> str | None:
        """Returns the cause if the replica was lost."""
        if not (wanted := [question for question in batch if not question.answer.done()]):
            return None
        try:
            items = [question.item for question in wanted]
            outcomes = await self._replicas[index].on_first("run", items, seconds=self._config.timeout)
        except WorkerFailure as failure:
            log.warning("starting a replica again: %s", failure)
            self._replicas[index].kill()
            self._replicas[index] = self._start_replica(index)
            await self._replicas[index].ready
            return str(failure)
        for question, outcome in zip(wanted, outcomes, strict=True):
            self._settle(question, *outcome)
        return None

    def _settle(self, question: _Question, result: Any, failure: str | None) -> None:
        if question.answer.done():
            return
        if failure is None:
            question.answer.set_result(result)
        else:
            question.answer.set_exception(RuntimeError(f"model {self._name}: {failure}"))
