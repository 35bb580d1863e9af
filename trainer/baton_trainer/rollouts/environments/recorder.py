"""The OpenAI-style API that an agent calls in one episode. Every call is recorded as token ids, for training.

The run's sampling settings replace the agent's, and the run's `max_tokens` caps every call. A call with
structured output is honoured, but its tokens are not trained on.
"""

import contextlib
import dataclasses
import secrets
import uuid
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response

from baton.errors import invalid, one_line
from baton.request import GenerateRequest
from baton.runtime import addresses, tasks
from baton.runtime.access import Keys
from baton.serving.api.base import ApiRequest, Reply
from baton.serving.call import Call, Delta
from baton.serving.http.app import create_app
from baton.serving.http.listener import http_listener
from baton.serving.http.replies import EVENT_STREAM, json_response
from baton.serving.http.v1_routes import V1_ROUTER, ModelCard
from baton.v1 import rollout_pb2
from baton_trainer.rollouts.environments.policy import Policy

_MODEL = "policy"


@contextlib.asynccontextmanager
async def recording(policy: Policy, max_calls: int) -> AsyncIterator[str]:
    """Serves one episode's API and yields its base URL, whose random path keeps other local programs out."""
    base = f"/{secrets.token_hex(16)}"
    app = create_app("Baton recorder", [], keys=Keys(), responder=_Recorder(policy, max_calls))
    app.mount(base, V1_ROUTER)  # Including the router would build its routes again for each episode.
    async with http_listener(addresses.ANY_LOOPBACK_PORT, app, tls_if_set=False) as address:
        yield f"http://{address}{base}"


class _Recorder:
    """Answers an agent's calls through the episode's policy, which keeps their tokens."""

    def __init__(self, policy: Policy, max_calls: int) -> None:
        self._policy = policy
        self._calls_left = max_calls

    def model_card(self) -> ModelCard:
        return ModelCard(id=_MODEL)

    async def respond(self, body: ApiRequest, path: str) -> Response:
        try:
            return await self._answer(body)
        except ValueError as error:
            raise invalid(one_line(error)) from None

    async def _answer(self, body: ApiRequest) -> Response:
        name = body.ID_PREFIX + uuid.uuid4().hex
        choices = [choice for of_prompt in body.choices(name) for choice in of_prompt]
        if body.extras.top_logprobs is not None or body.extras.prompt_logprobs is not None:
            raise ValueError("logprobs: an agent in training finds them in each choice's `log_probs`")
        self._calls_left -= len(choices)
        if self._calls_left < 0:
            self._policy.note_out_of_calls()
            raise ValueError("this episode has used up its calls (environment.arguments.max_calls)")
        deltas = await tasks.all_of(self._generate(choice) for choice in choices)
        answer = body.answer(Reply(name, [delta.call for delta in deltas], lambda: _MODEL))
        if not body.stream:
            return json_response(answer.whole(deltas))
        events = list(answer.opening_events())
        events += [event for index, delta in enumerate(deltas) for event in answer.events(index, delta)]
        events += answer.closing_events()
        return Response(answer.encode(events, is_last=True), media_type=EVENT_STREAM)

    async def _generate(self, request: GenerateRequest) -> Delta:
        formatter = self._policy.formatter
        settings = request.sampling_params
        prompt_ids: Any = request.prompt_ids
        if request.messages:
            formatter.encoder.check_template_arguments(request.chat_template_kwargs)
            chat = [message.model_dump(exclude_none=True) for message in request.messages]
            self._policy.offer(request.tools)
            prompt_ids = formatter.encode(chat, len(request.images), request.tools, **request.chat_template_kwargs)
        elif request.prompt:
            prompt_ids = formatter.encoder.encode(request.prompt)
        reply = await self._policy.generate_structured(
            prompt_ids, request.images, settings.max_tokens, settings.stop or None, settings.structured_outputs
        )
        response = rollout_pb2.GenerateResponse(**dataclasses.asdict(reply))
        if request.messages:
            read = formatter.read(reply)
            response.text = read.to_parse if formatter.format.reasoning else read.marked
        return Delta.all_of(Call.ended_with(response, formatter.format))
