"""Answers OpenAI's and Anthropic's requests from the fleet."""

import copy
import os
import time

from fastapi import Response

from baton import wire
from baton.errors import BatonError, Code
from baton.runtime.limits import limits
from baton.serving.api.base import ApiRequest, Reply
from baton.serving.call import Call
from baton.serving.http.replies import reply
from baton.serving.http.v1_routes import ModelCard
from baton_balancer.balancer import Balancer


class FleetResponder:
    """Turns a request into one generate call for each completion, and the calls' tokens into its answer."""

    def __init__(self, balancer: Balancer, tool_parser: str) -> None:
        self._balancer = balancer
        self._tool_parser = tool_parser
        self._started = int(time.time())

    def model_card(self) -> ModelCard:
        return ModelCard(id=self._balancer.model, created=self._started)

    async def respond(self, body: ApiRequest, path: str) -> Response:
        name = body.request_id or body.ID_PREFIX + os.urandom(16).hex()
        calls = _calls(name, body)
        answer = body.answer(Reply(name, calls, lambda: self._balancer.model, self._tool_parser))
        return await reply(self._balancer.dispatcher, calls, answer, body.stream, path)


def _calls(name: str, body: ApiRequest) -> list[Call]:
    """Builds one generate call per completion. Raises if the prompt's copies exceed the size limit."""
    calls = []
    size = 0
    extras = body.extras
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
