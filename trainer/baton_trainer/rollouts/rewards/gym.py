"""The built-in `reasoning_gym` reward: the task's own `score_answer`, for rows that the library generated."""

import functools
import json
from typing import Any

import reasoning_gym
from reasoning_gym.utils import extract_answer


def score(case: dict[str, Any]) -> dict[str, float]:
    """The answer is the text in the last `<answer>` tags, or else all that follows the reasoning."""
    row = case["row"]
    if "gym_entry" not in row:
        raise ValueError("the reasoning_gym reward needs rows from `data.train: reasoning-gym:TASK`")
    answer = extract_answer(case["content"]) or case["content"].strip()
    verdict = float(_task(row["gym_task"], row["gym_settings"]).score_answer(answer, row["gym_entry"]))
    return {"overall": verdict, "accuracy": float(verdict >= 1)}


@functools.cache
def _task(name: str, settings: str) -> Any:
    return reasoning_gym.create_dataset(name, **json.loads(settings))
