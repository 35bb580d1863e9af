"""Which files of a folder belong to a split, by the words in their paths. Where those are unclear, it asks."""

import re
from collections.abc import Sequence
from pathlib import Path

# A word names a split if it is one of these, whole.
_WORDS = {
    "train": r"train(ing)?(set|data)?",
    "validation": r"(val|valid|validate|validation|dev|eval|evaluation|heldout|holdout)(set|data)?",
    "test": r"test(s|ing)?(set|data)?",
}


def files_of(folder: Path, files: Sequence[Path], split: str | None, default_split: str) -> list[Path]:
    """Without a `split`, all files if none is named after one. Validation falls back on the test files."""
    words = {file: _words_in(str(file.relative_to(folder))) for file in files}
    splits = {file: _splits_in(each) for file, each in words.items()}
    if split is None and not any(splits.values()):
        return list(files)
    wanted = split or default_split
    if split is not None and split not in _WORDS:
        chosen = [file for file in files if set(words[file]).issuperset(_words_in(split))]
    else:
        kinds = [wanted, "test"] if split is None and wanted == "validation" else [wanted]
        chosen = next(filter(None, ([file for file in files if kind in splits[file]] for kind in kinds)), [])
        if unclear := next((file for file in chosen if "train" in splits[file] and len(splits[file]) > 1), None):
            names = " and ".join(sorted(splits[unclear]))
            raise ValueError(f"{unclear} is named after {names}; name the file itself, or rename it")
    if not chosen:
        raise ValueError(f"{folder} has no data file of split {wanted!r}; name one as {folder}@SPLIT")
    return chosen


def _words_in(name: str) -> list[str]:
    """`train2`, `TrainA` and `train-a` all begin with the word train."""
    name = re.sub(r"(?i)(held|hold)[ _-]out", r"\1out", name)
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+", name)]


def _splits_in(words: Sequence[str]) -> set[str]:
    return {split for split, pattern in _WORDS.items() for word in words if re.fullmatch(pattern, word)}
