"""Writes this folder's two files: small chores in a shell, on files that differ in every row."""

import json
import random
from collections import Counter
from pathlib import Path

WORDS = ("amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron")


def most_common_word(chance: random.Random) -> dict[str, object]:
    words = chance.choices(WORDS, k=200)
    words.append(Counter(words).most_common(1)[0][0])  # This breaks a tie.
    return {
        "prompt": "Write the most common word of words.txt to answer.txt.",
        "files": {"words.txt": " ".join(words)},
        "test_files": {"expected.txt": words[-1]},
        "grade": '[ "$(xargs < answer.txt)" = "$(cat expected.txt)" ]',
    }


def column_total(chance: random.Random) -> dict[str, object]:
    sales = [(chance.choice(WORDS[:3]), chance.randrange(100)) for _ in range(40)]
    shop = sales[0][0]
    return {
        "prompt": f"The folder `sales` has CSV files. Write the total amount of the shop {shop} to answer.txt.",
        "files": {
            f"sales/{part}.csv": "shop,amount\n" + "".join(f"{name},{amount}\n" for name, amount in sales[part::2])
            for part in range(2)
        },
        "test_files": {"expected.txt": str(sum(amount for name, amount in sales if name == shop))},
        "grade": '[ "$(xargs < answer.txt)" = "$(cat expected.txt)" ]',
    }


def renaming(chance: random.Random) -> dict[str, object]:
    names = chance.sample(WORDS, 4)
    return {
        "prompt": "Rename each .log file below `logs` to .txt. Some names have spaces.",
        "setup": "mkdir -p logs/old\n" + "\n".join(f"echo {name} > 'logs/old/{name} 1.log'" for name in names),
        "grade": '[ -z "$(find logs -name "*.log")" ]\n'
        + "\n".join(f"grep -qx {name} 'logs/old/{name} 1.txt'" for name in names),
    }


def main() -> None:
    chance = random.Random(0)
    for split, rounds in {"train": 12, "held_out": 4}.items():
        rows = [make(chance) for _ in range(rounds) for make in (most_common_word, column_total, renaming)]
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
