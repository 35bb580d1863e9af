"""Sample answers, for the console and the report."""

import itertools
from collections.abc import Callable, Collection
from typing import Any

from baton_trainer.types import Group, Segment, Trajectory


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
