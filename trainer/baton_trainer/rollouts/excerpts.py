"""Sample answers, for the console and the report."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.types import Group, Segment, Trajectory, question_of


def example(group: Group) -> dict[str, Any]:
    trajectory = group.trajectories[0]
    return {
        "prompt": question_of(group.task.prompt),
        "response": trajectory.text,
        "ground_truth": None if group.task.ground_truth is None else str(group.task.ground_truth),
        "reward": trajectory.reward,
    }


def responses(groups: Iterable[Group], formatters: Mapping[str, PromptFormatter]) -> Iterator[dict[str, Any]]:
    for group in groups:
        for trajectory in group.trajectories:
            yield _describe(group, trajectory, formatters[group.dataset]) | {"response": trajectory.text}


def samples(
    groups: Sequence[Group],
    advantages: Mapping[int, float],
    count: int,
    formatters: Mapping[str, PromptFormatter],
    step_of: Callable[[int], int],
) -> list[dict[str, Any]]:
    """Returns the responses of `count` groups for display, preferring groups whose rewards are not all equal.

    `advantages` has the mean advantage of each trained trajectory, by its `id`.
    """

    def interest(group: Group) -> tuple[bool, int]:
        version_counts = [len({span.version for span in trajectory.spans}) for trajectory in group.scored]
        return not group.has_equal_rewards(), max(version_counts)

    rows = []
    for number, group in enumerate(sorted(groups, key=interest, reverse=True)[:count]):
        formatter = formatters[group.dataset]
        for trajectory in group.trajectories:
            row = _describe(group, trajectory, formatter)
            row["group"] = number
            row["advantage"] = advantages.get(id(trajectory))
            row["pieces"] = _pieces(trajectory.segments[-1], formatter, step_of) if trajectory.segments else []
            rows.append(row)
    return rows


def _describe(group: Group, trajectory: Trajectory, formatter: PromptFormatter) -> dict[str, Any]:
    task = group.task
    score = trajectory.score
    prompt_ids = trajectory.segments[-1].prompt_ids if trajectory.segments else task.prompt_ids
    optional = {"dataset": group.dataset, "role": trajectory.role, "failure": score and score.failure}
    return {name: value for name, value in optional.items() if value} | {
        "row": task.row_number,
        "prompt": formatter.encoder.tokenizer.decode(prompt_ids),
        "ground_truth": None if task.ground_truth is None else str(task.ground_truth),
        "reward": trajectory.reward,
        "reward_parts": score.others if score else {},
        "stop_reason": trajectory.last_reply and trajectory.last_reply.stop_reason,
        "length": trajectory.length,
    }


def _pieces(segment: Segment, formatter: PromptFormatter, step_of: Callable[[int], int]) -> list[dict[str, Any]]:
    """Splits a response into pieces, each written by the environment or by one replica at one weight version."""
    edges = sorted({0, *(edge for span in segment.spans for edge in (span.start, span.end))})
    texts = [formatter.decode(segment.response_ids[:edge]) for edge in edges]
    # A character whose bytes span two pieces goes to the second piece.
    cuts = [*itertools.accumulate((len(text.rstrip("\ufffd")) for text in texts[:-1]), max), len(texts[-1])]
    sources = {
        span.start: {"version": span.version, "step": step_of(span.version), "replica": span.replica}
        for span in segment.spans
    }
    return [
        sources.get(edge, {}) | {"text": texts[-1][start:end]}
        for edge, (start, end) in zip(edges, itertools.pairwise(cuts), strict=False)
    ]
