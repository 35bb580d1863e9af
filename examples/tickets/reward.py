import re
from typing import Any


def score(case: dict[str, Any]) -> dict[str, float]:
    """Naming any one team earns a little, so that a weak model has something to learn from."""
    named = set(re.findall("billing|shipping|technical", case["content"].lower()))
    right = named == {case["ground_truth"]}
    return {"overall": 1.0 if right else 0.3 if len(named) == 1 else 0.0, "accuracy": float(right)}
