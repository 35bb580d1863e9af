"""Computes the metrics of groups of sampled responses, for training steps and validations."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

from baton_trainer.types import Group, Metrics, PromptIndex, StepGroups, Trajectory, by_set

# The reasons for dropping a group after which its rewards say nothing about the policy.
_UNCOUNTED = ("stale", "faulty replica")


def summarize(groups: Collection[Group]) -> Metrics:
    trajectories = [sample for group in groups for sample in group.trajectories]
    completed = [sample for sample in trajectories if not sample.has_failed]
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for sample in completed:
        for key, value in sample.rewards.items():
            columns[_mean_name(key)].append(value)
        if sample.role and sample.reward is not None:
            columns[f"roles/{sample.role}/reward/mean"].append(sample.reward)
        columns["response/length"].append(sample.length)
        columns["response/replies"].append(sample.replies)
        if sample.replies > 1:
            columns["response/forks"].append(len(sample.segments) - 1)
        columns["response/truncated"].append(bool(sample.last_reply and sample.last_reply.stop_reason == "length"))
        columns["response/resumed"].append(len(sample.spans) > sample.replies)
        if sample.tool_calls is not None:
            columns["tools/calls"].append(sample.tool_calls)
            columns["tools/used"].append(sample.tool_calls > 0)
    return {name: statistics.fmean(values) for name, values in sorted(columns.items())} | {
        "reward/unscored": sum(sample.reward is None for sample in completed),
        "reward/failed": sum(
            bool(sample.score and sample.score.failure) and not sample.is_cut_short for sample in completed
        ),
        "environment/failed": sum(map(_has_no_result, trajectories)),
    }


def with_each_dataset(groups: Collection[Group], measure: Callable[[Collection[Group]], Metrics]) -> Metrics:
    metrics = measure(groups)
    for name in sorted({group.dataset for group in groups} - {""}):
        own = [group for group in groups if group.dataset == name]
        metrics |= {f"datasets/{name}/{key}": value for key, value in (measure(own) | {"groups": len(own)}).items()}
    return metrics


def of_each_set(groups: Collection[Group]) -> Metrics:
    metrics = {}
    for name, own in by_set(groups).items():
        for key, value in (validation_metrics(own) | {"groups": len(own)}).items():
            metrics[f"sets/{name}/{key}"] = value
    return metrics


def counted_groups(step: StepGroups) -> dict[PromptIndex, Group]:
    """Returns the groups whose rewards say something about the policy, also those that were filtered out."""
    return step.trained | {index: group for index, (group, reason) in step.dropped.items() if reason not in _UNCOUNTED}


def age_metrics(step: StepGroups, step_of: Callable[[int], int], trained_steps: int, max_staleness: int) -> Metrics:
    """`step_of` gives the step that made a weight version. A token from the trainer's own weights has the age 0."""
    tokens_by_age: Counter[int] = Counter()
    for group in step.trained.values():
        for span in (span for sample in group.scored for span in sample.spans):
            tokens_by_age[trained_steps - step_of(span.version)] += span.end - span.start
    total = max(tokens_by_age.total(), 1)
    return {
        "staleness/token_mean": sum(age * tokens for age, tokens in tokens_by_age.items()) / total,
        "staleness/carried_tokens": sum(tokens for age, tokens in tokens_by_age.items() if age > max_staleness) / total,
        "groups/carried": sum(age > max_staleness for age in step.ages),
    }


def step_metrics(step: StepGroups) -> Metrics:
    """The reward metrics include filtered-out groups, or the filter would hide how the policy is doing."""
    dropped = [group for group, _ in step.dropped.values()]
    counted = counted_groups(step).values()
    every = [sample for group in (*step.trained.values(), *dropped) for sample in group.trajectories]
    metrics = with_each_dataset(counted, summarize) | {
        "environment/failed": sum(map(_has_no_result, every)),
        "staleness/max": max(step.ages),
        "staleness/mean": statistics.fmean(step.ages),
        "groups/trained": len(step.trained),
        "groups/dropped": len(dropped),
        "groups/equal_rewards": statistics.fmean(group.has_equal_rewards() for group in counted if group.scored),
    }
    rewards = [sample.reward for group in counted for sample in group.scored if sample.reward is not None]
    if rewards:
        metrics |= {"reward/min": min(rewards), "reward/max": max(rewards)}
    lengths = [sample.length for group in dropped for sample in group.trajectories if not sample.has_failed]
    if lengths:
        metrics["dropped/response/length"] = statistics.fmean(lengths)
    return metrics


def validation_metrics(groups: Collection[Group]) -> Metrics:
    """A sample without a reward gets the worst score, or a policy could look better by failing on hard prompts.

    The worst value of each reward component is 0, or the lowest that any sample got if that is less.
    """
    trajectories = [sample for group in groups for sample in group.trajectories]
    missing = [sample for sample in trajectories if sample.reward is None]
    metrics = summarize(groups) | pass_at_k(groups)
    for key in sorted({"overall"}.union(*(sample.rewards for sample in trajectories))):
        values = [sample.rewards[key] for sample in trajectories if key in sample.rewards]
        worst = min([0.0, *values])
        metrics[_mean_name(key)] = statistics.fmean(values + [worst for sample in missing if key not in sample.rewards])
        if key == "overall":
            metrics |= {"reward/worst": worst, "reward/missing": len(missing) / len(trajectories)}
    return metrics


def pass_at_k(groups: Collection[Group]) -> Metrics:
    """Returns the unbiased estimate of pass@k, for k = 1, 2, 4, ... and the smallest group's size."""
    counts = []
    for group in groups:
        wrong = sum(not _passes(sample) for sample in group.trajectories)
        counts.append((len(group.trajectories), wrong))
    size, _ = min(counts)
    ks = sorted({2**power for power in range(size.bit_length())} | {size})
    return {
        f"pass@{k}": statistics.fmean(1 - math.comb(misses, k) / math.comb(n, k) for n, misses in counts) for k in ks
    }


def without_rewards(metrics: Metrics) -> Metrics:
    """A run without a reward scores every sample 0, so its reward metrics mean nothing."""
    return {name: value for name, value in metrics.items() if "reward" not in name and "pass@" not in name}


def _has_no_result(trajectory: Trajectory) -> bool:
    return trajectory.has_failed or trajectory.is_cut_short


def _mean_name(key: str) -> str:
    return "reward/mean" if key == "overall" else f"reward/{key}/mean"


def _passes(trajectory: Trajectory) -> bool:
    return trajectory.rewards.get("accuracy", trajectory.reward or 0.0) >= 1
