"""The `/v1` routes: one for each API format, and `/v1/models`."""

import copy
import time
import uuid
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from baton import wire
from baton.errors import BatonError, Code
from baton.limits import limits
from baton.serving.api import ROUTES
from baton.serving.api.base import ApiRequest, Reply
from baton.serving.call import Call
from baton.serving.http import STREAMS
from baton.serving.replies import reply
from baton_balancer.balancer import Balancer


def add_api_routes(app: FastAPI, balancer: Balancer, tool_parser: str) -> None:
    started = int(time.time())

    def add_route(path: str, kind: type[ApiRequest]) -> None:
        async def generate(body: ApiRequest) -> Response:
            name = body.request_id or body.ID_PREFIX + uuid.uuid4().hex
            calls = _calls(name, body)
            answer = body.answer(Reply(name, calls, lambda: balancer.model, tool_parser))
            return reply(balancer.dispatcher, calls, answer, body.stream)

        generate.__annotations__["body"] = kind
        app.post(path, name=kind.__name__, responses=STREAMS)(generate)

    for route in ROUTES.items():
        add_route(*route)

    def described() -> dict[str, Any]:
        return {"id": balancer.model, "object": "model", "created": started, "owned_by": "baton"}

    @app.get("/v1/models")
    async def models() -> JSONResponse:
        return JSONResponse({"object": "list", "data": [described()] if balancer.model else []})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> JSONResponse:
        """Every name means the served model."""
        return JSONResponse(described())


def _calls(name: str, body: ApiRequest) -> list[Call]:
    """Each choice holds a copy of its prompt, so a body within its limit can still be too much."""
    calls, size, extras = [], 0, body.extras
    for choices in body.choices(name):
        shared = wire.encode_request(choices[0])
        size += shared.ByteSize() * len(choices)
        if size > 4 * limits().body_bytes:
            raise BatonError(f"n: its copies of the prompt are over {4 * limits().body_megabytes:g} MB", Code.TOO_LARGE)
        for choice in choices:
            request = copy.copy(shared)
            request.request_id = choice.request_id or ""
            if choice.sampling_params.seed is not None:
                request.sampling_params.seed = choice.sampling_params.seed
            calls.append(Call(request, extras, part_of=name))
    return calls
