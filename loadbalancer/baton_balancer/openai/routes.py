"""`/v1/chat/completions`, `/v1/completions` and `/v1/models`."""

import time
import uuid

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from baton import wire
from baton.errors import BatonError, Code
from baton.limits import limits
from baton.request import GenerateRequest
from baton.serving.call import Call
from baton.serving.http import STREAMS
from baton.serving.replies import reply
from baton.tool_calls import Parser
from baton_balancer.balancer import Balancer
from baton_balancer.openai.answers import ChatAnswer, CompletionAnswer
from baton_balancer.openai.requests import ChatRequest, CompletionRequest


def add_openai_routes(app: FastAPI, balancer: Balancer, parser: Parser) -> None:
    started = int(time.time())

    @app.post("/v1/chat/completions", responses=STREAMS)
    async def chat(body: ChatRequest, request: Request) -> Response:
        name = body.request_id or f"chatcmpl-{uuid.uuid4().hex}"
        calls = _calls(body.choices(name), body.top_logprobs if body.logprobs or body.top_logprobs else None)
        answer = ChatAnswer(body, name, calls, lambda: balancer.model, parser)
        return await reply(request, balancer.dispatcher, calls, answer, body.stream)

    @app.post("/v1/completions", responses=STREAMS)
    async def complete(body: CompletionRequest, request: Request) -> Response:
        name = body.request_id or f"cmpl-{uuid.uuid4().hex}"
        calls = _calls(body.choices(name), body.logprobs)
        answer = CompletionAnswer(body, name, calls, lambda: balancer.model)
        return await reply(request, balancer.dispatcher, calls, answer, body.stream)

    @app.get("/v1/models")
    async def models() -> JSONResponse:
        model = {"id": balancer.model, "object": "model", "created": started, "owned_by": "baton"}
        return JSONResponse({"object": "list", "data": [model] if balancer.model else []})


def _calls(choices: list[GenerateRequest], top_logprobs: int | None) -> list[Call]:
    """Each choice holds a copy of its prompt, so a body within its limit can still be too much."""
    calls, size = [], 0
    for choice in choices:
        calls.append(Call(wire.encode_request(choice), top_logprobs))
        size += calls[-1].request.ByteSize()
        if size > 4 * limits().body_bytes:
            raise BatonError(f"n: its copies of the prompt are over {4 * limits().body_megabytes:g} MB", Code.TOO_LARGE)
    return calls
