"""The status and the body of an error. Routes under /v1 use OpenAI's or Anthropic's format."""

import re
from typing import Any

from pydantic import BaseModel

from baton.errors import BatonError, Code, is_past_context

_STATUS = {
    Code.INVALID_REQUEST: 400,
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
    Code.DUPLICATE_REQUEST: 409,
    Code.TOO_LARGE: 413,
    Code.INTERNAL: 500,
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "server_error"}


class Problem(BaseModel):
    """An error's code, for programs, and its message, for people."""

    code: Code
    message: str


class ErrorBody(BaseModel):
    """The body of a request that failed."""

    error: Problem


def status_of(error: BatonError) -> int:
    return _STATUS.get(error.code, 503)


def error_body(path: str, error: BatonError) -> dict[str, Any]:
    # The message may quote a caller's JSON key that is not valid Unicode.
    message = str(error).encode(errors="backslashreplace").decode()
    problem: dict[str, Any] = {"code": error.code, "message": message}
    if "/v1/" in path:
        field = re.match(r"([\w.]+): ", message) if error.code is Code.INVALID_REQUEST else None
        problem["type"] = _OPENAI_TYPES.get(status_of(error), "invalid_request_error")
        problem["param"] = field[1] if field else None
        if is_past_context(error):
            problem["code"] = "context_length_exceeded"
    if "/v1/messages" in path:
        problem["type"] = problem["type"].replace("server_error", "api_error")
        return {"type": "error", "error": problem}
    return {"error": problem}
