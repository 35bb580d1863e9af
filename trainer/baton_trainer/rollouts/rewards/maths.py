"""The built-in `math` reward: 1 if the response's final answer equals the ground truth, by math-verify."""

from typing import Any

from math_verify import parse, verify


def score(case: dict[str, Any]) -> dict[str, float]:
    """Only the text after the reasoning is scored, so a guess in the reasoning earns nothing."""
    if case["ground_truth"] is None:
        raise ValueError("the math reward needs an answer column; set data.answer_key")
    truth = _gold_answer(case["ground_truth"])
    content = case.get("content", case["response"])
    # A dollar sign in the ground truth may open a formula or mark a price, so it is parsed both ways.
    readings: list[Any] = [parse(f"\\boxed{{{truth}}}"), parse(truth) if "$" in truth or "\\boxed" in truth else []]
    found = parse(content)
    correct = float(_is_spelled_alike(truth, content) or any(verify(reading, found) for reading in readings if reading))
    return {"overall": correct, "accuracy": correct}


def reply_with(ground_truth: Any) -> str:
    truth = _gold_answer(ground_truth)
    return truth if "\\boxed" in truth else f"So it is \\boxed{{{truth}}}."


def _gold_answer(ground_truth: Any) -> str:
    return str(ground_truth).rpartition("####")[2].strip()  # GSM8K puts the final answer after `####`.


def _is_spelled_alike(truth: str, content: str) -> bool:
    """Compares the answers as text, since math-verify cannot parse some units and escapes in public datasets."""
    truth = "".join(truth.split())
    content = "".join(content.split())
    _, box, boxed = content.rpartition("\\boxed{")
    if not truth:  # Otherwise an empty reply, such as reasoning that never ends, would be right.
        return False
    return content == truth or bool(box and boxed.startswith((truth + "}", truth.strip("$") + "}")))
