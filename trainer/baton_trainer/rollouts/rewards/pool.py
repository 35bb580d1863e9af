"""The pool of reward workers. A worker that hangs or exits is replaced, and its responses get no score."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Collection, Sequence

from baton.errors import BatonError
from baton.runtime.workers import WorkerLost, WorkerPool, WorkerProcess, WorkerRaised
from baton_trainer.config import DatasetConfig
from baton_trainer.rollouts.rewards.conventions import Case
from baton_trainer.types import Score

log = logging.getLogger(__name__)

# The run ends when the reward function fails on every response of this many groups in a row.
MAX_FAILED_GROUPS = 5
# The run ends after this many failed `policy.score` calls in a row. One bad prompt may cause dozens.
MAX_FAILED_CALLS = 500
# The pool waits this long past the reward timeout, so that a worker can report an async function's timeout itself.
_GRACE_SECONDS = 1


class RewardPool:
    def __init__(self, dataset: DatasetConfig, columns: Collection[str]) -> None:
        self.progress = {"step": 0, "total_steps": 0}
        self._config = config = dataset.reward
        self._name = ", ".join(config.functions)
        worker = functools.partial(WorkerProcess, "baton_trainer.rollouts.rewards.worker:RewardWorker")
        self._workers = WorkerPool(worker, config.workers, dataset, columns)
        self._takes_groups = False
        self._failed_groups = self._failed_calls = 0

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, dataset: DatasetConfig, columns: Collection[str] = ()) -> AsyncIterator["RewardPool"]:
        """Raises ValueError if a function cannot be loaded, or needs a column that the data does not have."""
        pool, config = cls(dataset, columns), dataset.reward
        # With a custom environment, the default `math` reward is loaded only on first use, as it may never be called.
        needed = config.functions and (dataset.environment.always_uses_reward or config.function != "math")
        with contextlib.closing(pool._workers):
            try:
                pool._takes_groups = await pool._workers.start_one() if needed else False
            except ValueError as error:
                raise ValueError(f"reward.function: {error}") from None
            yield pool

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
        cases, seconds = [each | self.progress for each in cases], self._config.timeout + _GRACE_SECONDS
        try:
            return list(await self._workers.call("score", cases, seconds=seconds))
        except (WorkerLost, WorkerRaised) as error:
            return [Score(None, failure=f"its worker {error}")] * len(cases)


class RewardBroken(BatonError):
    def __init__(self, function: str, how_many: str, failure: str) -> None:
        cause = failure.strip().splitlines()[-1]
        super().__init__(f"reward {function} failed on {how_many} in a row: {cause}")
        self.add_note(failure.rstrip())
