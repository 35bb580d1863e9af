"""Lets tests use a program that runs in another process. It runs in the sandbox, on the standard library alone.

Plain values, such as numbers, texts and lists of them, are copied. Any other object stays in its process, and the other
side gets a `Proxy` of it. The examiner trusts nothing that comes: it loads no class of the program's, never lets the
program decide a comparison with a value of the tests', and lets it use only the objects that the tests handed over.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import importlib
import io
import json
import operator
import os
import sys
import types
from collections.abc import Callable
from typing import Any

_AS_IN_JSON = (type(None), bool, int, float, str)
_PLAIN_TYPES = (bool, int, float, complex, str, bytes, bytearray, list, tuple, dict, set, frozenset)
# For each other type that is copied, this gives the arguments from which it is built again.
_ARGUMENTS_OF: dict[str, Callable[[Any], list[Any]]] = {
    **dict.fromkeys(("builtins.tuple", "builtins.set", "builtins.frozenset"), lambda value: [list(value)]),
    **dict.fromkeys(("builtins.bytes", "builtins.bytearray"), lambda value: [list(value)]),
    **dict.fromkeys(("builtins.range", "builtins.slice"), lambda value: [value.start, value.stop, value.step]),
    **dict.fromkeys(("decimal.Decimal", "fractions.Fraction"), lambda value: [str(value)]),
    **dict.fromkeys(("collections.Counter", "collections.OrderedDict"), lambda value: [dict(value)]),
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.dict": lambda value: [list(map(list, value.items()))],
    "collections.defaultdict": lambda value: [value.default_factory, dict(value)],
    "collections.deque": lambda value: [list(value), value.maxlen],
    "datetime.date": lambda value: [value.year, value.month, value.day],
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond, value.tzinfo],
    "datetime.time": lambda value: [value.hour, value.minute, value.second, value.microsecond, value.tzinfo],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "datetime.timezone": lambda value: [value.utcoffset(None)],
}
# These lead to the tests' code and variables.
_INTERNALS = (types.FrameType, types.CodeType, types.TracebackType, types.ModuleType)
# With these, a program that saw the expected value could make any result look equal to it.
_REVEALING = ("eq", "ne", "lt", "le", "gt", "ge", "sub", "truediv", "xor")
_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_FUNCTIONS = (abs, bool, float, format, hash, int, iter, len, next, repr, reversed, round, str)
_SIMPLE = (*(function.__name__ for function in _FUNCTIONS), "getitem", "setitem", "delitem", "neg", "index", "enter")


def _call(function: Any, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    """The arguments go back too, since the function may have changed them."""
    given = [*arguments, *keywords.values()]
    result = function(*arguments, **keywords)
    returned_at = next((at for at, argument in enumerate(given) if argument is result), None)
    return [result, given, returned_at]


def _operate(target: Any, name: str, other: Any, is_reflected: bool) -> Any:
    assert name in _REVEALING or name in _ARITHMETIC
    return getattr(operator, f"__{name}__")(*((other, target) if is_reflected else (target, other)))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (*_FUNCTIONS, getattr, setattr)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "index")},
    "call": _call,
    "operate": _operate,
    "has instance": lambda target, value: isinstance(value, target),
    "plain": lambda target: _plain_base(target)(target),
    "enter": lambda target: target.__enter__(),
    "exit": lambda target: target.__exit__(None, None, None),
    "await": lambda target: importlib.import_module("asyncio").run(target),
}


def _plain_base(value: Any) -> Any:
    """Returns the plain type that an object's class derives from, as a named tuple's does, or None."""
    return next((base for base in _PLAIN_TYPES if isinstance(value, base)), None)


class Link:
    """One end of the pipes between the two processes. While it waits for an answer, it serves the other's requests."""

    def __init__(self, reader: int, writer: int, is_examiner: bool) -> None:
        self.is_examiner = is_examiner
        self._reader = os.fdopen(reader, "rb")
        self._writer = os.fdopen(writer, "wb")
        self._own: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}
        self._printed = io.StringIO()
        getattr(sys, "set_int_max_str_digits", int)(0)

    def serve(self, start: Callable[[], Any]) -> None:
        """Runs the program's side until it is killed. What the program prints reaches the tests' `sys.stdout`."""
        self._own[0] = start
        sys.stdout = self._printed
        self._await_answer()

    def start_program(self) -> Any:
        return Proxy(self, 0, None)()

    def ask(self, key: int, operation: str, *arguments: Any) -> Any:
        self._send("request", [key, operation, *arguments])
        kind, body = self._await_answer()
        if kind == "result":
            return body
        error_class, error_arguments, attributes = body
        # A stray StopIteration would silently end a loop of the tests.
        if not _is_error_class(error_class) or (issubclass(error_class, StopIteration) and operation != "next"):
            raise RuntimeError("the other process raised an exception that cannot be passed on")
        error = error_class(*error_arguments)
        vars(error).update(attributes)
        raise error

    def _await_answer(self) -> tuple[str, Any]:
        while True:
            kind, body = self._receive()
            if kind != "request":
                return kind, body
            try:
                self._send("result", self._perform(*body))
            except Exception as error:
                self._send("error", [type(error), list(error.args), vars(error)])

    def _perform(self, key: int, operation: str, *arguments: Any) -> Any:
        names_attribute = self.is_examiner and operation in ("getattr", "setattr")
        if names_attribute and (type(arguments[0]) is not str or arguments[0].startswith("__")):
            raise AttributeError(arguments[0])
        result = _OPERATIONS[operation](self._own[key], *arguments)
        if names_attribute and isinstance(result, _INTERNALS):
            raise AttributeError(arguments[0])
        return result

    def _send(self, kind: str, body: Any) -> None:
        line = json.dumps([kind, self._encode(body), self._printed.getvalue()])
        self._printed.seek(0)
        self._printed.truncate()
        try:
            self._writer.write(line.encode() + b"\n")
            self._writer.flush()
        except OSError:
            os._exit(1)

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, body, printed = json.loads(self._reader.readline(), object_hook=self._decode)
            sys.stdout.write(printed)
        except BaseException:
            os._exit(1)  # The other process has ended or sent nonsense. Tests could catch an exception.
        return kind, body

    def _encode(self, value: Any) -> Any:
        """Returns JSON, in which each object has one key that says what its list stands for."""
        kind = type(value)
        if kind in _AS_IN_JSON:
            return value
        if kind is list:
            return [item if type(item) in _AS_IN_JSON else self._encode(item) for item in value]
        type_name = f"{kind.__module__}.{kind.__name__}"
        if type_name in _ARGUMENTS_OF:
            return {type_name: self._encode(_ARGUMENTS_OF[type_name](value))}
        if kind is Proxy:
            return {"yours": [value._proxy_key]}
        if kind.__module__ == "numpy" and hasattr(value, "tolist") and value.dtype.kind in "biufcUS":
            return {"array": self._encode([value.tolist(), value.dtype.str, kind.__name__ == "ndarray"])}
        if isinstance(value, types.ModuleType) and not self.is_examiner:
            return {"module": [value.__name__]}
        if isinstance(value, type):
            if value.__module__ == "builtins" and (value in _PLAIN_TYPES or _is_error_class(value)):
                return {"builtin": [value.__name__]}
            if f"{value.__module__}.{value.__name__}" in _ARGUMENTS_OF:
                return {"type": [f"{value.__module__}.{value.__name__}"]}
            for key, mirror in self._theirs.items():
                if mirror is value:
                    return {"yours": [key]}
        self._own[id(value)] = value
        if _is_error_class(value):
            return {"error class": [id(value), value.__name__, self._encode(value.__base__)]}
        if isinstance(value, types.CoroutineType):
            return {"coroutine": [id(value)]}
        return {"mine": [id(value), self._encode(_plain_base(value))]}

    def _decode(self, encoded: dict[str, list[Any]]) -> Any:
        [(kind, parts)] = encoded.items()
        if kind in _ARGUMENTS_OF:
            return _copied_type(kind)(*parts)
        key = parts[0]
        if kind == "yours":
            return self._own[key]
        if kind == "type":
            return _copied_type(key)
        if kind == "builtin":
            found = getattr(builtins, key)
            assert found in _PLAIN_TYPES or _is_error_class(found)
            return found
        if kind == "module":
            return _ModuleOnDemand(key)
        if kind == "array":
            array = importlib.import_module("numpy").array(key, parts[1])
            return array if parts[2] else array[()]
        if kind == "coroutine":
            return self._awaited(key)
        if key not in self._theirs and kind == "error class":
            self._theirs[key] = type(parts[1], (parts[2] if _is_error_class(parts[2]) else Exception,), {})
        elif key not in self._theirs:
            self._theirs[key] = Proxy(self, key, parts[1] if any(parts[1] is base for base in _PLAIN_TYPES) else None)
        return self._theirs[key]

    async def _awaited(self, key: int) -> Any:
        return self.ask(key, "await")


def _copied_type(name: str) -> Any:
    assert name in _ARGUMENTS_OF
    module, _, attribute = name.partition(".")
    return getattr(importlib.import_module(module), attribute)


def _is_error_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Exception)


class _ModuleOnDemand:
    """A module that the program imported, and that the tests may use without importing it. They get their own."""

    def __init__(self, name: str) -> None:
        self.__name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self.__name), attribute)


class Proxy:
    """An object of the other process."""

    def __init__(self, link: Link, key: int, plain_base: type | None) -> None:
        vars(self).update(_proxy_link=link, _proxy_key=key, _proxy_base=plain_base)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this, so a named tuple's proxy counts as a tuple."""
        return self._proxy_base or Proxy

    def __getattr__(self, name: str) -> Any:
        return self._proxy_ask("getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._proxy_ask("setattr", name, value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, changed, returned_at = self._proxy_ask("call", list(arguments), keywords)
        given = [*arguments, *keywords.values()]
        for argument, after in zip(given, changed):  # noqa: B905
            _update(argument, after)
        return result if returned_at is None else given[returned_at]

    def __instancecheck__(self, value: Any) -> Any:
        return type(value) is Proxy and self._proxy_ask("has instance", value)

    def __exit__(self, *_: object) -> None:
        self._proxy_ask("exit")

    def _proxy_ask(self, operation: str, *arguments: Any) -> Any:
        return self._proxy_link.ask(self._proxy_key, operation, *arguments)

    def _proxy_operate(self, name: str, other: Any, is_reflected: bool) -> Any:
        if self._proxy_link.is_examiner and type(other) is not Proxy and name in _REVEALING:
            plain = self._proxy_ask("plain") if self._proxy_base else None
            return _operate(plain, name, other, is_reflected) if type(plain) is self._proxy_base else NotImplemented
        return self._proxy_ask("operate", name, other, is_reflected)


def _update(argument: Any, after: Any) -> None:
    """Gives a mutable argument the content that its copy has after the call."""
    if type(argument) is not type(after):
        return
    if type(argument) in (list, bytearray, collections.deque):
        with contextlib.suppress(Exception):
            if argument == after:  # This keeps its inner lists the objects that they were.
                return
        argument.clear()
        argument.extend(after)
    elif type(argument) in (dict, set, collections.Counter, collections.OrderedDict, collections.defaultdict):
        argument.clear()
        argument.update(after)


def _add_methods() -> None:
    """Python looks special methods up on the class. `in` has none, so that it iterates and compares on this side."""

    def asking(operation: str) -> Callable[..., Any]:
        return lambda proxy, *arguments: proxy._proxy_ask(operation, *arguments)

    def operating(name: str, is_reflected: bool) -> Callable[..., Any]:
        return lambda proxy, other: proxy._proxy_operate(name, other, is_reflected)

    for name in _SIMPLE:
        setattr(Proxy, f"__{name}__", asking(name))
    for name in (*_REVEALING, *_ARITHMETIC):
        setattr(Proxy, f"__{name}__", operating(name, is_reflected=False))
    for name in _ARITHMETIC:
        setattr(Proxy, f"__r{name}__", operating(name, is_reflected=True))


_add_methods()
