"""Computes the metrics of groups of sampled responses, for training steps and validations."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection

from baton_trainer.types import Group, Metrics, StepGroups, Trajectory

# The reasons for dropping a group after which its rewards say nothing about the policy.
_UNCOUNTED = ("stale", "faulty replica")


def summarize(groups: Collection[Group]) -> Metrics:
    trajectories = [each for group in groups for each in group.trajectories]
    played = [each for each in trajectories if not each.has_failed]
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for each in played:
        for key, value in each.rewards.items():
            columns[_mean_name(key)].append(value)
        if each.role and each.reward is not None:
            columns[f"roles/{each.role}/reward/mean"].append(each.reward)
        columns["response/length"].append(each.length)
        columns["response/replies"].append(each.replies)
        columns["response/truncated"].append(bool(each.last_reply and each.last_reply.stop_reason == "length"))
        columns["response/resumed"].append(len(each.spans) > each.replies)
        if each.tool_calls is not None:
            columns["tools/calls"].append(each.tool_calls)
            columns["tools/used"].append(each.tool_calls > 0)
    return {name: statistics.fmean(values) for name, values in sorted(columns.items())} | {
        "reward/unscored": sum(each.reward is None for each in played),
        "reward/failed": sum(bool(each.score and each.score.failure) and not each.is_cut_short for each in played),
        "environment/failed": sum(map(_has_no_result, trajectories)),
    }


def with_each_dataset(groups: Collection[Group], measure: Callable[[Collection[Group]], Metrics]) -> Metrics:
    metrics = measure(groups)
    for name in sorted({group.dataset for group in groups} - {""}):
        own = [group for group in groups if group.dataset == name]
        metrics |= {f"datasets/{name}/{key}": value for key, value in (measure(own) | {"groups": len(own)}).items()}
    return metrics


def step_metrics(step: StepGroups) -> Metrics:
    """The reward metrics include filtered-out groups, or the filter would hide how the policy is doing."""
    dropped = [group for group, _ in step.dropped.values()]
    counted = [*step.trained.values(), *(group for group, reason in step.dropped.values() if reason not in _UNCOUNTED)]
    every = [each for group in (*step.trained.values(), *dropped) for each in group.trajectories]
    metrics = with_each_dataset(counted, summarize) | {
        "environment/failed": sum(map(_has_no_result, every)),
        "staleness/max": max(step.ages),
        "staleness/mean": statistics.fmean(step.ages),
        "groups/trained": len(step.trained),
        "groups/dropped": len(dropped),
        "groups/equal_rewards": statistics.fmean(group.has_equal_rewards() for group in counted if group.scored),
    }
    lengths = [each.length for group in dropped for each in group.trajectories if not each.has_failed]
    if lengths:
        metrics["dropped/response/length"] = statistics.fmean(lengths)
    return metrics


def validation_metrics(groups: Collection[Group]) -> Metrics:
    """A sample without a reward gets the worst score, or a policy could look better by failing on hard prompts.

    The worst value of each reward component is 0, or the lowest that any sample got if that is less.
    """
    trajectories = [each for group in groups for each in group.trajectories]
    missing = [each for each in trajectories if each.reward is None]
    metrics = summarize(groups) | pass_at_k(groups)
    for key in sorted({"overall"}.union(*(each.rewards for each in trajectories))):
        values = [each.rewards[key] for each in trajectories if key in each.rewards]
        worst = min([0.0, *values])
        metrics[_mean_name(key)] = statistics.fmean(values + [worst for each in missing if key not in each.rewards])
        if key == "overall":
            metrics |= {"reward/worst": worst, "reward/missing": len(missing) / len(trajectories)}
    return metrics


def pass_at_k(groups: Collection[Group]) -> Metrics:
    """Returns the unbiased estimate of pass@k, for k = 1, 2, 4, ... and the smallest group's size."""
    counts = [(len(group.trajectories), sum(not _passes(each) for each in group.trajectories)) for group in groups]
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
