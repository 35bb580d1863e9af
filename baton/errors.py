"""Errors: the one exception that Baton's calls raise, its stable codes, and writes whose failures name the file."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Any


class Code(StrEnum):
    """The stable name of a kind of failure, which also says whether a retry can help."""

    INVALID_REQUEST = "invalid_request"
    DUPLICATE_REQUEST = "duplicate_request"
    TOO_LARGE = "too_large"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    OVERLOADED = "overloaded"
    NO_REPLICA = "no_replica"
    STALE_REPLICA = "stale_replica"
    UNREACHABLE = "unreachable"
    BUSY = "busy"
    REFUSED = "refused"
    SUPERSEDED = "superseded"
    TRANSFER_FAILED = "transfer_failed"
    OUTCOME_UNKNOWN = "outcome_unknown"
    TRAINER_RESTARTED = "trainer_restarted"
    INTERNAL = "internal"


_PERMANENT = {
    Code.INVALID_REQUEST,
    Code.DUPLICATE_REQUEST,
    Code.TOO_LARGE,
    Code.UNAUTHENTICATED,
    Code.FORBIDDEN,
    Code.REFUSED,
    Code.TRAINER_RESTARTED,
    Code.INTERNAL,
}


_CONTEXT_IS = "This model's maximum context length is"


class BatonError(Exception):
    """A call failed. `code` is stable; the message names the cause."""

    def __init__(self, message: str, code: Code = Code.INTERNAL) -> None:
        super().__init__(message)
        self.code = code

    @property
    def retryable(self) -> bool:
        return self.code not in _PERMANENT


def invalid(message: str) -> BatonError:
    return BatonError(message, Code.INVALID_REQUEST)


def context_full(prompt_size: str, context: int) -> ValueError:
    """Agent harnesses look for these words of Anthropic's and OpenAI's errors, and then shorten their history."""
    return ValueError(f"prompt is too long: {prompt_size} > {context - 1} maximum. {_CONTEXT_IS} {context} tokens")


def context_too_short(prompt_tokens: int, max_tokens: int, context: int) -> ValueError:
    excess = f"input length and `max_tokens` exceed context limit: {prompt_tokens} + {max_tokens} > {context}"
    return ValueError(f"max_tokens: {excess}. {_CONTEXT_IS} {context} tokens")


def is_past_context(error: BatonError) -> bool:
    """Only an error's code and message travel from a replica, so its words say whether it is one of the two above."""
    return error.code is Code.INVALID_REQUEST and _CONTEXT_IS in str(error)


def one_line(error: BaseException) -> str:
    """Returns the message on one line, with the exception's type if the message may be unclear alone."""
    message = " ".join(str(error).split())
    if isinstance(error, BatonError | ValueError | WriteError) and message:
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def printable(text: str) -> str:
    """Escapes control characters other than line breaks and tabs, so that text cannot command a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)


@contextlib.contextmanager
def writing(path: os.PathLike[str]) -> Iterator[None]:
    """Turns a failed write into a WriteError that names the file, even if a library wrapped the OSError."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__
        # Rust libraries raise no OSError, but put "os error" in the message.
        if cause is None and "os error" not in str(error):
            raise
        if isinstance(cause, WriteError):
            raise cause from None
        raise WriteError(
            f"cannot write {os.fspath(path)}: {getattr(cause, 'strerror', None) or cause or error}"
        ) from error


def write_atomically(path: Path, data: bytes) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(data)
        partial.replace(path)


class WriteError(OSError):
    """A write failed. The message names the file and the cause."""


def describe_invalid(problems: Iterable[Mapping[str, Any]]) -> str:
    lines = []
    for problem in list(problems)[:3]:
        path = list(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = "unknown key"
        else:  # Drop the union member names, such as `list[int]`, that pydantic adds to a field's path.
            path = [part for part in path if "[" not in part]
        field = ".".join(path)[:200]
        lines.append(f"{field}: {message}" if field else message)
    return "; ".join(lines)
