"""A dataset's rows, wherever they come from, each with its place for an error message."""

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from baton.errors import one_line
from baton_trainer.data import text_files
from baton_trainer.data.splits import files_of
from baton_trainer.data.text_files import Row, normal_name

_SUFFIXES = (*text_files.SUFFIXES, ".parquet")


class _Part(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[tuple[str, Row]]: ...

    def __getitem__(self, index: int, /) -> tuple[str, Row]: ...


class Table:
    def __init__(self, source: str, default_split: str, prompt_key: str) -> None:
        """`source` is a file, a folder or a hub name; the last two may end in `@split`."""
        name, split = split_source(source)
        path = Path(name)
        self.folder = path if path.is_dir() else path.parent  # Where image paths start.
        self._parts: Sequence[_Part]
        # The files that are read, and for a folder all that it offers. A saved or a hub dataset has neither.
        self.files: list[Path] = []
        self.offered_files: list[Path] = []
        if path.is_file():
            self.files = [path]
            self._parts = [_read_file(path, prompt_key)]
        elif (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            self._parts = [_Arrow(source, "load_from_disk", name, pick=split or default_split)]
        elif path.is_dir():
            self.offered_files = _data_files(path)
            self.files = files_of(path, self.offered_files, split, default_split)
            self._parts = [_read_file(file, prompt_key) for file in self.files]
        elif path.suffix.lower() in _SUFFIXES or name.startswith((".", "/", "~")):
            raise ValueError(f"{name}: no such file or folder")
        else:
            self._parts = [_Arrow(source, "load_dataset", *name.split(":", 1), split=split or default_split)]
        self.is_arrow = any(isinstance(each, _Arrow) for each in self._parts)
        self._starts = list(itertools.accumulate(map(len, self._parts), initial=0))
        if not self._starts[-1]:
            raise ValueError(f"{source} has no rows")

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        return itertools.chain.from_iterable(self._parts)

    def __getitem__(self, index: int) -> tuple[str, Row]:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]


def split_source(source: str) -> tuple[str, str | None]:
    name, at, split = source.rpartition("@")
    return (name, split) if at and "/" not in split and not Path(source).exists() else (source, None)


def column(row: Row, key: str) -> Any:
    """Follows dots into nested rows, and forgives a name's case and spacing. Raises KeyError."""
    if key in row:
        return row[key]
    for name, value in row.items():
        if normal_name(name) == normal_name(key):
            return value
    outer, dot, inner = key.partition(".")
    if dot and isinstance(nested := column(row, outer), dict):
        return column(nested, inner)
    raise KeyError(key)


def _read_file(path: Path, prompt_key: str) -> _Part:
    if path.suffix.lower() == ".parquet":
        return _Arrow(str(path), "Dataset.from_parquet", str(path))
    if path.suffix.lower() not in text_files.SUFFIXES:
        raise ValueError(f"{path}: a data file must end in one of {', '.join(_SUFFIXES)}")
    return list(text_files.read_rows(path, prompt_key))


def _data_files(folder: Path) -> list[Path]:
    visible = (each for each in sorted(folder.rglob("*")) if "/." not in f"/{each.relative_to(folder)}")
    return [each for each in visible if each.suffix.lower() in _SUFFIXES and each.is_file()]


class _Arrow:
    """A memory-mapped `datasets.Dataset`, with its images left encoded."""

    def __init__(self, name: str, loader: str, *arguments: str, pick: str = "", **options: str) -> None:
        import datasets

        datasets.disable_progress_bars()
        self._name = name
        try:
            dataset = operator.attrgetter(loader)(datasets)(*arguments, **options)
            dataset = dataset[pick] if isinstance(dataset, dict) else dataset
        except Exception as error:  # The hub, Arrow and each format raise their own types.
            cause = one_line(error.__cause__ or error)
            raise ValueError(f"{name} is not a file, folder or hub dataset that can be read: {cause}") from error
        self._dataset = dataset.with_format("arrow")

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        rows = (row for batch in self._dataset.iter(1000) for row in batch.to_pylist())
        return ((f"{self._name}, row {number}", row) for number, row in enumerate(rows, 1))

    def __getitem__(self, index: int) -> tuple[str, Row]:
        return f"{self._name}, row {index + 1}", self._dataset[index].to_pylist()[0]
