"""Reads a request's JSON body within the limits on its size and time, before FastAPI validates it."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from baton.errors import invalid
from baton.runtime.limits import JSON_DEPTH, check_json_size, limits, timeouts


class JsonRoute(APIRoute):
    """A route whose body is JSON whatever its content type, since plain `curl -d` calls it a form.

    FastAPI would read a body of any size, and would do so before it runs the dependency that checks the key.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle

        async def read_and_handle(request: Request) -> Response:
            for guard in self.dependencies:
                assert guard.dependency is not None
                await guard.dependency(request)
            _refuse_forms_of_browsers(request)
            return await handle(_ParsedRequest(request, _parse(await _read(request))))

        return read_and_handle


class _ParsedRequest(Request):
    """A request that holds its parsed body and not the bytes, which a long generation would keep in memory."""

    def __init__(self, request: Request, fields: dict[str, Any]) -> None:
        MutableHeaders(scope=request.scope)["Content-Type"] = "application/json"
        super().__init__(request.scope, request.receive)
        self._fields = fields

    async def body(self) -> bytes:
        """FastAPI only looks whether this is empty, and then calls `json`."""
        return b"{}"

    async def json(self) -> dict[str, Any]:
        return self._fields


def _refuse_forms_of_browsers(request: Request) -> None:
    """A browser, which sends Origin, must declare JSON. Otherwise any web page could forge a request with a form."""
    media_type = request.headers.get("Content-Type", "").partition(";")[0]
    if "Origin" in request.headers and media_type.strip().lower() != "application/json":
        raise invalid("the body must have the content type application/json")


async def _read(request: Request) -> bytes:
    limits().check_body(int(request.headers.get("Content-Length", 0)))
    loop = asyncio.get_running_loop()
    seconds = timeouts().transfer
    body = bytearray()
    try:
        async with asyncio.timeout(seconds) as deadline:
            async for part in request.stream():
                body += part
                limits().check_body(len(body))
                if part:
                    deadline.reschedule(loop.time() + seconds)
    except TimeoutError:
        raise invalid(f"the body stalled for {seconds:g} s") from None
    except ClientDisconnect:
        raise invalid("the body was cut off") from None
    return bytes(body)


def _parse(body: bytes) -> dict[str, Any]:
    check_json_size(body)
    try:
        fields = json.loads(body)
    except RecursionError:
        raise invalid(f"the body is nested more than {JSON_DEPTH} deep") from None
    except ValueError as error:
        raise invalid(f"the body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise invalid("the body must be a JSON object")
    return fields
