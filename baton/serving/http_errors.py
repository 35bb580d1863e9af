"""HTTP error responses: a status, a stable error code and a one-line message.

Routes under /v1 use OpenAI's or Anthropic's error format.
"""

import re
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from baton.errors import BatonError, Code

_STATUS = {
    Code.INVALID_REQUEST: 400,
    Code.UNAUTHENTICATED: 401,
    Code.FORBIDDEN: 403,
    Code.DUPLICATE_REQUEST: 409,
    Code.TOO_LARGE: 413,
    Code.INTERNAL: 500,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "server_error"}


class Problem(BaseModel):
    code: Code
    message: str


class ErrorBody(BaseModel):
    error: Problem


def error_body(path: str, error: BatonError) -> dict[str, Any]:
    # The message may quote a caller's JSON key that is not valid Unicode.
    message = str(error).encode(errors="backslashreplace").decode()
    problem: dict[str, Any] = {"code": error.code, "message": message}
    if "/v1/" in path:
        field = re.match(r"([\w.]+): ", message) if error.code is Code.INVALID_REQUEST else None
        problem["type"] = _OPENAI_TYPES.get(_STATUS.get(error.code, 503), "invalid_request_error")
        problem["param"] = field[1] if field else None
    if path.endswith("/v1/messages"):
        problem["type"] = problem["type"].replace("server_error", "api_error")
        return {"type": "error", "error": problem}
    return {"error": problem}


def error_response(
    path: str, error: BatonError, status: int | None = None, headers: dict[str, str] | None = None
) -> web.Response:
    status = status or _STATUS.get(error.code, 503)
    return web.json_response(error_body(path, error), status=status, headers=headers or _HEADERS.get(status))
