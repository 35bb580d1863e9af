"""JSONL, JSON and CSV, as people save them.

These are not read through `datasets`: it guesses column types, so that `007` becomes 7 and a date becomes a
timestamp, and its errors do not say which line is broken.
"""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from baton.runtime.limits import JSON_DEPTH
from baton.runtime.text import read_text
from baton_trainer.data import delimited

Row = dict[str, Any]
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")


class Decimal(float):
    """A number that remembers how it was written, so that an answer of 1.50 stays "1.50"."""

    literal: str

    def __new__(cls, literal: str) -> "Decimal":
        number = super().__new__(cls, literal)
        number.literal = literal
        return number

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


def read_rows(path: Path, prompt_key: str) -> Iterator[tuple[str, Row]]:
    text = read_text(path).removesuffix("\x1a")
    if path.suffix.lower() in (".csv", ".tsv"):
        return delimited.read_rows(path, text, lambda name: normal_name(name) == normal_name(prompt_key))
    text = _without_fences(text)
    rows = _whole_document(text, path, prompt_key)
    if rows is not None:
        return (_object(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    # `splitlines` would also split at characters that a JSON string may contain.
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return (_object(f"{path}, line {n}", _parse(line.rstrip(), path, n)) for n, line in lines if line.strip())


def normal_name(column: str) -> str:
    return "_".join(column.casefold().replace("-", " ").split())


def _without_fences(text: str) -> str:
    """Empties the first and last line of JSON that was pasted between Markdown fences. Line numbers stay the same."""
    first, _, rest = text.lstrip().partition("\n")
    body, _, last = rest.rstrip().rpartition("\n")
    if not (delimited.FENCE.fullmatch(first) and delimited.FENCE.fullmatch(last)):
        return text
    return text[: text.index(first)] + "\n" + body


_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=lambda word: None if word == "NaN" else Decimal(word))


def _whole_document(text: str, path: Path, prompt_key: str) -> list[Any] | None:
    """Returns the rows of a JSON list, which may be wrapped in an object. Returns None for JSONL."""
    text = text.rstrip()
    if text.lstrip().startswith("["):
        return list(_parse(text, path, 1))
    text = text.lstrip()
    try:
        document, end = _DECODER.raw_decode(text)
    except (ValueError, RecursionError):
        # A first line of only `{` means indented JSON. Parsing it whole gives an error that names the broken line.
        return _parse(text, path, 1) if text.partition("\n")[0].strip() == "{" else None
    if end < len(text) or not isinstance(document, dict):
        return None
    if normal_name(prompt_key).partition(".")[0] in {normal_name(name).partition(".")[0] for name in document}:
        return [document] if "\n" in text else None
    lists = [
        name for name, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) > 1:
        raise ValueError(
            f"{path}: it is one object around the lists {', '.join(lists)}; save each as a file of its own"
        )
    # A list of chat messages is one row's conversation, not a list of rows.
    if lists and not any(keys <= document[lists[0]][0].keys() for keys in ({"role", "content"}, {"from", "value"})):
        return list(document[lists[0]])
    return [document] if "\n" in text else None


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return _DECODER.decode(text.removeprefix("\ufeff"))  # Concatenating files can put a BOM on any line.
    except json.JSONDecodeError as error:
        location = f"{path}, line {first_line + error.lineno - 1}"
        hint = "give one object a line, or one list of objects"
        raise ValueError(f"{location}: not JSON ({error.msg}, column {error.colno}); {hint}") from None
    except RecursionError:
        raise ValueError(f"{path}, line {first_line}: it is nested more than {JSON_DEPTH} deep") from None
    except ValueError as error:  # Python refuses to parse an integer with thousands of digits.
        raise ValueError(f"{path}, line {first_line}: {error}") from None


def _object(location: str, row: Any) -> tuple[str, Row]:
    if not isinstance(row, dict):
        raise ValueError(f"{location}: a row must be a JSON object, not {type(row).__name__}")
    level: list[Any] = [row]
    for _ in range(JSON_DEPTH):  # A row's depth is limited, since copying and pickling it are recursive.
        values: list[Any] = []
        for container in level:
            values += container.values() if isinstance(container, dict) else container
        level = [value for value in values if isinstance(value, dict | list)]
        if not level:
            return location, row
    raise ValueError(f"{location}: it is nested more than {JSON_DEPTH} deep")
