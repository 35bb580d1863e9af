"""The OpenAI routes for one episode. Every call goes through its policy, and so is kept as token ids.

The run's temperature replaces the agent's, and its `max_tokens` is the most that a call gets.
"""

import contextlib
import dataclasses
import json
import secrets
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route

from baton import BatonError, addresses, tasks
from baton.errors import Code, one_line
from baton.request import GenerateRequest
from baton.serving.call import Call
from baton.serving.feed import Piece
from baton.serving.http_errors import error_response
from baton.serving.listeners import http_listener
from baton.serving.openai.answers import ChatAnswer, CompletionAnswer
from baton.serving.openai.requests import ChatRequest, CompletionRequest
from baton.serving.replies import END_OF_STREAM, encode_events
from baton.v1 import rollout_pb2
from baton_trainer.rollouts.environments.policy import BuiltInPolicy

_MODEL = "policy"


@contextlib.asynccontextmanager
async def recording(policy: BuiltInPolicy, max_calls: int) -> AsyncIterator[str]:
    """Yields the base URL. Its secret part keeps other local programs out."""
    recorder, base = _Recorder(policy, max_calls), f"/{secrets.token_hex(16)}/v1"
    routes = [Route(path, recorder.answer, methods=["POST"]) for path in ("/chat/completions", "/completions")]
    models = {"object": "list", "data": [{"id": _MODEL, "object": "model", "created": 0, "owned_by": "baton"}]}
    app = Starlette(routes=[Mount(base, routes=[*routes, Route("/models", lambda _: JSONResponse(models))])])
    async with http_listener(addresses.ANY_LOOPBACK_PORT, app, tls_if_set=False) as address:
        yield f"http://{address}{base}"


class _Recorder:
    def __init__(self, policy: BuiltInPolicy, max_calls: int) -> None:
        self._policy = policy
        self._calls_left = max_calls

    async def answer(self, request: Request) -> Response:
        try:
            kind = ChatRequest if request.scope["path"].endswith("/chat/completions") else CompletionRequest
            return await self._answer(kind.parse(json.loads(await request.body())))
        except BatonError as error:
            return error_response("/v1/", error)
        except ValueError as error:
            return error_response("/v1/", BatonError(one_line(error), Code.INVALID_REQUEST))

    async def _answer(self, body: ChatRequest | CompletionRequest) -> Response:
        choices = body.choices(name := f"chatcmpl-{uuid.uuid4().hex}")
        if body.logprobs or getattr(body, "top_logprobs", 0):
            raise ValueError("logprobs: an agent in training finds them in each choice's `log_probs`")
        self._calls_left -= len(choices)
        if self._calls_left < 0:
            raise ValueError("this episode has used up its calls (environment.arguments.max_calls)")
        pieces = await tasks.all_of(self._generate(choice) for choice in choices)
        calls = [piece.call for piece in pieces]
        form = (
            ChatAnswer(body, name, calls, lambda: _MODEL, "auto")
            if isinstance(body, ChatRequest)
            else CompletionAnswer(body.model_copy(update={"logprobs": None}), name, calls, lambda: _MODEL)
        )
        if not body.stream:
            return JSONResponse(form.whole(pieces))
        events = [event for index, piece in enumerate(pieces) for event in form.events(index, piece)]
        return Response(
            encode_events([*form.opening_events(), *events, *form.closing_events()]) + END_OF_STREAM,
            media_type="text/event-stream",
        )

    async def _generate(self, request: GenerateRequest) -> Piece:
        prompting, settings = self._policy.prompting, request.sampling_params
        prompt_ids: Any = request.prompt_ids
        if request.messages:
            prompting.encoder.check_template_arguments(request.chat_template_kwargs)
            chat = [message.model_dump(exclude_none=True) for message in request.messages]
            self._policy.offer(request.tools)
            prompt_ids = prompting.encode(chat, len(request.images), request.tools, **request.chat_template_kwargs)
        elif request.prompt:
            prompt_ids = prompting.encoder.encode(request.prompt)
        reply = await self._policy.generate(
            prompt_ids, images=request.images, max_tokens=settings.max_tokens, stop=settings.stop or None
        )
        response = rollout_pb2.GenerateResponse(**dataclasses.asdict(reply))
        if request.messages:
            read = prompting.read(reply)
            response.text = read.to_parse if prompting.format.reasoning else read.marked
        return Piece.all_of(Call.ended_with(response, prompting.format))
