"""Scoring the held-out tasks. All tokens of one validation come from a single weight version."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from baton import BatonError
from baton.runtime import tasks
from baton_trainer.config import TrainingConfig
from baton_trainer.data.tasks import Tasks
from baton_trainer.rollouts import excerpts, summaries
from baton_trainer.rollouts.environments.runner import Environment
from baton_trainer.types import Group, Validation

_TRIES = 3
_REQUESTS_AT_ONCE = 1024


async def validate(
    config: TrainingConfig, held_out: Mapping[str, Tasks], environments: Mapping[str, Environment], min_version: int
) -> Validation:
    """The caller must not update the weights meanwhile. If another process updates them, validation starts over."""
    rules = config.validation
    base = rules.model_dump(include={"temperature", "top_p", "top_k"})
    base |= {"max_tokens": rules.max_tokens or config.sampling.max_tokens, "stop": config.sampling.stop}
    slots = asyncio.Semaphore(max(_REQUESTS_AT_ONCE // rules.samples, 1))

    async def generate_group(index: int, name: str, sets: tuple[str, ...]) -> Group:
        async with slots:
            seeds = range(index * rules.samples, (index + 1) * rules.samples)
            settings = [base | {"seed": config.seed * 2**31 + seed} for seed in seeds]
            group = await environments[name].validation_group(held_out[name][index], settings, min_version)
            return replace(group, sets=sets)

    chosen = held_out_rows(held_out, rules.limit)
    for _ in range(_TRIES):
        groups = await tasks.all_of(itertools.starmap(generate_group, chosen))
        versions = set[int]().union(*(group.versions for group in groups)) or {min_version}
        if len(versions) == 1:
            examples = [excerpts.example(group) for group in groups[: rules.show]]
            metrics = summaries.with_each_dataset(groups, summaries.validation_metrics)
            metrics |= summaries.of_each_set(groups)
            metrics = metrics if config.has_reward else summaries.without_rewards(metrics)
            return Validation(versions.pop(), metrics, examples, groups)
    raise BatonError(f"the weights changed during each of {_TRIES} validations; is another publisher running?")


def held_out_rows(held_out: Mapping[str, Tasks], limit: int | None) -> list[tuple[int, str, tuple[str, ...]]]:
    """Returns the index, the dataset and the sets of each row to score. `limit` holds for rows of the same sets.

    The datasets are interleaved, since the first few responses are printed as examples.
    """
    chosen = []
    for name, rows in held_out.items():
        counts: Counter[tuple[str, ...]] = Counter()
        for index in range(len(rows)):
            sets = rows.sets_of(index)
            counts[sets] += 1
            if limit is None or counts[sets] <= limit:
                chosen.append((index, name, sets))
    return sorted(chosen)


def require_scored(groups: Sequence[Group]) -> None:
    """Raises if no sample of some dataset has a reward, since its scores then say nothing about the model."""
    for name in sorted({group.dataset for group in groups}):
        samples = [sample for group in groups if group.dataset == name for sample in group.trajectories]
        if any(sample.reward is not None for sample in samples):
            continue
        failures = [sample.score.failure for sample in samples if sample.score and sample.score.failure]
        cause = failures[0].strip().splitlines()[-1] if failures else "every reward was None, NaN or -inf"
        which = f"samples of {name}" if name else "samples"
        error = BatonError(f"none of the {len(samples)} held-out {which} got a reward: {cause}")
        if failures:
            error.add_note(failures[0].rstrip())
        raise error
