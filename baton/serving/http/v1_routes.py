"""OpenAI's and Anthropic's routes, which a balancer serves, and so does the recorder of an agent's episode.

The app's state holds `responder`, a `Responder`.
"""

from typing import Annotated, Literal, Protocol

from fastapi import Body, Depends, Request, Response
from pydantic import BaseModel

from baton.runtime.access import Scope
from baton.serving.api.base import ApiRequest
from baton.serving.api.chat import ChatRequest
from baton.serving.api.completions import CompletionRequest
from baton.serving.api.messages import MessagesCountRequest, MessagesRequest
from baton.serving.api.responses import ResponsesCountRequest, ResponsesRequest
from baton.serving.http.app import router_for
from baton.serving.http.replies import JSON_OR_EVENTS

V1_ROUTER = router_for(Scope.GENERATION)

_CHAT = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 16}
_COMPLETION = {"prompt": "The capital of France is", "max_tokens": 16}
_RESPONSE = {"input": "Name a colour.", "max_output_tokens": 16}


class ModelCard(BaseModel):
    """A model that is served."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "baton"


class ModelList(BaseModel):
    """The models that are served. A fleet has one."""

    object: Literal["list"] = "list"
    data: list[ModelCard]


class Responder(Protocol):
    """What answers these routes."""

    def model_card(self) -> ModelCard:
        """The card's id is empty while the model's name is not known."""

    async def respond(self, body: ApiRequest, path: str) -> Response: ...


async def _responder(request: Request) -> Responder:
    responder: Responder = request.app.state.responder
    return responder


AppResponder = Annotated[Responder, Depends(_responder)]


@V1_ROUTER.post("/v1/chat/completions", summary="Continue a chat, in OpenAI's format", responses=JSON_OR_EVENTS)
async def chat_completion(body: Annotated[ChatRequest, Body(examples=[_CHAT])], responder: AppResponder) -> Response:
    return await responder.respond(body, "/v1/chat/completions")


@V1_ROUTER.post("/v1/completions", summary="Continue a text, in OpenAI's format", responses=JSON_OR_EVENTS)
async def completion(
    body: Annotated[CompletionRequest, Body(examples=[_COMPLETION])], responder: AppResponder
) -> Response:
    return await responder.respond(body, "/v1/completions")


@V1_ROUTER.post("/v1/responses", summary="Continue a chat, in OpenAI's Responses format", responses=JSON_OR_EVENTS)
async def response(body: Annotated[ResponsesRequest, Body(examples=[_RESPONSE])], responder: AppResponder) -> Response:
    return await responder.respond(body, "/v1/responses")


@V1_ROUTER.post("/v1/messages", summary="Continue a chat, in Anthropic's format", responses=JSON_OR_EVENTS)
async def message(body: Annotated[MessagesRequest, Body(examples=[_CHAT])], responder: AppResponder) -> Response:
    return await responder.respond(body, "/v1/messages")


@V1_ROUTER.post("/v1/messages/count_tokens", summary="Count a chat's tokens, in Anthropic's format")
async def message_tokens(
    body: Annotated[MessagesCountRequest, Body(examples=[_CHAT])], responder: AppResponder
) -> Response:
    return await responder.respond(body.model_copy(update={"stream": False}), "/v1/messages/count_tokens")


@V1_ROUTER.post("/v1/responses/input_tokens", summary="Count a chat's tokens, in OpenAI's Responses format")
async def response_tokens(
    body: Annotated[ResponsesCountRequest, Body(examples=[_RESPONSE])], responder: AppResponder
) -> Response:
    return await responder.respond(body.model_copy(update={"stream": False}), "/v1/responses/input_tokens")


@V1_ROUTER.get("/v1/models", summary="List the served model")
async def models(responder: AppResponder) -> ModelList:
    card = responder.model_card()
    return ModelList(data=[card] if card.id else [])


@V1_ROUTER.get("/v1/models/{name:path}", summary="Describe the served model, whatever name is asked for")
async def model(name: str, responder: AppResponder) -> ModelCard:
    return responder.model_card()
