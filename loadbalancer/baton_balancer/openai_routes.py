"""`/v1/chat/completions`, `/v1/completions` and `/v1/models`."""

import copy
import time
import uuid
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from baton import wire
from baton.errors import BatonError, Code
from baton.limits import limits
from baton.serving.call import Call
from baton.serving.http import STREAMS
from baton.serving.openai.answers import ChatAnswer, CompletionAnswer
from baton.serving.openai.requests import ChatRequest, CompletionRequest
from baton.serving.replies import reply
from baton_balancer.balancer import Balancer


def add_openai_routes(app: FastAPI, balancer: Balancer, tool_parser: str) -> None:
    started = int(time.time())

    @app.post("/v1/chat/completions", responses=STREAMS)
    async def chat(body: ChatRequest) -> Response:
        name = body.request_id or f"chatcmpl-{uuid.uuid4().hex}"
        calls = _calls(name, body, body.top_logprobs if body.logprobs or body.top_logprobs else None)
        answer = ChatAnswer(body, name, calls, lambda: balancer.model, tool_parser)
        return reply(balancer.dispatcher, calls, answer, body.stream)

    @app.post("/v1/completions", responses=STREAMS)
    async def complete(body: CompletionRequest) -> Response:
        name = body.request_id or f"cmpl-{uuid.uuid4().hex}"
        calls = _calls(name, body, body.logprobs)
        answer = CompletionAnswer(body, name, calls, lambda: balancer.model)
        return reply(balancer.dispatcher, calls, answer, body.stream)

    def described() -> dict[str, Any]:
        return {"id": balancer.model, "object": "model", "created": started, "owned_by": "baton"}

    @app.get("/v1/models")
    async def models() -> JSONResponse:
        return JSONResponse({"object": "list", "data": [described()] if balancer.model else []})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> JSONResponse:
        """Every name means the served model."""
        return JSONResponse(described())


def _calls(name: str, body: ChatRequest | CompletionRequest, top_logprobs: int | None) -> list[Call]:
    """Each choice holds a copy of its prompt, so a body within its limit can still be too much."""
    choices, calls, size = body.choices(name), [], 0
    for first in range(0, len(choices), body.n):
        shared = wire.encode_request(choices[first])
        size += shared.ByteSize() * body.n
        if size > 4 * limits().body_bytes:
            raise BatonError(f"n: its copies of the prompt are over {4 * limits().body_megabytes:g} MB", Code.TOO_LARGE)
        for choice in choices[first : first + body.n]:
            request = copy.copy(shared)
            request.request_id = choice.request_id or ""
            if choice.sampling_params.seed is not None:
                request.sampling_params.seed = choice.sampling_params.seed
            calls.append(Call(request, top_logprobs, part_of=name, keeps_markup=isinstance(body, ChatRequest)))
    return calls
