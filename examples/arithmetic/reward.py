"""The demo's reward. The untrained model rambles, so a right answer that is cut off gets partial credit."""

import re
from typing import Any

LONGEST = 12  # Tokens, as in the config.


def score(case: dict[str, Any]) -> dict[str, float]:
    """The answer is the last number of a response that the model ended by itself."""
    numbers = re.findall(r"\d+", case["response"])
    right = bool(numbers) and numbers[-1] == case["ground_truth"]
    ended = case["stop_reason"] == "stop"
    brevity = max(1 - case["response_length"] / LONGEST, 0)
    return {"overall": right * (0.4 + 0.3 * ended + 0.3 * brevity), "accuracy": float(right and ended)}
