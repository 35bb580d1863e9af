"""What runs in a reward worker: the user's functions, the check of what they return, and their weighted sum."""

import asyncio
import bdb
import copy
import functools
import math
import sys
import traceback
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from baton.runtime.user_code import ending_forks
from baton_trainer.config import DatasetConfig
from baton_trainer.rollouts.rewards.conventions import Case, RewardFunction
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener
from baton_trainer.types import Score


class Calling(NamedTuple):
    """How the pool is to hand responses to its workers."""

    takes_groups: bool = False  # Whether a worker should get a whole group per call.
    is_batched: bool = False  # Whether a function gets it whole too, and so fails on all of its responses or on none.
    needs_sandbox: bool = False


class RewardWorker:
    """Calls a dataset's reward functions, inside a worker process."""

    def load(self, dataset: DatasetConfig, columns: Collection[str], sandboxes: SandboxOpener) -> Calling:
        """Loads the reward functions, and returns how they are to be called."""
        self._config = config = dataset.reward
        functions = [RewardFunction(name, dataset, columns, sandboxes) for name in config.functions]
        self._functions = functions
        unused = [name for name in config.arguments if not any(name in function.arguments for function in functions)]
        if unused:
            raise ValueError(f"{config.function} cannot be called with reward.arguments: nothing takes {unused[0]!r}")
        twice = [name for name, count in Counter(function.name for function in functions).items() if count > 1]
        if twice:
            raise ValueError(f"two functions are named {twice[0]}, so their metrics could not be told apart")
        self._runner = asyncio.Runner()  # The loop is kept between calls, so that a user's async client stays usable.
        is_batched = any(function.is_batched for function in functions)
        takes_groups = is_batched or any(function.is_async for function in functions)
        return Calling(takes_groups, is_batched, any(function.needs_sandbox for function in functions))

    def score(self, cases: list[Case]) -> list[Score]:
        return self._runner.run(self.score_here(cases))

    async def score_here(self, cases: list[Case]) -> list[Score]:
        async def run(function: RewardFunction) -> list[Score]:
            calls = [cases] if function.is_batched else [[case] for case in cases]
            parts = await asyncio.gather(*(self._call(function, call) for call in calls))
            return [score for part in parts for score in part]

        return [self._total(scores) for scores in zip(*await asyncio.gather(*map(run, self._functions)), strict=True)]

    async def _call(self, function: RewardFunction, cases: list[Case]) -> list[Score]:
        limit = asyncio.timeout(self._config.timeout if function.is_async else None)
        try:
            async with limit:
                with ending_forks():
                    results = await function.call(cases)
            if len(results) != len(cases):
                raise ValueError(f"{function.name} returned {len(results)} scores for {len(cases)} cases")
            return [as_score(result) for result in results]
        except bdb.BdbQuit:  # Somebody has left the debugger. Any other error would let the other cases go on.
            raise SystemExit(1) from None
        except Exception:
            if limit.expired():
                failure = f"{function.name} did not finish within {self._config.timeout:g} s"
                return [Score(None, failure=failure, timed_out=True)] * len(cases)
            return [Score(None, failure=traceback.format_exc())] * len(cases)

    def _total(self, scores: Sequence[Score]) -> Score:
        """Returns the weighted sum of the scores that are not None, or a failed score, a timeout before any other."""
        failed = [score for score in scores if score.failure]
        if failed:
            return max(failed, key=lambda score: score.timed_out)
        weights = self._config.weights or [1.0] * len(scores)
        parts = dict[str, float]()
        for function, score in zip(self._functions, scores, strict=True):
            parts |= {f"{function.name}/{key}": value for key, value in score.others.items()}
            if score.overall is not None and math.isfinite(score.overall):
                parts[function.name] = score.overall
        terms = []
        for weight, score in zip(weights, scores, strict=True):
            if score.overall is not None:
                terms.append(weight * score.overall if weight else 0.0)
        if math.inf in terms:
            return Score(None, failure="a reward times its weight is inf; only -inf has a meaning, the worst reward")
        others = scores[0].others if isinstance(self._config.function, str) else parts
        return Score(sum(terms) if terms else None, others)


class OwnProcess:
    """Takes the place of a pool of workers, so that a debugger can stop in the reward."""

    def __init__(self, dataset: DatasetConfig, columns: Collection[str], sandboxes: SandboxOpener) -> None:
        self._settings = (dataset, columns, sandboxes)
        self._worker = RewardWorker()

    async def start_one(self) -> Calling:
        return self._worker.load(*self._settings)

    async def call(self, method: str, cases: list[Case], **_: Any) -> list[Score]:
        return await self._worker.score_here(copy.deepcopy(cases))  # A worker, too, gets copies.

    def close(self) -> None:
        pass


def skip_breakpoint(*_: Any, **__: Any) -> None:
    """A worker has no terminal, so this takes the place of `breakpoint()`."""
    _say_once("a breakpoint in the reward is skipped; to stop there, run `baton score RUN_DIR`")


@functools.cache
def _say_once(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def as_score(result: Any) -> Score:
    fields = result if isinstance(result, Mapping) else {"overall": result}
    if "overall" not in fields:
        raise ValueError(f"it returned a dict without 'overall', with keys {list(fields)}")
    if fields["overall"] is not None and not hasattr(fields["overall"], "__float__"):
        raise ValueError(f"it returned {fields['overall']!r}, not a number")
    if fields["overall"] == math.inf:
        raise ValueError("it returned inf; only -inf has a meaning, the worst reward")
    numbers = {str(key): float(value) for key, value in fields.items() if _is_finite(value)}
    if fields["overall"] == -math.inf:
        return Score(-math.inf, numbers)
    return Score(numbers.pop("overall", None), numbers)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError):
        return False
