"""Calling a reward function written for Baton, TRL or verl. Its parameter names tell which."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any

from baton.runtime.tasks import resolved
from baton.runtime.user_code import load_function
from baton_trainer.config import DatasetConfig
from baton_trainer.data.tables import column
from baton_trainer.parts import REWARDS
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener
from baton_trainer.types import question_of

Case = dict[str, Any]

_VERL_ONE = ("data_source", "solution_str", "ground_truth", "extra_info")
_VERL_MANY = tuple(f"{name}s" for name in _VERL_ONE)
_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class RewardFunction:
    """Wraps a reward function. `call` scores a list of responses, of length one unless `is_batched`."""

    def __init__(
        self, reference: str, dataset: DatasetConfig, columns: Collection[str], sandboxes: SandboxOpener
    ) -> None:
        """Raises ValueError if the function needs an argument that neither Baton, the config nor the data gives."""
        built_in = REWARDS.get(reference)
        function = load_function(built_in or reference)
        self.name = reference.rpartition(":")[2]
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self._function = function
        self._signature = inspect.signature(function)
        self._data = dataset.data
        self.arguments = self._accepted(dataset.reward.arguments)
        self.call: Callable[[list[Case]], Any]
        names = self._signature.parameters.keys()
        self.needs_sandbox = "open_sandbox" in names
        if self.needs_sandbox:
            self.arguments["open_sandbox"] = sandboxes
        if names & {"completions", "completion_ids"}:
            self.call = self._call_trl
            self.is_batched = True
            given = (*_TRL, *columns)
        elif "solution_strs" in names:
            self.call = self._call_verl
            self.is_batched = True
            given = _VERL_MANY
        elif "solution_str" in names:
            self.call = self._call_verl
            self.is_batched = False
            given = _VERL_ONE
        else:
            self.call = self._call_baton
            self.is_batched = not built_in and self._takes_lists(dataset)
            given = ()
        try:
            keywords = self._accepted(dict.fromkeys(given)) | self.arguments
            positional: list[Case] = [] if given else [{}]
            self._signature.bind(*positional, **keywords)
        except TypeError as error:
            inputs = ", ".join(given) or "one case"
            raise ValueError(f"{reference} cannot be called with {inputs} and reward.arguments: {error}") from None
        self._columns = list(columns)

    def _takes_lists(self, dataset: DatasetConfig) -> bool:
        module = sys.modules.get(getattr(self._function, "__module__", ""))
        kind = getattr(module, "REWARD_TYPE", "batch" if dataset.reward.batch else "sequential")
        if kind not in ("batch", "sequential"):
            raise ValueError(f"REWARD_TYPE must be 'batch' or 'sequential', not {kind!r}")
        return kind == "batch"

    def _accepted(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        parameters = self._signature.parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in keywords.items() if takes_any or name in parameters}

    async def _results(self, *positional: Any, **keywords: Any) -> list[Any]:
        result = await resolved(self._function(*positional, **self._accepted(keywords) | self.arguments))
        return list(result) if self.is_batched else [result]

    async def _call_baton(self, cases: list[Case]) -> list[Any]:
        return await self._results(cases if self.is_batched else cases[0])

    async def _call_verl(self, cases: list[Case]) -> list[Any]:
        values = [_for_verl(case) for case in cases]
        if self.is_batched:
            results = await self._results(**dict(zip(_VERL_MANY, map(list, zip(*values, strict=True)), strict=True)))
        else:
            results = await self._results(**dict(zip(_VERL_ONE, values[0], strict=True)))
        return [_with_overall(result) for result in results]

    async def _call_trl(self, cases: list[Case]) -> list[Any]:
        data = self._data
        logged = dict[str, Any]()
        names = dict.fromkeys([*self._columns, *cases[0]["row"]]).keys() - {"prompt", "completion"}
        prompts = [case["prompt"] for case in cases]
        completions = [case["episode"] for case in cases]
        # As in TRL, the reward function gets strings for a plain-text dataset, even if Baton made chats of its prompts.
        is_chat = data.chat or data.system_prompt or isinstance(column(cases[0]["row"], data.prompt_key), list)
        if is_chat and not isinstance(prompts[0], str):
            completions = [case["messages"] for case in cases]
        else:
            prompts = list(map(question_of, prompts))
        keywords = {name: [case["row"].get(name) for case in cases] for name in names} | {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [case["episode_ids"] for case in cases],
            "trainer_state": SimpleNamespace(global_step=cases[0]["step"], max_steps=cases[0]["total_steps"]),
            "log_metric": functools.partial(_log_metric, logged),
            "log_extra": lambda *_, **__: None,
        }
        return [logged | {"overall": result} for result in await self._results(**keywords)]


def _log_metric(logged: dict[str, Any], name: str, value: float) -> None:
    logged[name] = value


def _for_verl(case: Case) -> tuple[Any, ...]:
    """Returns the arguments of verl's `compute_score`. A verl dataset's ground truth keeps its stored type."""
    row = case["row"]
    stored = row.get("reward_model")
    truth = stored["ground_truth"] if isinstance(stored, dict) and "ground_truth" in stored else case["ground_truth"]
    return row.get("data_source"), case["episode"], truth, row.get("extra_info") or {}


def _with_overall(result: Any) -> Any:
    """Renames `score` to `overall` and `acc` to `accuracy` in the result of a verl reward function."""
    if not isinstance(result, Mapping):
        return result
    if "score" not in result:
        raise ValueError(f"it returned a dict without 'score', with keys {list(result)}")
    return {{"score": "overall", "acc": "accuracy"}.get(key, key): value for key, value in result.items()}
