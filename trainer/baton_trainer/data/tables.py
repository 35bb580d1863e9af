"""A dataset's rows, from any source. Each row comes with its location, for error messages."""

import bisect
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from baton.errors import one_line
from baton_trainer.data import gym, text_files
from baton_trainer.data.text_files import Row, normal_name

_SUFFIXES = (*text_files.SUFFIXES, ".parquet")


class _Part(Protocol):
    """The rows of one file or source. Each comes with its location, for error messages."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[tuple[str, Row]]: ...

    def __getitem__(self, index: int, /) -> tuple[str, Row]: ...


ListRows = Callable[[int, int | None], list[Row]]  # It takes the first row's index, and the index after the last.


class Table:
    """The rows of several sources as one sequence."""

    def __init__(
        self, sources: str | Sequence[str], default_split: str, prompt_key: str, list_rows: ListRows | None = None
    ) -> None:
        """A source is a file, a reasoning-gym task, a folder or a hub name; the last two may end in `@split`.

        The source `environment` has the rows of `list_rows`, and `environment:100-200` a range of them.
        """
        # `files` are the files that are read. `folder_files` are all the data files in the source folders.
        self.files: list[Path] = []
        self.folder_files: list[Path] = []
        self.stored_folders: list[Path] = []  # The sources that are folders of `save_to_disk`.
        self._list_rows = list_rows
        self._parts: list[_Part] = []
        self._folders: set[Path] = set()
        names = [sources] if isinstance(sources, str) else sources
        self._source_of_part: list[str] = []
        for source, short_name in zip(names, _short_names(names), strict=True):
            parts = self._open(source, default_split, prompt_key)
            if not any(map(len, parts)):
                raise ValueError(f"{source} has no rows")
            self._parts += parts
            self._source_of_part += [short_name] * len(parts)
        self.has_several_sources = len(names) > 1
        self.is_arrow = any(isinstance(part, _Arrow) for part in self._parts)
        self._starts = list(itertools.accumulate(map(len, self._parts), initial=0))

    def path_of(self, name: str) -> Path:
        if len(self._folders) > 1 and not Path(name).is_absolute():
            raise ValueError(f"{name[:200]!r} could be in any of the data's folders; give its whole path")
        return min(self._folders) / name

    def _open(self, source: str, default_split: str, prompt_key: str) -> Sequence[_Part]:
        name, split = split_source(source)
        path = Path(name)
        self._folders.add(path if path.is_dir() else path.parent)
        of_environment = re.fullmatch(r"environment(?::(\d+)-(\d*))?", source)
        if of_environment and self._list_rows is not None:
            start = int(of_environment[1] or 0)
            rows = self._list_rows(start, int(of_environment[2]) if of_environment[2] else None)
            return [[(f"{source}, task {number}", row) for number, row in enumerate(rows, start)]]
        if source.startswith(gym.PREFIX):
            return [gym.generate_rows(source, default_split)]
        if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
            self.stored_folders.append(path)
            return [_Arrow(source, "load_from_disk", name, pick=split or default_split)]
        if path.is_file():
            files = [path]
        elif path.is_dir():
            offered = _data_files(path)
            self.folder_files += offered
            files = files_of(path, offered, split, default_split)
        elif path.suffix.lower() in _SUFFIXES or name.startswith((".", "/", "~")):
            raise ValueError(f"{name}: no such file or folder")
        else:
            return [_Arrow(source, "load_dataset", *name.split(":", 1), split=split or default_split)]
        self.files += files
        return [_read_file(file, prompt_key) for file in files]

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        return itertools.chain.from_iterable(self._parts)

    def source_of(self, index: int) -> str:
        return self._source_of_part[bisect.bisect_right(self._starts, index) - 1]

    def __getitem__(self, index: int) -> tuple[str, Row]:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]


def _short_names(sources: Sequence[str]) -> list[str]:
    """Names each source by its file's stem, or by as many of its path's last parts as tell all of them apart."""
    paths = [Path(source) for source in sources]
    stems = [path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path for path in paths]
    for parts in range(1, max(len(path.parts) for path in paths) + 1):
        for form in (stems, paths):
            names = ["/".join(path.parts[-parts:]) for path in form]
            if len(set(names)) == len(set(paths)):
                return names
    return list(sources)


def split_source(source: str) -> tuple[str, str | None]:
    name, at, split = source.rpartition("@")
    return (name, split) if at and "/" not in split and not Path(source).exists() else (source, None)


def column(row: Row, key: str) -> Any:
    """Returns a cell or raises KeyError. Dots in `key` select nested fields; case and spacing are ignored."""
    if key in row:
        return row[key]
    for name, value in row.items():
        if normal_name(name) == normal_name(key):
            return value
    outer, dot, inner = key.partition(".")
    if dot:
        nested = column(row, outer)
        if isinstance(nested, dict):
            return column(nested, inner)
    raise KeyError(key)


def has_column(row: Row, key: str) -> bool:
    try:
        column(row, key)
    except KeyError:
        return False
    return True


def _read_file(path: Path, prompt_key: str) -> _Part:
    if path.suffix.lower() == ".parquet":
        return _Arrow(str(path), "Dataset.from_parquet", str(path))
    if path.suffix.lower() not in text_files.SUFFIXES:
        raise ValueError(f"{path}: a data file must end in one of {', '.join(_SUFFIXES)}")
    return list(text_files.read_rows(path, prompt_key))


def _data_files(folder: Path) -> list[Path]:
    visible = (path for path in sorted(folder.rglob("*")) if "/." not in f"/{path.relative_to(folder)}")
    return [path for path in visible if path.suffix.lower() in _SUFFIXES and path.is_file()]


class _Arrow:
    """A memory-mapped `datasets.Dataset`, with its images left encoded."""

    def __init__(self, name: str, loader: str, *arguments: str, pick: str = "", **options: str) -> None:
        import datasets

        datasets.disable_progress_bars()
        self._name = name
        try:
            dataset = operator.attrgetter(loader)(datasets)(*arguments, **options)
            dataset = dataset[pick] if isinstance(dataset, dict) else dataset
        except Exception as error:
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


_WORDS = {
    "train": r"train(ing)?(set|data)?",
    "validation": r"(val|valid|validate|validation|dev|eval|evaluation|heldout|holdout)(set|data)?",
    "test": r"test(s|ing)?(set|data)?",
}


def files_of(folder: Path, files: Sequence[Path], split: str | None, default_split: str) -> list[Path]:
    """Returns the files named after a split. Without a validation split, the test files serve as one.

    If no split is asked for and no file names one, all files are returned.
    """
    words = {file: _words_in(str(file.relative_to(folder))) for file in files}
    splits = {file: _splits_in(file_words) for file, file_words in words.items()}
    if split is None and not any(splits.values()):
        return list(files)
    wanted = split or default_split
    if split is not None and split not in _WORDS:
        chosen = [file for file in files if set(words[file]).issuperset(_words_in(split))]
    else:
        kinds = [wanted, "test"] if split is None and wanted == "validation" else [wanted]
        chosen = next(filter(None, ([file for file in files if kind in splits[file]] for kind in kinds)), [])
        unclear = next((file for file in chosen if "train" in splits[file] and len(splits[file]) > 1), None)
        if unclear:
            names = " and ".join(sorted(splits[unclear]))
            raise ValueError(f"{unclear} is named after {names}; name the file itself, or rename it")
    if not chosen:
        raise ValueError(f"{folder} has no data file of split {wanted!r}; name one as {folder}@SPLIT")
    return chosen


def _words_in(name: str) -> list[str]:
    """Splits at case changes, digits and punctuation, so `train2`, `TrainA` and `train-a` all contain `train`."""
    name = re.sub(r"(?i)(held|hold)[ _-]out", r"\1out", name)
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+", name)]


def _splits_in(words: Sequence[str]) -> set[str]:
    return {split for split, pattern in _WORDS.items() for word in words if re.fullmatch(pattern, word)}
