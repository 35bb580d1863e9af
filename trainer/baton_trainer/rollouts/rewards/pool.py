"""Reward workers. One that hangs or exits is replaced, and its cases go without a score."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from baton.errors import BatonError
from baton.process.worker import WorkerLost, WorkerProcess, WorkerRaised
from baton.timeouts import timeouts
from baton_trainer.config import DatasetConfig
from baton_trainer.rollouts.rewards.conventions import Case
from baton_trainer.types import Score

log = logging.getLogger(__name__)

# The function counts as broken when this many groups in a row fail on every case.
MAX_FAILED_GROUPS = 5
# Or this many single calls of environments. One sample may make dozens on a prompt that the function cannot take.
MAX_FAILED_CALLS = 500
# An async function is timed inside its worker, which needs a moment to say so.
_GRACE_SECONDS = 1


class RewardPool:
    def __init__(self, dataset: DatasetConfig, columns: Collection[str]) -> None:
        self.progress = {"step": 0, "total_steps": 0}  # Every case gets these.
        self._config = config = dataset.reward
        self._settings, self._name = (dataset, columns), ", ".join(config.functions)
        self._workers: set[WorkerProcess] = set()
        self._idle: asyncio.Queue[WorkerProcess | None] = asyncio.Queue()  # None is room for a new one.
        self._threads = ThreadPoolExecutor(config.workers, "reward")  # Each waits for one worker's answer.
        self._takes_groups = False
        self._failed_groups = self._failed_calls = 0

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, dataset: DatasetConfig, columns: Collection[str] = ()) -> AsyncIterator["RewardPool"]:
        """Raises ValueError if a function cannot be loaded, or needs a column that the data does not have."""
        pool, config = cls(dataset, columns), dataset.reward
        # The default reward may never be called by an environment that scores its own samples.
        needed = config.functions and (dataset.environment.always_uses_reward or config.function != "math")
        try:
            for worker in [await pool._start_worker() if needed else None, *[None] * (config.workers - 1)]:
                pool._idle.put_nowait(worker)
            yield pool
        finally:
            for worker in pool._workers:
                worker.kill()
            pool._threads.shutdown(wait=False, cancel_futures=True)

    async def score(self, group: Sequence[Case]) -> list[Score]:
        calls = [list(group)] if self._takes_groups else [[case] for case in group]
        scores = [score for part in await asyncio.gather(*map(self._call, calls)) for score in part]
        self._failed_groups = self._failed_groups + 1 if all(score.failure for score in scores) else 0
        if self._failed_groups >= MAX_FAILED_GROUPS:
            raise RewardBroken(self._name, f"{MAX_FAILED_GROUPS} groups", scores[-1].failure or "")
        return scores

    async def score_one(self, case: Case) -> Score:
        [score] = await self._call([case])
        self._failed_calls = self._failed_calls + 1 if score.failure else 0
        if self._failed_calls == 1:
            log.warning("reward %s failed:\n%s", self._name, score.failure)
        if self._failed_calls >= MAX_FAILED_CALLS:
            raise RewardBroken(self._name, f"{MAX_FAILED_CALLS} calls", score.failure or "")
        return score

    async def _call(self, cases: list[Case]) -> list[Score]:
        if not self._config.functions:
            return [Score(0.0)] * len(cases)
        worker, finished = await self._idle.get(), False
        try:
            worker = worker or await self._start_worker()
            seconds = self._config.timeout + _GRACE_SECONDS
            scores: list[Score] = await self._ask(worker, seconds, "score", [each | self.progress for each in cases])
            finished = True
            return scores
        except (WorkerLost, WorkerRaised) as error:
            return [Score(None, failure=f"its worker {error}")] * len(cases)
        finally:
            if worker and not finished:
                worker.kill()
                self._workers.discard(worker)
            self._idle.put_nowait(worker if finished else None)

    async def _start_worker(self) -> WorkerProcess:
        worker = WorkerProcess("baton_trainer.rollouts.rewards.worker:RewardWorker")
        self._workers.add(worker)
        try:
            self._takes_groups = await self._ask(worker, timeouts().startup, "load", *self._settings)
        except (WorkerLost, WorkerRaised) as error:
            raise ValueError(f"reward.function: {error}") from None
        return worker

    async def _ask(self, worker: WorkerProcess, seconds: float, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self._threads.submit(worker.call, method, *arguments, timeout=seconds))


class RewardBroken(BatonError):
    def __init__(self, function: str, how_many: str, failure: str) -> None:
        cause = failure.strip().splitlines()[-1]
        super().__init__(f"reward {function} failed on {how_many} in a row: {cause}")
        self.add_note(failure.rstrip())
