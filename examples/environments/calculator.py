"""A tool, and a reward for using its result. The tool's schema comes from its type hints and its docstring."""

import re
from typing import Any


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return a * b


def score(case: dict[str, Any]) -> dict[str, float]:
    """The answer is the last number. A guess with the right length earns a little, so that a weak model can begin."""
    guess = (re.findall(r"\d+", case["response"].replace(",", "")) or [""])[-1]
    answer = case["ground_truth"]
    return {"overall": max(guess == answer, 0.2 * (len(guess) == len(answer))), "accuracy": float(guess == answer)}
