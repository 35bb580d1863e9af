"""The built-in `code` reward: 1 if the response's last Python block passes all the row's tests, in a sandbox."""

import json
import math
import re
import textwrap
from pathlib import Path
from typing import Any

from baton_trainer.rollouts.rewards.code.layouts import Tests, tests_of
from baton_trainer.rollouts.sandboxes.base import Sandbox, SandboxEnded
from baton_trainer.rollouts.sandboxes.opening import SandboxOpener

_FENCED = re.compile(r"^[ \t]*(`{3,})[ \t]*([\w+#-]*)[^\n`]*\n(.*?)^[ \t]*\1", re.DOTALL | re.MULTILINE)
_PYTHON = ("python", "python3", "py")
_DECIMAL = re.compile(r"-?\d+\.\d+")
_TOLERANCE = 1e-6
# The examiner's two files are given on its command line, since the program could change a file in the sandbox.
_SOURCES = [Path(__file__).with_name(name).read_text() for name in ("proxies.py", "examiner.py")]
_EXAMINER = (
    f"import sys, types; proxies = sys.modules['{__package__}.proxies'] = types.ModuleType('proxies');"
    "exec(sys.argv[1], vars(proxies)); exec(sys.argv[2])"
)


async def score(
    case: dict[str, Any],
    open_sandbox: SandboxOpener,
    tests_key: str | None = None,
    seconds: float = 10,
    same_process: bool = False,
) -> dict[str, float]:
    """`seconds` is for all of a row's Python tests together, and for each run with an input."""
    tests = tests_of(case["row"], case["ground_truth"], tests_key)
    program = last_python_block(case["content"])
    passed = False
    if program is not None:
        try:
            async with open_sandbox() as sandbox:
                passed = await _passes(program, tests, sandbox, seconds, same_process)
        except SandboxEnded:
            passed = False
    return {"overall": float(passed), "accuracy": float(passed), "has_code": float(program is not None)}


def last_python_block(text: str) -> str | None:
    """A block without a language counts only if none is marked as Python, since it often shows the output."""
    # A fence may follow a sentence on the same line.
    blocks = _FENCED.findall(re.sub(r"(?i)(?<=[^\s`])[ \t]*(```(python3?|py)[ \t]*\r?\n)", r"\n\1", text))
    marked = [code for _, language, code in blocks if language.lower() in _PYTHON]
    unmarked = [code for _, language, code in blocks if not language]
    found = marked or unmarked
    return textwrap.dedent(found[-1]) if found else None


async def _passes(program: str, tests: Tests, sandbox: Sandbox, seconds: float, same_process: bool) -> bool:
    if tests.runs:
        await sandbox.write("solution.py", program)
    # The expected outputs never enter the sandbox.
    for given, expected in tests.runs:
        done = await sandbox.run(["python3", "-I", "solution.py"], input=given, timeout=seconds)
        if done.status or not _same_output(done.stdout, expected):
            return False
    if not (tests.source or tests.calls):
        return True
    if tests.runs:
        await sandbox.end_processes()  # One of them could otherwise look into the examiner as it starts.
    exam = {"source": tests.source, "entry_point": tests.entry_point, "calls": tests.calls}
    lines = [json.dumps({"program": program, "same_process": same_process}), json.dumps(exam)]
    done = await sandbox.run(["python3", "-I", "-c", _EXAMINER, *_SOURCES], input="\n".join(lines), timeout=seconds)
    verdict, _, cause = done.stdout.partition(":")
    if verdict == "unusable":
        raise ValueError(f"the row's tests cannot be used: {cause.strip()}")
    return verdict == "passed"


def _same_output(printed: str, expected: str) -> bool:
    """White space within and around the lines does not count, and decimal fractions may differ by rounding."""
    printed_lines, expected_lines = (
        [line.split() for line in text.strip().splitlines()] for text in (printed, expected)
    )
    if list(map(len, printed_lines)) != list(map(len, expected_lines)):
        return False
    return all(map(_same_word, printed.split(), expected.split()))


def _same_word(printed: str, expected: str) -> bool:
    if printed == expected or not _DECIMAL.fullmatch(expected):
        return printed == expected
    try:
        return math.isclose(float(printed), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except ValueError:
        return False
