"""Continuing a sequence. The reward is for a right beginning, which is what a tree search can build on."""

import itertools
import re
from typing import Any


def score(case: dict[str, Any]) -> dict[str, float]:
    wanted, given = (re.findall(r"\d+", case[key]) for key in ("ground_truth", "response"))
    right = sum(itertools.takewhile(bool, map(str.__eq__, wanted, given)))
    return {"overall": right / len(wanted), "accuracy": float(right == len(wanted))}


def is_solved(task: Any, paths: list[Any]) -> bool:
    return any(path.reward == 1 for path in paths)
