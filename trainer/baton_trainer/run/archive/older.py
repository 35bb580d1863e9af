"""`samples.jsonl`, in which runs of formats 1 and 2 kept a few groups of each step."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from baton_trainer.run.archive.files import Row
from baton_trainer.run.archive.schema import SCHEMA


class OlderSamples:
    """Gives the file's samples as the rows of `StepFiles`, with null for what it lacks."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / "samples.jsonl"
        self._offsets: dict[int, int] = {}
        if not self._path.is_file():
            return
        with self._path.open("rb") as file:
            for line in iter(file.readline, b""):
                start = re.match(rb'\{"step": (\d+), "samples": \[', line)
                if start and line.endswith(b"\n"):
                    self._offsets[int(start[1])] = file.tell() - len(line)

    def steps(self) -> list[int]:
        return sorted(self._offsets)

    def has_text(self, step: int) -> bool:
        return True

    def rows(self, step: int, columns: Sequence[str] | None = None) -> list[Row]:
        rows = []
        for number, sample in enumerate(self._samples(step)):
            # In format 1 each sample stands alone.
            row = dict.fromkeys(SCHEMA.names) | {"group": number, "sample": number} | sample
            row["turns"] = sample["pieces"]
            row["response"] = "".join(piece["text"] for piece in sample["pieces"])
            row["question"] = sample["prompt"]
            rows.append({name: row[name] for name in columns or SCHEMA.names})
        return rows

    def group(self, step: int, group: int, columns: Sequence[str]) -> list[Row]:
        return [{name: row[name] for name in columns} for row in self.rows(step) if row["group"] == group]

    def matches(self, step: int, text: str) -> list[Row]:
        pattern = re.compile(re.escape(text), re.IGNORECASE)
        return [row for row in self.rows(step) if pattern.search(row["question"]) or pattern.search(row["response"])]

    def _samples(self, step: int) -> list[Row]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offsets[step])
                samples: list[Row] = json.loads(file.readline())["samples"]
        except (OSError, ValueError):
            raise ValueError(f"{self._path} is damaged at step {step}") from None
        return samples
