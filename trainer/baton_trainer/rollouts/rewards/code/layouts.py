"""Finds a row's tests, in the columns and forms that public code datasets use."""

import base64
import io
import json
import pickle
import zlib
from dataclasses import dataclass, field
from typing import Any, NoReturn

from baton_trainer.data.tables import column, has_column
from baton_trainer.data.text_files import Row

# Every one of these that a row has is used.
_TEST_COLUMNS = (
    *("tests", "test", "test_list", "challenge_test_list", "test_cases", "input_output", "verification_info"),
    *("public_tests", "private_tests", "generated_tests", "official_tests", "public_test_cases", "private_test_cases"),
)
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_INNER_KEYS = ("test_cases", "assert_case", "functional")
_MAX_PACKED_BYTES = 1 << 30


@dataclass
class Tests:
    """All that a program must pass."""

    source: str = ""  # Python that runs after the program.
    entry_point: str = ""  # What the source's `check` is called with.
    # Each is a function's name, its arguments, and the result that it must give.
    calls: list[tuple[str, list[Any], Any]] = field(default_factory=list)
    # Each is the program's input, and what it must print.
    runs: list[tuple[str, str]] = field(default_factory=list)


def columns_read(tests_key: str | None) -> list[str]:
    return [*([tests_key] if tests_key else _TEST_COLUMNS), *_SETUP_COLUMNS, "entry_point"]


def tests_of(row: Row, ground_truth: Any, tests_key: str | None) -> Tests:
    """Raises ValueError if the row has none, since every program would pass."""
    if tests_key is not None and not has_column(row, tests_key):
        raise ValueError(f"reward.arguments.tests_key: the row has no column {tests_key!r}")
    names = [tests_key] if tests_key else [name for name in _TEST_COLUMNS if has_column(row, name)]
    tests = Tests(entry_point=_cell(row, "entry_point") or "")
    metadata = _decoded(_cell(row, "metadata"))
    function = metadata.get("func_name") if isinstance(metadata, dict) else None
    for name, value in {name: column(row, name) for name in names}.items() or [("the ground truth", ground_truth)]:
        try:
            _add(tests, value, function)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the tests in {name} have no known form ({type(error).__name__}: {error})") from None
    if not (tests.source.strip() or tests.calls or tests.runs):
        raise ValueError("the row has no tests; put them in a column `tests`, or set reward.arguments.tests_key")
    if tests.source:
        setup = [_as_text(_cell(row, name) or "") for name in _SETUP_COLUMNS]
        tests.source = "\n".join([*setup, tests.source]).replace("\r\n", "\n")
    return tests


def _add(tests: Tests, stored: Any, function: str | None) -> None:
    value = _decoded(stored)
    if isinstance(value, str):
        tests.source += f"{value}\n"
    elif isinstance(value, list):
        for item in value:
            _add(tests, item, function)
    elif isinstance(value, dict):
        _add_object(tests, value, function)
    elif value is not None:
        raise TypeError(f"{value!r} is no test")


def _add_object(tests: Tests, value: dict[str, Any], function: str | None) -> None:
    metadata = value.get("metadata")
    function = value.get("fn_name") or (metadata.get("func_name") if isinstance(metadata, dict) else None) or function
    inner = [value[key] for key in _INNER_KEYS if value.get(key) is not None]
    if inner:
        _add(tests, inner, function)
    elif "inputs" in value:  # APPS and TACO.
        for given, expected in zip(value["inputs"], value["outputs"], strict=True):
            _add_pair(tests, given, expected, function)
    elif isinstance(value["input"], list) and not function:  # CodeContests.
        for given, expected in zip(value["input"], value["output"], strict=True):
            _add_pair(tests, given, expected, function)
    else:
        _add_pair(tests, value["input"], value["output"], function)


def _add_pair(tests: Tests, given: Any, expected: Any, function: str | None) -> None:
    if function is None:
        tests.runs.append((_as_text(given), _as_text(expected)))
    elif isinstance(given, str):  # LiveCodeBench has a line of JSON for each argument.
        tests.calls.append((function, [json.loads(line) for line in given.splitlines()], [json.loads(expected)]))
    else:
        tests.calls.append((function, given, expected))


def _as_text(lines: Any) -> str:
    return "\n".join(map(str, lines)) if isinstance(lines, list) else str(lines)


def _cell(row: Row, name: str) -> Any:
    return column(row, name) if has_column(row, name) else None


def _decoded(value: Any) -> Any:
    """Datasets store objects as JSON text. LiveCodeBench pickles that text, compresses it, and writes it in base64."""
    if not isinstance(value, str):
        return value
    try:
        if value.startswith("eJ"):
            packed = zlib.decompressobj().decompress(base64.b64decode(value, validate=True), _MAX_PACKED_BYTES)
            return json.loads(_TextUnpickler(io.BytesIO(packed)).load())
        return json.loads(value) if value.lstrip().startswith(("[", "{")) else value
    except (ValueError, zlib.error, pickle.UnpicklingError):
        return value


class _TextUnpickler(pickle.Unpickler):
    """Loads no class and no function, so a dataset cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}")
