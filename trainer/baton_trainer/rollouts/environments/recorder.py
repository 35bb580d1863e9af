"""The API that an agent calls in one episode. Every call is recorded as token ids, for training.

The run's sampling settings replace the agent's, and the run's `max_tokens` caps every call. A call that `tool_choice`
asks for is sampled without a grammar, so that it is trained. A schema is honoured, but its tokens are not trained on.
"""

import contextlib
import dataclasses
import secrets
import uuid
from collections.abc import AsyncIterator

from fastapi import Response

from baton.errors import invalid, is_past_context, one_line
from baton.model.chat_format import Chat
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
from baton_trainer.rollouts.environments.conversation import TurnRequest
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.rollouts.environments.splicing import Splicer

_MODEL = "policy"


@dataclasses.dataclass(frozen=True)
class RecorderAddress:
    """Where on loopback an episode's API is. Its random path keeps other local programs out."""

    port: int
    path: str

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}{self.path}"


@contextlib.asynccontextmanager
async def recording(policy: Policy, max_calls: int) -> AsyncIterator[RecorderAddress]:
    base = f"/{secrets.token_hex(16)}"
    app = create_app("Baton recorder", [], keys=Keys(), responder=_Recorder(policy, max_calls))
    app.mount(base, V1_ROUTER)  # Including the router would build its routes again for each episode.
    async with http_listener(addresses.ANY_LOOPBACK_PORT, app, tls_if_set=False) as address:
        yield RecorderAddress(addresses.split(address)[1], base)


class _Recorder:
    """Answers an agent's calls through the episode's policy, which keeps their tokens."""

    def __init__(self, policy: Policy, max_calls: int) -> None:
        self._policy = policy
        self._formatter = policy.formatter
        self._splicer = Splicer(policy.formatter)
        self._calls_left = max_calls

    def model_card(self) -> ModelCard:
        return ModelCard(id=_MODEL)

    async def respond(self, body: ApiRequest, path: str) -> Response:
        try:
            return await self._answer(body)
        except ValueError as error:
            refusal = invalid(one_line(error))
        if is_past_context(refusal):
            self._policy.note_ran_out()
            answer = body.answer(Reply(body.ID_PREFIX, [Call(rollout_pb2.GenerateRequest())], lambda: _MODEL))
            if body.stream and answer.STREAMS_FULL_CONTEXT:
                events = [*answer.opening_events(), *answer.error_events(path, refusal)]
                return Response(answer.encode(events, is_last=True), media_type=EVENT_STREAM)
        raise refusal

    async def _answer(self, body: ApiRequest) -> Response:
        name = body.ID_PREFIX + uuid.uuid4().hex
        body.leave_calls_unforced()
        choices = [choice for of_prompt in body.choices(name) for choice in of_prompt]
        if body.extras.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs: an agent in training cannot have its prompt scored")
        if body.extras.only_encodes:
            deltas = [self._count(choices[0])]
        else:
            self._calls_left -= len(choices)
            if self._calls_left < 0:
                self._policy.note_ran_out()
                raise ValueError("this episode has used up its calls (environment.arguments.max_calls)")
            with_details = body.extras.top_logprobs is not None
            deltas = await tasks.all_of(self._generate(choice, with_details) for choice in choices)
        answer = body.answer(Reply(name, [delta.call for delta in deltas], lambda: _MODEL))
        if not body.stream:
            return json_response(answer.whole(deltas))
        events = list(answer.opening_events())
        events += [event for index, delta in enumerate(deltas) for event in answer.events(index, delta)]
        events += answer.closing_events()
        return Response(answer.encode(events, is_last=True), media_type=EVENT_STREAM)

    async def _generate(self, request: GenerateRequest, with_details: bool) -> Delta:
        formatter = self._formatter
        settings = request.sampling_params
        chat = _chat_of(request)
        prompt_ids, prompt_text = self._encode(request, chat)
        self._policy.offer(request.tools)
        stop = settings.stop or None
        reply = await self._policy.take_turn(
            TurnRequest(
                prompt_ids, request.images, settings.max_tokens, stop, settings.structured_outputs, _new_messages(chat)
            )
        )
        if prompt_text is not None:
            self._splicer.note(prompt_text, reply)
        response = rollout_pb2.GenerateResponse(
            request_id=reply.request_id,
            prompt_ids=prompt_ids,
            token_ids=reply.token_ids,
            log_probs=reply.log_probs,
            text=formatter.api_text(reply) if chat else reply.text,
            stop_reason=reply.stop_reason,
            spans=[rollout_pb2.Span(**dataclasses.asdict(span)) for span in reply.spans],
        )
        call = Call.ended_with(response, formatter.format)
        if with_details:
            for token, log_prob in zip(reply.token_ids, reply.log_probs, strict=True):
                piece = formatter.decode_whole([token]).encode()
                call.details.append(rollout_pb2.TokenDetail(piece=piece, log_prob=log_prob, token_id=token))
        return Delta.all_of(call)

    def _count(self, request: GenerateRequest) -> Delta:
        prompt_ids, _ = self._encode(request, _chat_of(request))
        expanded = self._formatter.encoder.expand(prompt_ids, request.images)
        response = rollout_pb2.GenerateResponse(prompt_ids=expanded.token_ids)
        return Delta.all_of(Call.ended_with(response, self._formatter.format))

    def _encode(self, request: GenerateRequest, chat: Chat) -> tuple[list[int], str | None]:
        """Returns the prompt's ids, and for a chat its text."""
        formatter = self._formatter
        if not chat:
            return request.prompt_ids or formatter.encoder.encode(request.prompt or "", context=formatter.context), None
        arguments = request.chat_template_kwargs
        formatter.encoder.check_template_arguments(arguments)
        text = formatter.prompt_text(formatter.own_format.fitted(chat), len(request.images), request.tools, **arguments)
        return self._splicer.encode(text), text


def _chat_of(request: GenerateRequest) -> Chat:
    return [message.model_dump(exclude_none=True) for message in request.messages or ()]


def _new_messages(chat: Chat) -> Chat:
    """Returns the messages after the last reply, each tool's result with that tool's name."""
    last_reply = max((at for at, message in enumerate(chat) if message["role"] == "assistant"), default=-1)
    calls = chat[last_reply].get("tool_calls", ()) if last_reply >= 0 else ()
    names = {call["id"]: call["function"]["name"] for call in calls}
    return [
        {"name": names[message["tool_call_id"]], **message} if message.get("tool_call_id") in names else message
        for message in chat[last_reply + 1 :]
    ]
