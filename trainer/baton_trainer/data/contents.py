"""A dataset named by its content, so that a resumed run knows each row again wherever it now stands.

A checkpoint holds one digest of all rows. The rows' own digests, 16 bytes a row, are written once for each version of
the data, to a file in `run_dir` that is named after that digest.
"""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton.errors import write_atomically
from baton_trainer.data.text_files import Row
from baton_trainer.types import Task

FOLDER = "row_digests"
_UNKNOWN_ROWS = "it has as many rows as before, but which of them changed is unknown; it goes on at the same position"
_MAX_COLUMNS = 256  # Rows of a JSONL file may each have keys of their own. Further ones are covered, but not named.
_ODD = np.uint64(0x9E3779B97F4A7C15)

Digests = NDArray[np.uint64]


@dataclass(frozen=True)
class Change:
    """How a dataset differs from the one that a checkpoint was trained on."""

    description: str = ""  # This is empty if nothing changed.
    old_rows: NDArray[np.int64] | None = None  # Each row's earlier index, or -1. None if that is unchanged or unknown.
    has_same_prompts: bool = True


class Contents:
    """The digests of a dataset, gathered row by row as it is read."""

    def __init__(self) -> None:
        self.prompts = array("Q")  # Each row's digest of what the model is shown.
        self._rows = array("Q")  # Each row's digest of all its cells, since a reward may read any.
        self._columns: dict[str, int] = {}  # Each column's sum of digests, which no order of rows changes.
        self._prompts_and_answers = xxhash.xxh3_64()

    def add(self, row: Row, task: Task) -> None:
        prompt = xxhash.xxh3_64_intdigest(b"".join([repr((task.prompt, task.tools)).encode(), *task.images]))
        total = 0
        for name, value in row.items():
            if value is None:  # A table has a null where a JSONL row leaves a key out.
                continue
            cell = xxhash.xxh3_64_intdigest(repr((name, value)).encode())
            total += cell
            if name in self._columns or len(self._columns) < _MAX_COLUMNS:
                self._columns[name] = (self._columns.get(name, 0) + cell) % 2**64
        self.prompts.append(prompt)
        self._rows.append(total % 2**64)
        self._prompts_and_answers.update(repr((prompt, task.ground_truth)).encode())

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self._as_bytes())

    def save(self, run_dir: Path) -> dict[str, Any]:
        """Writes the rows' digests unless they are there, and returns what a checkpoint keeps of them."""
        digest = self.digest
        if _read(run_dir / FOLDER / digest) is None:
            write_atomically(run_dir / FOLDER / digest, self._as_bytes())
        return {"digest": digest, "columns": dict(self._columns)}

    def change_since(self, saved: Mapping[str, Any], run_dirs: Sequence[Path]) -> Change:
        """`saved` is what `save` returned, when it was given one of `run_dirs`."""
        if saved["digest"] == self.digest:
            return Change()
        old_rows, old_prompts = _saved_digests([run_dir / FOLDER / saved["digest"] for run_dir in run_dirs])
        rows = np.array(self._rows, np.uint64)
        prompts = np.array(self.prompts, np.uint64)
        # A row is known by its cells, even under another template. If a cell has changed, it is known by its prompt.
        origins = np.full(len(rows), -1)
        _match(old_rows, rows, origins)
        with_same_cells = int((origins >= 0).sum())
        _match(old_prompts, prompts, origins)
        known = origins[origins >= 0]
        added = len(rows) - len(known)
        removed = len(old_rows) - len(known)

        parts = []
        if added:
            parts.append(f"{_rows(added)} added")
        if removed:
            parts.append(f"{_rows(removed)} removed")
        if with_same_cells < len(known):
            columns = "" if added or removed else self._changed_columns(saved["columns"])
            parts.append(f"{_rows(len(known) - with_same_cells)} with other values{columns}")
        rendered_anew = int((old_prompts[known] != prompts[origins >= 0]).sum())
        if rendered_anew:
            parts.append(f"{_rows(rendered_anew)} shown to the model in another way")
        if (np.diff(known) < 0).any():
            parts.append("the rows are in another order")
        description = f"{', '.join(parts)}; each prompt is still trained once an epoch"
        is_in_place = np.array_equal(origins, np.arange(len(old_rows)))
        return Change(description, None if is_in_place else origins, has_same_prompts=not (added or removed))

    def change_since_format_2(self, digest: str | None) -> Change:
        """Format 2 has one digest of all prompts and answers, and format 1 has none."""
        return Change() if digest in (None, self._prompts_and_answers.hexdigest()) else Change(_UNKNOWN_ROWS)

    def _changed_columns(self, saved: Mapping[str, int]) -> str:
        names = [repr(name) for name in {**saved, **self._columns} if saved.get(name) != self._columns.get(name)]
        return f" in {' and '.join(names)}" if names else ""

    def _as_bytes(self) -> bytes:
        return np.array([self._rows, self.prompts], "<u8").tobytes()


def _read(path: Path) -> bytes | None:
    """Returns None if the file is missing or damaged."""
    data = path.read_bytes() if path.is_file() else b""
    return data if xxhash.xxh3_64_hexdigest(data) == path.name else None


def _saved_digests(paths: Sequence[Path]) -> tuple[Digests, Digests]:
    for path in paths:
        data = _read(path)
        if data is not None:
            rows, prompts = np.frombuffer(data, "<u8").reshape(2, -1)
            return rows, prompts
    raise ValueError(
        f"the data has changed since the checkpoint, and {paths[0]}, which says what rows it had, is missing or "
        "damaged; restore that file, or first train a step on the earlier data"
    )


def _match(old: Digests, new: Digests, origins: NDArray[np.int64]) -> None:
    """Gives each new row that has no origin yet an old row with the same digest. No old row is given twice."""
    is_taken = np.zeros(len(old), bool)
    is_taken[origins[origins >= 0]] = True
    free_old = np.flatnonzero(~is_taken)
    free_new = np.flatnonzero(origins < 0)
    _, in_old, in_new = np.intersect1d(_numbered(old[free_old]), _numbered(new[free_new]), return_indices=True)
    origins[free_new[in_new]] = free_old[in_old]


def _numbered(digests: Digests) -> Digests:
    """Tells equal digests apart by how many came before, so that a row's second copy matches only a second copy."""
    order = np.argsort(digests, kind="stable")
    ordered = digests[order]
    copies_before = np.empty(len(digests), np.uint64)
    copies_before[order] = np.arange(len(digests)) - np.searchsorted(ordered, ordered)
    return digests + copies_before * _ODD


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"
