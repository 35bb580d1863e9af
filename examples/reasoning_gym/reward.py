"""The verdict of reasoning-gym's `needle_haystack` scorer, without the need to install it."""

from typing import Any


def score(case: dict[str, Any]) -> dict[str, float]:
    """The response must be the name and nothing else. Case and spaces make no difference."""
    right = case["response"].replace(" ", "").strip().lower() == case["ground_truth"].strip().lower()
    return {"overall": float(right), "accuracy": float(right)}
