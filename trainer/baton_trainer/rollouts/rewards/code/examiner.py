"""Runs a row's tests on a program, inside the sandbox. It imports only the standard library and `proxies`.

The program runs in a child process, which is forked before the tests are read. It cannot look into this process, and
has no way to its output, where the verdict goes: `passed`, `unusable: CAUSE` for tests that check nothing, or nothing.
"""

from __future__ import annotations

import ast
import builtins
import ctypes
import inspect
import itertools
import json
import math
import os
import signal
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from baton_trainer.rollouts.rewards.code.proxies import Link

_PR_SET_DUMPABLE = 4


class Unusable(Exception):
    """The tests are at fault, whatever the program does."""


def read_line() -> bytes:
    """Reads the input's first line and not a byte more, since the rest must not be in the child's memory."""
    line = bytearray()
    while not line.endswith(b"\n"):
        line += os.read(0, 1) or b"\n"
    return bytes(line)


def load(program: str) -> dict[str, Any]:
    module = sys.modules["solution"] = types.ModuleType("solution")
    exec(compile(program, "solution.py", "exec", dont_inherit=True), vars(module))
    return {name: value for name, value in vars(module).items() if not name.startswith("__")}


def start_program(program: str, verdict_descriptor: int) -> Link:
    """Returns the link to the program's process, which loads the program when it is asked to."""
    from_child, to_parent = os.pipe()
    from_parent, to_child = os.pipe()

    if os.fork():
        os.close(to_parent)
        os.close(from_parent)
        return Link(from_child, to_child, is_examiner=True)
    try:
        for descriptor in (verdict_descriptor, from_child, to_child):
            os.close(descriptor)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        Link(from_parent, to_parent, is_examiner=False).serve(lambda: load(program))
    finally:
        os._exit(1)


def plan(source: str, entry_point: str) -> tuple[ast.Module, list[str]]:
    """Returns the tests' code, and the functions that it defines for a test runner to call."""
    try:
        tree = ast.parse(source, "tests.py")
    except SyntaxError as error:
        raise Unusable(f"they are not Python: {error}") from None
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    called = {getattr(node, "attr", getattr(node, "id", "")) for node in nodes}
    has_statement = any(isinstance(node, (ast.Assert, ast.Raise)) for node in nodes)
    if not (has_statement or any(name.startswith(("assert", "raises", "exit", "fail")) for name in called)):
        raise Unusable("they assert nothing")
    defined = [node.name for node in tree.body if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]
    uncalled = [name for name in defined if name not in used and (name == "check" or name.startswith("test"))]
    if "check" in uncalled and not entry_point:
        raise Unusable("they define `check`, and the row has no `entry_point` to call it with")
    only_defines = all(
        isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Import, ast.ImportFrom)) for node in tree.body
    )
    if only_defines and not uncalled:
        raise Unusable("nothing calls their functions; begin the name of each test with `test`")
    return tree, uncalled


def run_source(tree: ast.Module, uncalled: list[str], entry_point: str, offered: dict[str, Any]) -> None:
    """Raises unless every test passes."""
    sys.modules["solution"] = types.ModuleType("solution")
    vars(sys.modules["solution"]).update(offered)
    # A program that defines `sorted` or `abs` must not change what the tests mean by those names.
    scope = {name: value for name, value in offered.items() if name == entry_point or not hasattr(builtins, name)}
    scope["__name__"] = "__main__"
    for runner in ("unittest", "pytest"):  # Their `main` would look for files. The tests are run below.
        if any(getattr(node, "name", getattr(node, "module", "")) == runner for node in ast.walk(tree)):
            vars(__import__(runner))["main"] = lambda *_, **__: None
    try:
        exec(compile(tree, "tests.py", "exec", dont_inherit=True), scope)
    except SystemExit as end:
        # The program's own exit reaches here only if it runs in this process.
        if end.code or any(frame.f_code.co_filename == "solution.py" for frame in _frames(end)):
            raise
    for name in uncalled:
        if name == "check":
            scope[name](eval(entry_point, scope))
        else:
            _run_function(scope[name])
    for node in tree.body:
        if isinstance(node, ast.ClassDef):
            _run_class(scope[node.name])


def _frames(error: BaseException) -> Iterator[types.FrameType]:
    traceback = error.__traceback__
    while traceback is not None:
        yield traceback.tb_frame
        traceback = traceback.tb_next


def _run_function(test: Callable[..., Any]) -> None:
    """Calls a test as pytest would, once for each of its sets of parameters."""
    choices = []
    for mark in getattr(test, "pytestmark", ()):
        if mark.name == "parametrize":
            names, rows = mark.args
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            choices.append([dict(zip(names, [row] if len(names) == 1 else row)) for row in rows])  # noqa: B905
    for chosen in itertools.product(*choices):
        keywords = {name: value for part in chosen for name, value in part.items()}
        try:
            inspect.signature(test).bind(**keywords)
        except TypeError as error:
            raise Unusable(f"{test.__name__} cannot be called, as there are no fixtures: {error}") from None
        result = test(**keywords)
        if inspect.iscoroutine(result):
            __import__("asyncio").run(result)


def _run_class(tests: type) -> None:
    unittest = sys.modules.get("unittest")
    if unittest is not None and issubclass(tests, unittest.TestCase):
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(tests).run(result)
        assert result.wasSuccessful()
    elif tests.__name__.startswith("Test"):
        for name in dir(tests):
            if name.startswith("test"):
                instance = tests()
                getattr(instance, "setup_method", lambda: None)()
                _run_function(getattr(instance, name))


def run_calls(calls: list[Any], offered: dict[str, Any]) -> None:
    for name, arguments, expected in calls:
        function = offered[name] if name in offered else getattr(offered["Solution"](), name)
        result = function(*arguments)
        # APPS wraps most results in a list, and some not.
        is_wrapped = isinstance(expected, list) and len(expected) == 1
        assert _same(result, expected) or (is_wrapped and _same(result, expected[0]))


def _same(result: Any, expected: Any) -> bool:
    """`expected` comes from JSON, which has no tuples, and only text as keys."""
    if isinstance(expected, list) and isinstance(result, (list, tuple)):
        return len(result) == len(expected) and all(map(_same, result, expected))
    if isinstance(expected, dict) and isinstance(result, dict):
        by_text = {str(key): value for key, value in result.items()}
        return by_text.keys() == expected.keys() and all(_same(by_text[key], expected[key]) for key in expected)
    if isinstance(expected, float) and isinstance(result, (int, float)):
        return math.isclose(result, expected, rel_tol=1e-6, abs_tol=1e-6)
    return bool(expected == result)


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Otherwise the program could raise an exception in the tests.
    verdict = os.dup(1)
    os.dup2(2, 1)
    request = json.loads(read_line())
    link = None if request["same_process"] else start_program(request["program"], verdict)
    exam = json.loads(sys.stdin.buffer.read())
    try:
        planned = plan(exam["source"], exam["entry_point"]) if exam["source"] else None
        offered = load(request["program"]) if link is None else link.start_program()
        run_calls(exam["calls"], offered)
        if planned is not None:
            run_source(*planned, exam["entry_point"], offered)
    except Unusable as error:
        os.write(verdict, f"unusable: {error}".encode())
    else:
        os.write(verdict, b"passed")


if __name__ == "__main__":
    main()
