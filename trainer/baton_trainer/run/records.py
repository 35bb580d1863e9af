"""The run folder's JSONL files. Each row names its step, so a restart can cut them back to its checkpoint."""

import contextlib
import functools
import itertools
import json
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from baton.errors import writing

log = logging.getLogger(__name__)

# Each file's name, and a key that all of its rows have.
_KEYS = {"metrics": "step", "prompts": "trained", "validation": "version", "timeline": "intervals"}
FILES = tuple(_KEYS)
_OF_FORMAT_2 = "samples"  # Runs of formats 1 and 2 kept a few groups of each step in this file.
_ROW_START = b'{"step": '
_SPOOLED_BYTES = 1 << 20
Row = dict[str, Any]


class Records:
    """Appends rows to a run's JSONL files, and reads them. A row that cannot be written stays queued."""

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
            path = self._path(name)
            with writing(path):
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
        folder = new_discarded_folder(self._run_dir)
        for name in self._names():
            self._truncate_file(name, step, folder)
        return folder if folder.exists() else None

    def copy_to(self, run_dir: Path, last_step: int) -> None:
        for name in self._names():
            path = run_dir / self._path(name).name
            with writing(path), path.open("wb") as file:
                file.writelines(line for line, row in self._lines(name) if row and row["step"] <= last_step)

    def _names(self) -> list[str]:
        """Returns the files that exist. One that merely has the older formats' name is the user's."""
        names = [name for name in FILES if self._path(name).exists()]
        older = self._path(_OF_FORMAT_2)
        if older.is_file() and _starts_as_records(older, _OF_FORMAT_2, resuming=False):
            names.append(_OF_FORMAT_2)
        return names

    def require_own(self, resuming: bool) -> None:
        """Raises ValueError if a file that the run would cut and append to was not written by a run."""
        for name in FILES:
            path = self._path(name)
            if path.is_dir() or (path.is_file() and not _starts_as_records(path, _KEYS[name], resuming)):
                raise ValueError(
                    f"run_dir: a run writes {path}, and that is not a run's; move it, or take another run_dir"
                )

    def _truncate_file(self, name: str, step: int | None, folder: Path) -> None:
        """Holds one line in memory at a time, and does not copy the lines before the first that is moved."""
        path = self._path(name)
        unchanged_bytes = 0
        with writing(path), contextlib.ExitStack() as exits:
            moved: BinaryIO | None = None
            kept = exits.enter_context(tempfile.SpooledTemporaryFile(_SPOOLED_BYTES))
            for line, row in self._lines(name):
                if step is None or (row is not None and row["step"] > step):
                    if moved is None:
                        folder.mkdir(parents=True, exist_ok=True)
                        moved = exits.enter_context((folder / path.name).open("wb"))
                    moved.write(line)
                elif moved is None:
                    unchanged_bytes += len(line)
                else:
                    kept.write(line)
            if moved is not None:
                moved.flush()
            if unchanged_bytes != path.stat().st_size:
                os.truncate(path, unchanged_bytes)
                kept.seek(0)
                with path.open("ab") as file:
                    shutil.copyfileobj(kept, file)

    def _lines(self, name: str) -> Iterator[tuple[bytes, Row | None]]:
        path = self._path(name)
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):  # A killed run may leave a partial last line.
                    row = _parsed(line)
                    if row is None and line.strip():
                        _warn_once(f"{path}, line {number} is damaged, and is left out")
                    yield line, row

    def _path(self, name: str) -> Path:
        return self._run_dir / f"{name}.jsonl"


def new_discarded_folder(run_dir: Path) -> Path:
    """Returns the first unused folder for what a run moves out of its way. It is not created."""
    folders = (run_dir / "discarded" / str(number) for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())


def _starts_as_records(path: Path, key: str, resuming: bool) -> bool:
    with path.open("rb") as file:
        line = next((line for line in file if line.strip()), b"")
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        # A killed run may leave a part of a row, and a disk may damage one.
        return resuming or _ROW_START.startswith(line[: len(_ROW_START)])
    return _parsed(line) is not None and (resuming or key in row)


def finite(value: Any) -> Any:
    """Replaces NaN and infinities, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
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
