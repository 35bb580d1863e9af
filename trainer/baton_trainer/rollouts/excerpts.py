"""Sample answers, for the console and `baton eval`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.types import Group, Trajectory, question_of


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
