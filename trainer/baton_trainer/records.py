"""The run folder's JSONL files. Each row names its step, so a restart can cut them back to its checkpoint."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FILES = ("metrics", "prompts", "samples", "validation")


class Records:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir

    def append(self, name: str, row: dict[str, Any]) -> None:
        plain = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        with self._path(name).open("a", encoding="utf-8") as file:
            file.write(json.dumps(plain) + "\n")

    def rows(self, name: str) -> Iterator[dict[str, Any]]:
        if self._path(name).exists():
            with self._path(name).open(encoding="utf-8") as file:
                yield from (json.loads(line) for line in file if line.endswith("\n"))  # A kill may cut the last.

    def cut_back_to(self, step: int | None) -> None:
        """Forgets later steps, which will be run again. None forgets everything."""
        for name in FILES:
            if self._path(name).exists():
                kept = [row for row in self.rows(name) if step is not None and row["step"] <= step]
                partial = self._path(name).with_suffix(".partial")
                partial.write_text("".join(json.dumps(row) + "\n" for row in kept), encoding="utf-8")
                partial.replace(self._path(name))

    def _path(self, name: str) -> Path:
        return self._run_dir / f"{name}.jsonl"
