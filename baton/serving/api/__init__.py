"""The request and response formats of the HTTP generation routes, one module each."""

from baton.serving.api.base import ApiRequest
from baton.serving.api.chat import ChatRequest
from baton.serving.api.completions import CompletionRequest
from baton.serving.api.messages import MessagesRequest
from baton.serving.api.responses import ResponsesRequest

ROUTES: dict[str, type[ApiRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}
