"""A folder of rollouts files. Each is renamed into place when it is whole, so it can be read while the run goes on."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from baton.errors import one_line, writing
from baton_trainer.run.archive.schema import FIGURES, SCHEMA, TEXTS, WITHOUT_TEXT

Row = dict[str, Any]

_ROWS_TOGETHER = 64  # A reader of one group decompresses so many rows.


class StepFiles:
    """Reads and writes `step-N.parquet` in one folder, and leaves all other files there alone."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06}.parquet"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{6,})\.parquet", path.name) for path in self.folder.glob("step-*.parquet"))
        return sorted(int(name[1]) for name in names if name)

    def write(self, step: int, rows: Sequence[Row], keeps_text: bool) -> None:
        table = pa.Table.from_pylist(list(rows), SCHEMA if keeps_text else FIGURES)
        self._replace(step, table if keeps_text else _without_text(table))

    def drop_text(self, step: int) -> None:
        self._replace(step, _without_text(self.table(step, FIGURES.names)))

    def has_text(self, step: int) -> bool:
        return not WITHOUT_TEXT.items() <= (self._open(step).schema_arrow.metadata or {}).items()

    def table(self, step: int, columns: Sequence[str] | None = None) -> pa.Table:
        try:
            return self._open(step).read(columns, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(step, error) from None

    def rows(self, step: int, columns: Sequence[str] | None = None) -> list[Row]:
        return _as_rows(self.table(step, columns))

    def group(self, step: int, group: int, columns: Sequence[str]) -> list[Row]:
        try:
            return _as_rows(pq.read_table(self.path(step), columns=list(columns), filters=[("group", "=", group)]))
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(step, error) from None

    def matches(self, step: int, text: str) -> list[Row]:
        """Returns the rows whose question, response or conversation has the text, in any letter case."""
        table = self.table(step, ["group", "sample", "reward", "question", "response", "turns"]).combine_chunks()
        turns = table["turns"]
        in_turn = pc.match_substring(pc.struct_field(pc.list_flatten(turns), "text"), text, ignore_case=True)
        found = set(pc.list_parent_indices(turns).filter(in_turn).to_pylist())
        for name in ("question", "response"):
            found.update(pc.indices_nonzero(pc.match_substring(table[name], text, ignore_case=True)).to_pylist())
        return _as_rows(table.take(pa.array(sorted(found), pa.int64())))

    def _open(self, step: int) -> pq.ParquetFile:
        try:
            return pq.ParquetFile(self.path(step))
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(step, error) from None

    def _damaged(self, step: int, error: Exception) -> ValueError:
        return ValueError(f"{self.path(step)} cannot be read: {one_line(error)}")

    def _replace(self, step: int, table: pa.Table) -> None:
        path = self.path(step)
        partial = self.folder / ".partial"  # pandas and DuckDB skip a file of this name.
        with writing(path):
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                pq.write_table(table, partial, row_group_size=_ROWS_TOGETHER, compression="zstd")
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)


def _without_text(figures: pa.Table) -> pa.Table:
    nulls = [pa.nulls(len(figures), field.type) for field in TEXTS]
    return pa.Table.from_arrays([*figures.columns, *nulls], schema=SCHEMA.with_metadata(WITHOUT_TEXT))


def _as_rows(table: pa.Table) -> list[Row]:
    rows: list[Row] = table.to_pylist(maps_as_pydicts="lossy")
    return rows
