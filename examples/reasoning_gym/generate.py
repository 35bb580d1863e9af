"""Writes the example's prompt and data. The files are checked in, so training does not need this script.

The questions come from the `needle_haystack` task of reasoning-gym 0.1.25, by the Open-Thought community
(https://github.com/open-thought/reasoning-gym, Apache License 2.0). To write the files again:

    pip install reasoning-gym==0.1.25
    python examples/reasoning_gym/generate.py
"""

import json
from pathlib import Path

import reasoning_gym

FOLDER = Path(__file__).parent
STATEMENTS = 3
# Each part has a seed and a size. Row i is drawn from seed + i, so close seeds would give the same rows.
PARTS = {"shots": (900_000, 6), "train": (100_000, 320), "held_out": (200_000, 150)}

NOTE = "{# Each shot is a turn in SmolLM2's chat format. With all of them in one message, the model rambles. -#}\n"
SHOT = "{prompt}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n<|im_start|>user\n"


def draw(seed: int, size: int) -> list[dict[str, str]]:
    dataset = reasoning_gym.create_dataset(
        "needle_haystack", seed=seed, size=size, min_num_statements=STATEMENTS, max_num_statements=STATEMENTS
    )
    return [{"prompt": entry["question"], "answer": entry["answer"]} for entry in dataset]


def main() -> None:
    parts = {name: draw(seed, size) for name, (seed, size) in PARTS.items()}
    questions = [row["prompt"] for rows in parts.values() for row in rows]
    if len(set(questions)) < len(questions):
        raise SystemExit("A question was drawn twice. Choose seeds that are further apart.")

    shots = "".join(SHOT.format(**row) for row in parts.pop("shots"))
    (FOLDER / "prompt.jinja").write_text(NOTE + shots + "{{ content }}\n", encoding="utf-8")
    for name, rows in parts.items():
        (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


if __name__ == "__main__":
    main()
