"""The pool of reward workers. A worker that hangs or exits is replaced, and its responses are marked as failed."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Collection, Sequence

from baton.errors import BatonError
from baton.runtime.access import environment_without_keys
from baton.runtime.workers import WorkerLost, WorkerPool, WorkerProcess, WorkerRaised, WorkerTimedOut
from baton_trainer.config import DatasetConfig, RewardConfig
from baton_trainer.rollouts.rewards.conventions import Case
from baton_trainer.rollouts.rewards.worker import Calling, OwnProcess
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener
from baton_trainer.types import Score

log = logging.getLogger(__name__)

# The run ends when the reward function fails on every response of this many groups in a row.
MAX_FAILED_GROUPS = 5
# The run ends after this many failed `policy.score` calls in a row. One bad prompt may cause dozens.
MAX_FAILED_CALLS = 500
# The pool waits this long past the reward timeout, so that a worker can report an async function's timeout itself.
_GRACE_SECONDS = 1
_CORES_FOR_A_GROUP = 8


class RewardPool:
    """Scores one dataset's responses with its reward functions, in worker processes."""

    def __init__(
        self, dataset: DatasetConfig, columns: Collection[str], sandboxes: SandboxOpener, in_process: bool = False
    ) -> None:
        self.progress = {"step": 0, "total_steps": 0}
        self.config = config = dataset.reward
        self._name = ", ".join(config.functions)
        sandboxes = sandboxes.lasting(config.timeout + _GRACE_SECONDS)
        self._workers: WorkerPool | OwnProcess
        if in_process:
            self._workers = OwnProcess(dataset, columns, sandboxes)
        else:
            self._workers = WorkerPool(_start_worker, _worker_count(config), dataset, columns, sandboxes)
        self._calling = Calling()
        self._failed_groups = self._failed_calls = 0

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls,
        dataset: DatasetConfig,
        columns: Collection[str] = (),
        sandboxes: SandboxOpener | None = None,
        scores_every_sample: bool = True,
        in_process: bool = False,
    ) -> AsyncIterator["RewardPool"]:
        """Raises ValueError if a function cannot be loaded, or needs a column that the data does not have."""
        pool = cls(dataset, columns, sandboxes or SandboxOpener(), in_process)
        config = dataset.reward
        # With a custom environment, the default `math` reward is loaded only on first use, as it may never be called.
        needed = config.functions and (scores_every_sample or config.function != "math")
        with contextlib.closing(pool._workers):
            try:
                pool._calling = await pool._workers.start_one() if needed else Calling()
            except ValueError as error:
                raise ValueError(f"reward.function: {error}") from None
            yield pool

    @property
    def needs_sandbox(self) -> bool:
        return self._calling.needs_sandbox

    async def score(self, group: Sequence[Case]) -> list[Score]:
        scores = await self._score_together(group) if self._calling.takes_groups else await self._score_apart(group)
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

    async def _score_apart(self, group: Sequence[Case]) -> list[Score]:
        parts = await asyncio.gather(*(self._call([case]) for case in group))
        return [score for [score] in parts]

    async def _score_together(self, group: Sequence[Case]) -> list[Score]:
        """Scores a group in one call. If that fails, finds the responses that are the cause, so that none escapes.

        The others are then scored together again, since a score may depend on the rest of its group.
        """
        try:
            scores = await self._call_worker(list(group))
            if not self._calling.is_batched:
                return scores
        except (WorkerLost, WorkerRaised) as error:
            scores = [_score_of(error)] * len(group)
        has_penalty = all(score.failure and self.config.rule_for(score.timed_out) != "skip" for score in scores)
        if len(group) == 1 or not has_penalty:
            return scores
        apart = await self._score_apart(group)
        failed_alike = [bool(score.failure) and score.timed_out == scores[0].timed_out for score in apart]
        others = [index for index, failed in enumerate(failed_alike) if not failed]
        if len(others) == len(group):
            return scores
        if others:
            again = await self._call([group[index] for index in others])
            for index, score in zip(others, again, strict=True):
                apart[index] = score
        return apart

    async def _call(self, cases: list[Case]) -> list[Score]:
        if not self.config.functions:
            return [Score(0.0)] * len(cases)
        try:
            return await self._call_worker(cases)
        except (WorkerLost, WorkerRaised) as error:
            return [_score_of(error)] * len(cases)

    async def _call_worker(self, cases: list[Case]) -> list[Score]:
        cases = [self.progress | case for case in cases]
        seconds = self.config.timeout + _GRACE_SECONDS
        return list(await self._workers.call("score", cases, seconds=seconds, replace_if=_any_timed_out))


def _worker_count(config: RewardConfig) -> int:
    """Running a group's programs takes seconds and several cores, so a large machine should run many groups at once."""
    if "code" in config.functions and "workers" not in config.model_fields_set:
        return max(config.workers, (os.cpu_count() or 1) // _CORES_FOR_A_GROUP)
    return config.workers


def _score_of(error: Exception) -> Score:
    return Score(None, failure=f"its worker {error}", timed_out=isinstance(error, WorkerTimedOut))


def _start_worker() -> WorkerProcess:
    variables = {"PYTHONBREAKPOINT": f"{__package__}.worker.skip_breakpoint"} | environment_without_keys()
    return WorkerProcess(f"{__package__}.worker:RewardWorker", variables)


def _any_timed_out(scores: Sequence[Score]) -> bool:
    """An async function that was cancelled may have left processes and threads running."""
    return any(score.timed_out for score in scores)


class RewardBroken(BatonError):
    """A reward function has failed so many times in a row that the run must stop."""

    def __init__(self, function: str, how_many: str, failure: str) -> None:
        cause = failure.strip().splitlines()[-1]
        super().__init__(f"reward {function} failed on {how_many} in a row: {cause}")
        self.add_note(failure.rstrip())
