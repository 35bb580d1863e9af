"""Errors over HTTP: a status, a stable code and one line. Under /v1 they also have the fields of that API."""

import re
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from baton import limits
from baton.errors import BatonError, Code, describe_invalid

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
    message = str(error).encode(errors="backslashreplace").decode()  # It may quote a key that is not valid text.
    problem: dict[str, Any] = {"code": error.code, "message": message}
    if path.startswith("/v1/"):
        field = re.match(r"([\w.]+): ", message) if error.code is Code.INVALID_REQUEST else None
        problem["type"] = _OPENAI_TYPES.get(_STATUS.get(error.code, 503), "invalid_request_error")
        problem["param"] = field and field[1]
    if path == "/v1/messages":
        problem["type"] = problem["type"].replace("server_error", "api_error")
        return {"type": "error", "error": problem}
    return {"error": problem}


def error_response(path: str, error: BatonError, status: int | None = None) -> JSONResponse:
    status = status or _STATUS.get(error.code, 503)
    return JSONResponse(error_body(path, error), status, _HEADERS.get(status))


def report_errors(app: FastAPI) -> None:
    @app.exception_handler(BatonError)
    async def failed(request: Request, error: BatonError) -> JSONResponse:
        return error_response(request.scope["path"], error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        problems = [{**problem, "loc": problem["loc"][1:] or ("body",)} for problem in error.errors()[:3]]
        if problems[0]["type"] == "json_invalid":
            message = f"the body is not JSON: {problems[0]['ctx']['error']}"
        else:
            message = describe_invalid(problems)
        return error_response(request.scope["path"], BatonError(message, Code.INVALID_REQUEST))

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> JSONResponse:
        path = request.scope["path"]
        message = f"{request.method} {path!r}: {error.detail}"
        if isinstance(error.__cause__, RecursionError):
            message = f"the body is nested more than {limits.JSON_DEPTH} deep"
        response = error_response(path, BatonError(message, Code.INVALID_REQUEST), error.status_code)
        response.headers.update(error.headers or {})
        return response
