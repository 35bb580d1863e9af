"""Numbers and sample answers that describe groups."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from baton import UpdateReport
from baton_trainer.buffer import Batch
from baton_trainer.environments.trajectory import Group, Segment, Trajectory

Metrics = dict[str, float]


def summarize(groups: Collection[Group]) -> Metrics:
    """Each reward key is averaged over the trajectories that have it."""
    trajectories = [each for group in groups for each in group.trajectories]
    played = [each for each in trajectories if not each.has_failed]
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for each in played:
        for key, value in each.rewards.items():
            columns["reward/mean" if key == "overall" else f"reward/{key}/mean"].append(value)
        if each.role and each.reward is not None:
            columns[f"roles/{each.role}/reward/mean"].append(each.reward)
        columns["response/length"].append(each.length)
        columns["response/replies"].append(each.replies)
        columns["response/truncated"].append(bool(each.last_reply and each.last_reply.stop_reason == "length"))
        columns["response/resumed"].append(len(each.spans) > each.replies)
    return {name: statistics.fmean(values) for name, values in sorted(columns.items())} | {
        "reward/unscored": sum(each.reward is None for each in played),
        "reward/failed": sum(bool(each.score and each.score.failure) for each in played),
        "environment/failed": len(trajectories) - len(played),
    }


def with_each_dataset(groups: Collection[Group], measure: Callable[[Collection[Group]], Metrics]) -> Metrics:
    metrics = measure(groups)
    for name in sorted({group.dataset for group in groups} - {""}):
        own = [group for group in groups if group.dataset == name]
        metrics |= {f"datasets/{name}/{key}": value for key, value in (measure(own) | {"groups": len(own)}).items()}
    return metrics


def of_step(batch: Batch, report: UpdateReport | None) -> Metrics:
    """Rewards count filtered groups too, or the filter would hide how the policy is doing."""
    groups = [*batch.groups.values(), *(group for group, reason in batch.dropped.values() if reason != "stale")]
    stale = [group for group, reason in batch.dropped.values() if reason == "stale"]
    metrics = with_each_dataset(groups, summarize) | {
        "environment/failed": sum(each.has_failed for group in (*groups, *stale) for each in group.trajectories),
        "staleness/max": max(batch.ages),
        "staleness/mean": statistics.fmean(batch.ages),
        "groups/trained": len(batch.groups),
        "groups/dropped": len(batch.dropped),
    }
    if report is not None:
        metrics |= {
            "update/bytes": report.bytes_sent,
            "update/pause": max(replica.pause_seconds for replica in report.replicas),
            "update/failed_replicas": sum(replica.outcome != "committed" for replica in report.replicas),
        }
    return metrics


def pass_at_k(groups: Collection[Group]) -> Metrics:
    """The unbiased estimate, for k = 1, 2, 4, ... and the smallest group's size."""
    counts = [(len(group.trajectories), sum(not _passes(each) for each in group.trajectories)) for group in groups]
    size, _ = min(counts)
    ks = sorted({2**power for power in range(size.bit_length())} | {size})
    return {
        f"pass@{k}": statistics.fmean(1 - math.comb(misses, k) / math.comb(n, k) for n, misses in counts) for k in ks
    }


def example(group: Group) -> dict[str, Any]:
    trajectory = group.trajectories[0]
    return {
        "prompt": _question(group),
        "response": trajectory.text,
        "ground_truth": None if group.task.ground_truth is None else str(group.task.ground_truth),
        "reward": trajectory.reward,
    }


def samples(
    groups: Collection[Group], count: int, tokenizer: Any, step_of: Callable[[int], int]
) -> list[dict[str, Any]]:
    """One response each from `count` groups, in pieces by version. Those that crossed an update come first."""

    def versions(trajectory: Trajectory) -> int:
        return len({span.version for span in trajectory.spans})

    def pieces(segment: Segment) -> list[dict[str, Any]]:
        """A piece without a version was given to the policy. A character that two pieces share goes to the second."""
        edges = sorted({0, *(edge for span in segment.spans for edge in (span.start, span.end))})
        texts = [tokenizer.decode(segment.response_ids[:edge], skip_special_tokens=True) for edge in edges]
        cuts = [*itertools.accumulate((len(text.rstrip("\ufffd")) for text in texts[:-1]), max), len(texts[-1])]
        sources = {
            span.start: {"version": span.version, "step": step_of(span.version), "replica": span.replica}
            for span in segment.spans
        }
        return [
            sources.get(edge, {}) | {"text": texts[-1][start:end]}
            for edge, (start, end) in zip(edges, itertools.pairwise(cuts), strict=False)
        ]

    chosen = sorted(((group, max(group.scored, key=versions)) for group in groups), key=lambda pair: -versions(pair[1]))
    return [
        {"prompt": _question(group), "reward": each.reward, "pieces": pieces(each.segments[-1])}
        for group, each in chosen[:count]
    ]


def _question(group: Group) -> str:
    prompt = group.task.prompt
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])


def _passes(trajectory: Trajectory) -> bool:
    return trajectory.rewards.get("accuracy", trajectory.reward or 0.0) >= 1
