"""The built-in `math` reward: 1 if the response's final answer equals the ground truth, by math-verify."""

from typing import Any

from math_verify import parse, verify


def score(case: dict[str, Any]) -> dict[str, float]:
    if case["ground_truth"] is None:
        raise ValueError("the math reward needs an answer column; set data.answer_key")
    truth = str(case["ground_truth"]).rpartition("####")[2].strip()  # GSM8K puts its working first.
    expected = parse(truth if "$" in truth or "\\boxed" in truth else f"\\boxed{{{truth}}}")
    correct = float(verify(expected, parse(case["response"])))
    return {"overall": correct, "accuracy": correct}
