"""Scoring the held-out tasks. Every token of a result comes from the one version that it names."""

import asyncio
from dataclasses import dataclass
from typing import Any

from baton import BatonError, tasks
from baton_trainer import summaries
from baton_trainer.config import TrainingConfig
from baton_trainer.data.tasks import Tasks
from baton_trainer.environment import Group, SingleTurn

_TRIES = 3
_REQUESTS_AT_ONCE = 1024


@dataclass(frozen=True)
class Validation:
    version: int
    metrics: dict[str, float]
    examples: list[dict[str, Any]]


async def validate(config: TrainingConfig, held_out: Tasks, environment: SingleTurn, min_version: int) -> Validation:
    """The caller holds back its own updates. If another's comes between, it starts again."""
    rules = config.validation
    base = rules.model_dump(include={"temperature", "top_p", "top_k"})
    base |= {"max_tokens": rules.max_tokens or config.sampling.max_tokens, "stop": config.sampling.stop}
    slots = asyncio.Semaphore(max(_REQUESTS_AT_ONCE // rules.samples, 1))

    async def play(index: int) -> Group:
        async with slots:
            task = held_out[index]
            seeds = range(index * rules.samples, (index + 1) * rules.samples)
            settings = [base | {"seed": config.seed * 2**31 + seed} for seed in seeds]
            return Group(task, await environment.play(task, settings, min_version))

    for _ in range(_TRIES):
        playing = [
            asyncio.create_task(play(index)) for index in range(min(len(held_out), rules.limit or len(held_out)))
        ]
        try:
            groups = await asyncio.gather(*playing)
        finally:
            await tasks.cancel(*playing)
        versions = set[int]().union(*(group.versions for group in groups))
        if len(versions) == 1:
            metrics = summaries.summarize(groups) | summaries.pass_at_k(groups)
            return Validation(versions.pop(), metrics, [summaries.example(group) for group in groups[: rules.show]])
    raise BatonError(f"the weights changed during each of {_TRIES} validations; is another publisher running?")
