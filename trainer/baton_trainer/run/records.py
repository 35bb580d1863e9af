"""The run folder's JSONL files. Each row names its step, so a restart can cut them back to its checkpoint."""

import contextlib
import functools
import itertools
import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.errors import write_atomically, writing

log = logging.getLogger(__name__)

FILES = ("metrics", "prompts", "samples", "validation")
Row = dict[str, Any]


class Records:
    def __init__(self, run_dir: Path) -> None:
        # These (file name, row) pairs are not on disk yet. A checkpoint saves them.
        self.unwritten: list[tuple[str, Row]] = []
        self._run_dir = run_dir

    def append(self, name: str, row: Row) -> None:
        """Writes a row, or queues it if the write fails, so that the step can finish. `flush` retries it."""
        self.unwritten.append((name, finite(row)))
        try:
            self.flush()
        except OSError as error:
            log.debug("a row waits: %s", error)

    def flush(self) -> None:
        """Appends the queued rows to their files. If a write fails, removes the partial row and raises."""
        while self.unwritten:
            name, row = self.unwritten[0]
            with writing(path := self._path(name)):
                size = path.stat().st_size if path.exists() else 0
                try:
                    with path.open("a", encoding="utf-8") as file:
                        file.write(json.dumps(row) + "\n")
                except OSError:
                    with contextlib.suppress(OSError):
                        os.truncate(path, size)
                    raise
            del self.unwritten[0]

    def restore(self, unwritten: list[tuple[str, Row]]) -> None:
        """Writes the rows that were still queued when a checkpoint was saved, unless the files have them already."""
        self.unwritten = [(name, row) for name, row in unwritten if row not in self.rows(name)]
        self.flush()

    def rows(self, name: str) -> Iterator[Row]:
        return (row for _, row in self._lines(name) if row is not None)

    def truncate_to(self, step: int | None) -> Path | None:
        """Moves the rows after `step` (all, if it is None) to a new folder, since those steps will be run again.

        Returns that folder, if there were such rows.
        """
        folder = next(each for n in itertools.count(1) if not (each := self._run_dir / "discarded" / str(n)).exists())
        for name in FILES:
            path, kept, later = self._path(name), list[bytes](), list[bytes]()
            for line, row in self._lines(name):
                (later if step is None or (row and row["step"] > step) else kept).append(line)
            if later:
                write_atomically(folder / path.name, b"".join(later))
            if path.exists() and sum(map(len, kept)) != path.stat().st_size:
                write_atomically(path, b"".join(kept))
        return folder if folder.exists() else None

    def _lines(self, name: str) -> Iterator[tuple[bytes, Row | None]]:
        if not (path := self._path(name)).exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):  # A killed run may leave a partial last line.
                    if (row := _parsed(line)) is None and line.strip():
                        _warn_once(f"{path}, line {number} is damaged, and is left out")
                    yield line, row

    def _path(self, name: str) -> Path:
        return self._run_dir / f"{name}.jsonl"


def finite(value: Any) -> Any:
    """Replaces NaN and infinities, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return [finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _parsed(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) and type(row.get("step")) is int else None


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
