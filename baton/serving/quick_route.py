"""A route that skips FastAPI's dependency solver, which costs more than all the rest of a request."""

from collections.abc import Callable, Coroutine
from typing import Any, get_type_hints

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute


class QuickRoute(APIRoute):
    """For an endpoint `(body: Model, request: Request)`. A body that is not plainly valid takes FastAPI's own path."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        thorough, hints = super().get_route_handler(), get_type_hints(self.endpoint)
        if hints.keys() != {"body", "request", "return"}:
            return thorough

        async def quick(request: Request) -> Response:
            try:
                is_json = request.headers.get("content-type") == "application/json"
                body = hints["body"].model_validate(msgspec.json.decode(await request.body())) if is_json else None
            except (ValueError, RecursionError, msgspec.MsgspecError):
                body = None
            response: Response = await (thorough(request) if body is None else self.endpoint(body, request))
            return response

        return quick
