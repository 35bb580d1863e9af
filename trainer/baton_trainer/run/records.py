"""The run folder's JSONL files. Each row names its step, so a restart can cut them back to its checkpoint."""

import itertools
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

    def cut_back_to(self, step: int | None) -> Path | None:
        """Moves the rows of later steps, which will be run again, to a new folder. None moves them all.

        Returns that folder, if there were such rows.
        """
        folder = next(each for n in itertools.count(1) if not (each := self._run_dir / "discarded" / str(n)).exists())
        for name in FILES:
            if self._path(name).exists():
                rows = list(self.rows(name))
                kept = [row for row in rows if step is not None and row["step"] <= step]
                if later := [row for row in rows if step is None or row["step"] > step]:
                    folder.mkdir(parents=True, exist_ok=True)
                    _write(folder / self._path(name).name, later)
                _write(self._path(name), kept)
        return folder if folder.exists() else None

    def _path(self, name: str) -> Path:
        return self._run_dir / f"{name}.jsonl"


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    partial.replace(path)
