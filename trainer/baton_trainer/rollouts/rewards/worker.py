"""What runs in a reward worker: the user's function, and the check of what it returns."""

import asyncio
import inspect
import math
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from baton.user_code import load_function
from baton_trainer.types import Score

Case = dict[str, Any]


class RewardWorker:
    def load(self, name: str, arguments: dict[str, Any], batch: bool, timeout: float) -> bool:
        """Returns whether it wants a whole group in a call."""
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Code under test may read its input.
        built_in = name == "math"
        self._function: Callable[..., Any] = (
            pkgutil.resolve_name("baton_trainer.rollouts.rewards.maths:score") if built_in else load_function(name)
        )
        module = sys.modules.get(getattr(self._function, "__module__", ""))
        kind = "sequential" if built_in else getattr(module, "REWARD_TYPE", "batch" if batch else "sequential")
        if kind not in ("batch", "sequential"):
            raise ValueError(f"REWARD_TYPE must be 'batch' or 'sequential', not {kind!r}")
        try:
            inspect.signature(self._function).bind({}, **arguments)
        except TypeError as error:
            raise ValueError(f"{name} cannot be called with one case and reward.arguments: {error}") from None
        self._batch, self._arguments, self._timeout = kind == "batch", arguments, timeout
        self._runner = asyncio.Runner()  # One loop for good, so that a user's client can be kept.
        return self._batch or inspect.iscoroutinefunction(self._function)

    def score(self, cases: list[Case]) -> list[Score]:
        return self._runner.run(self._score(cases))

    async def _score(self, cases: list[Case]) -> list[Score]:
        parts = await asyncio.gather(*map(self._score_part, [cases] if self._batch else [[case] for case in cases]))
        return [score for part in parts for score in part]

    async def _score_part(self, cases: list[Case]) -> list[Score]:
        try:
            result = self._function(cases if self._batch else cases[0], **self._arguments)
            if inspect.isawaitable(result):
                result = await asyncio.wait_for(result, self._timeout)
            results = list(result) if self._batch else [result]
            if len(results) != len(cases):
                raise ValueError(f"it returned {len(results)} scores for {len(cases)} cases")
            return [as_score(each) for each in results]
        except Exception:
            return [Score(None, failure=traceback.format_exc())] * len(cases)


def as_score(result: Any) -> Score:
    fields = result if isinstance(result, Mapping) else {"overall": result}
    if "overall" not in fields:
        raise ValueError(f"it returned a dict without 'overall', with keys {list(fields)}")
    if fields["overall"] is not None and not hasattr(fields["overall"], "__float__"):
        raise ValueError(f"it returned {fields['overall']!r}, not a number")
    numbers = {str(key): float(value) for key, value in fields.items() if _is_finite(value)}
    return Score(numbers.pop("overall", None), numbers)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError):
        return False
