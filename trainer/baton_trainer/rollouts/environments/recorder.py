"""The `/v1` routes for one episode. Every call goes through the episode's policy, and so is kept as token ids.

The run's sampling settings replace the agent's, and its `max_tokens` is the most that a call gets. A call with
structured output is honoured, but its tokens are not trained on.
"""

import contextlib
import dataclasses
import functools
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
from baton.serving.api import ROUTES
from baton.serving.api.base import ApiRequest, Reply
from baton.serving.call import Call
from baton.serving.feed import Piece
from baton.serving.http_errors import error_response
from baton.serving.listeners import http_listener
from baton.v1 import rollout_pb2
from baton_trainer.rollouts.environments.policy import BuiltInPolicy

_MODEL = "policy"


@contextlib.asynccontextmanager
async def recording(policy: BuiltInPolicy, max_calls: int) -> AsyncIterator[str]:
    """Yields the URL under which `/v1` lies. Its secret part keeps other local programs out."""
    recorder, base = _Recorder(policy, max_calls), f"/{secrets.token_hex(16)}"
    routes = [Route(path, functools.partial(recorder.answer, path), methods=["POST"]) for path in ROUTES]
    models = {"object": "list", "data": [{"id": _MODEL, "object": "model", "created": 0, "owned_by": "baton"}]}
    app = Starlette(routes=[Mount(base, routes=[*routes, Route("/v1/models", lambda _: JSONResponse(models))])])
    async with http_listener(addresses.ANY_LOOPBACK_PORT, app, tls_if_set=False) as address:
        yield f"http://{address}{base}"


class _Recorder:
    def __init__(self, policy: BuiltInPolicy, max_calls: int) -> None:
        self._policy = policy
        self._calls_left = max_calls

    async def answer(self, path: str, request: Request) -> Response:
        try:
            return await self._answer(ROUTES[path].parse(json.loads(await request.body())))
        except BatonError as error:
            return error_response(path, error)
        except ValueError as error:
            return error_response(path, BatonError(one_line(error), Code.INVALID_REQUEST))

    async def _answer(self, body: ApiRequest) -> Response:
        name = body.ID_PREFIX + uuid.uuid4().hex
        choices = [choice for of_prompt in body.choices(name) for choice in of_prompt]
        wants_details = body.extras.top_logprobs or getattr(body, "logprobs", None)
        if wants_details or body.extras.prompt_logprobs is not None:
            raise ValueError("logprobs: an agent in training finds them in each choice's `log_probs`")
        self._calls_left -= len(choices)
        if self._calls_left < 0:
            raise ValueError("this episode has used up its calls (environment.arguments.max_calls)")
        pieces = await tasks.all_of(self._generate(choice) for choice in choices)
        answer = body.answer(Reply(name, [piece.call for piece in pieces], lambda: _MODEL))
        if not body.stream:
            return JSONResponse(answer.whole(pieces))
        events = list(answer.opening_events())
        events += [event for index, piece in enumerate(pieces) for event in answer.events(index, piece)]
        events += answer.closing_events()
        return Response(answer.encode(events, is_last=True), media_type="text/event-stream")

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
        reply = await self._policy.generate_structured(
            prompt_ids, request.images, settings.max_tokens, settings.stop or None, settings.structured_outputs
        )
        response = rollout_pb2.GenerateResponse(**dataclasses.asdict(reply))
        if request.messages:
            read = prompting.read(reply)
            response.text = read.to_parse if prompting.format.reasoning else read.marked
        return Piece.all_of(Call.ended_with(response, prompting.format))
