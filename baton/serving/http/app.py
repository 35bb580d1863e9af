"""Builds a service's FastAPI app. Every failure becomes a status, a stable code and a one-line message."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Lifespan

from baton.errors import BatonError, describe_invalid, invalid
from baton.runtime.access import Keys, Scope
from baton.serving.api.errors import ErrorBody, error_body, status_of
from baton.serving.http.access import Access, RequiredKey, check_host
from baton.serving.http.bodies import JsonRoute

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def router_for(scope: Scope) -> APIRouter:
    """Returns a router whose routes need the key of `scope`."""
    guard = check_host if scope is Scope.OPEN else RequiredKey(scope)
    failure = {"model": ErrorBody, "description": "The request failed, and the message names the cause."}
    return APIRouter(route_class=JsonRoute, dependencies=[Depends(guard)], responses={"default": failure})


def create_app(
    title: str,
    routers: Sequence[APIRouter],
    *,
    keys: Keys | None = None,
    any_host: bool = False,
    lifespan: Lifespan[FastAPI] | None = None,
    **state: Any,
) -> FastAPI:
    """`state` holds what the routers' dependencies look up. The keys default to those in the environment."""
    # FastAPI's own documentation pages load scripts from other hosts, and its schema's route checks no `Host`.
    app = FastAPI(title=title, version="1", lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.access = Access(keys or Keys.from_environment(), any_host)
    for name, value in state.items():
        setattr(app.state, name, value)
    for router in routers:
        app.include_router(router)
    app.exception_handler(BatonError)(_answer_failure)
    app.exception_handler(RequestValidationError)(_answer_invalid_body)
    app.exception_handler(HTTPException)(_answer_unknown_route)
    return app


async def _answer_failure(request: Request, error: BatonError) -> Response:
    error.__traceback__ = None  # The traceback would keep the request alive in a reference cycle.
    status = status_of(error)
    return _error_response(request, error, status, _ERROR_HEADERS.get(status))


async def _answer_invalid_body(request: Request, error: RequestValidationError) -> Response:
    error.__traceback__ = None
    # FastAPI begins each problem's location with "body".
    problems = (problem | {"loc": problem["loc"][1:]} for problem in error.errors())
    return await _answer_failure(request, invalid(describe_invalid(problems)))


async def _answer_unknown_route(request: Request, error: HTTPException) -> Response:
    problem = invalid(f"{request.method} {request.scope['path']!r}: {error.detail}")
    return _error_response(request, problem, error.status_code, error.headers)


def _error_response(request: Request, error: BatonError, status: int, headers: Mapping[str, str] | None) -> Response:
    return JSONResponse(error_body(request.scope["path"], error), status, headers)
