"""Writes this folder's two files. No held-out task has the same function as a training task."""

import json
import random
from pathlib import Path

NUMBERS = (-7, 0, 3, 8, 25)
WORDS = ("river", "Stone Age", "abracadabra", "To Be Or Not")
LISTS = ([4, 1, 9, 2, 7, 5], [3, 3, 8, -2, 6, 0, 11], [10, -5, 20, 1, 1, 14])

# Each has the parameter's name, the inputs, what to return, and an expression that does so. {k} is a small number.
KINDS = (
    ("n", NUMBERS, "n plus {k}", "n + {k}"),
    ("n", NUMBERS, "n minus {k}", "n - {k}"),
    ("n", NUMBERS, "{k} minus n", "{k} - n"),
    ("n", NUMBERS, "n times {k}", "n * {k}"),
    ("n", NUMBERS, "n to the power of {k}", "n ** {k}"),
    ("n", NUMBERS, "the remainder of n divided by {k}", "n % {k}"),
    ("n", NUMBERS, "the larger of n and {k}", "max(n, {k})"),
    ("text", WORDS, "the first {k} characters of text", "text[:{k}]"),
    ("text", WORDS, "the last {k} characters of text", "text[-{k}:]"),
    ("text", WORDS, "text repeated {k} times", "text * {k}"),
    ("text", WORDS, "the length of text plus {k}", "len(text) + {k}"),
    ("items", LISTS, "the sum of items plus {k}", "sum(items) + {k}"),
    ("items", LISTS, "the first {k} elements of items", "items[:{k}]"),
    ("items", LISTS, "the largest of items times {k}", "max(items) * {k}"),
)
NAMES = ("solve", "compute", "answer", "result", "transform")


def row(kind: tuple[str, tuple[object, ...], str, str], k: int, name: str) -> dict[str, str]:
    parameter, inputs, description, expression = kind
    function = eval(f"lambda {parameter}: {expression.format(k=k)}")
    return {
        "prompt": f"Write a Python function `{name}({parameter})` that returns {description.format(k=k)}.",
        "tests": "\n".join(f"assert {name}({value!r}) == {function(value)!r}" for value in inputs),
    }


def main() -> None:
    chance = random.Random(0)
    rows: dict[str, list[dict[str, str]]] = {"train": [], "held_out": []}
    for kind in KINDS:
        numbers = chance.sample(range(2, 10), 8)
        rows["held_out"] += [row(kind, k, chance.choice(NAMES)) for k in numbers[:3]]
        rows["train"] += [row(kind, k, chance.choice(NAMES)) for k in numbers[3:]]
    for split, written in rows.items():
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(item) + "\n" for item in written))


if __name__ == "__main__":
    main()
