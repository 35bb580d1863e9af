"""Numbers and sample answers that describe groups."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from baton import Generation, UpdateReport
from baton_trainer.buffer import Batch
from baton_trainer.environment import Group, Trajectory


def summarize(groups: Collection[Group]) -> dict[str, float]:
    """Each reward key is averaged over the trajectories that have it."""
    trajectories = [each for group in groups for each in group.trajectories]
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for each in trajectories:
        for key, value in each.score.others.items():
            columns[f"reward/{key}/mean"].append(value)
        if each.score.overall is not None:
            columns["reward/mean"].append(each.score.overall)
        columns["response/length"].append(len(each.generation.token_ids))
        columns["response/truncated"].append(each.generation.stop_reason == "length")
        columns["response/resumed"].append(len(each.generation.spans) > 1)
    return {name: statistics.fmean(values) for name, values in sorted(columns.items())} | {
        "reward/unscored": sum(each.score.overall is None for each in trajectories),
        "reward/failed": sum(each.score.failure is not None for each in trajectories),
    }


def of_step(batch: Batch, report: UpdateReport | None) -> dict[str, float]:
    """Rewards count filtered groups too, or the filter would hide how the policy is doing."""
    metrics = summarize(
        [*batch.groups.values(), *(group for group, reason in batch.dropped.values() if reason != "stale")]
    )
    metrics |= {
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


def pass_at_k(groups: Collection[Group]) -> dict[str, float]:
    """The unbiased estimate, for k = 1, 2, 4, ... and the group's size."""
    size = min(len(group.trajectories) for group in groups)
    misses = [sum(not _passes(each) for each in group.trajectories) for group in groups]
    ks = sorted({2**power for power in range(size.bit_length())} | {size})
    return {f"pass@{k}": statistics.fmean(1 - math.comb(m, k) / math.comb(size, k) for m in misses) for k in ks}


def example(group: Group) -> dict[str, Any]:
    trajectory = group.trajectories[0]
    return {
        "prompt": _question(group),
        "response": trajectory.generation.text,
        "ground_truth": None if group.task.ground_truth is None else str(group.task.ground_truth),
        "reward": trajectory.score.overall,
    }


def samples(
    groups: Collection[Group], count: int, tokenizer: Any, step_of: Callable[[int], int]
) -> list[dict[str, Any]]:
    """One response each from `count` groups, in pieces by version. Those that crossed an update come first."""

    def versions(trajectory: Trajectory) -> int:
        return len({span.version for span in trajectory.generation.spans})

    def pieces(generation: Generation) -> list[dict[str, Any]]:
        found, start = [], 0
        for span in generation.spans:
            so_far = tokenizer.decode(generation.token_ids[: span.end], skip_special_tokens=True)
            # A character that two spans share goes to the second.
            end = None if span is generation.spans[-1] else max(len(so_far.rstrip("\ufffd")), start)
            source = {"version": span.version, "step": step_of(span.version), "replica": span.replica}
            found.append(source | {"text": generation.text[start:end]})
            start = end or 0
        return found

    chosen = sorted(
        ((group, max(group.trajectories, key=versions)) for group in groups), key=lambda pair: -versions(pair[1])
    )
    return [
        {"prompt": _question(group), "reward": each.score.overall, "pieces": pieces(each.generation)}
        for group, each in chosen[:count]
    ]


def _question(group: Group) -> str:
    prompt = group.task.prompt
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])


def _passes(trajectory: Trajectory) -> bool:
    return trajectory.score.others.get("accuracy", trajectory.score.overall or 0.0) >= 1
