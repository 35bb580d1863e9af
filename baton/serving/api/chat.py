"""Serves OpenAI's `POST /v1/chat/completions`. Other chat APIs are translated to its `ChatRequest`."""

import json
import uuid
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, PrivateAttr, model_validator

from baton.model.chat_format import Tools
from baton.model.tool_calls import ToolCall
from baton.request import IMAGE_MARK, Count, Functions, GenerateRequest, JsonObject, Many, Name, Text
from baton.runtime import limits
from baton.serving.api.base import TEXT_IS_ONE_PART, ApiObject, Echoed, Hint, Json, OnlyEmpty, Reply, only
from baton.serving.api.choices import ChoicesAnswer, ChoicesRequest, TopCount, token_text
from baton.serving.api.message_stream import MessageStream
from baton.serving.call import Call, Delta, Extras
from baton.v1.rollout_pb2 import TokenDetail


class TextPart(ApiObject):
    """Text in a message."""

    type: Literal["text"]
    text: Text
    prompt_cache_breakpoint: Hint = None
    cache_control: Hint = None


class ImageUrl(ApiObject):
    """An image, as a `data:` URL."""

    url: Text
    detail: Text = "auto"


class ImagePart(ApiObject):
    """An image in a message."""

    type: Literal["image_url"]
    image_url: ImageUrl
    prompt_cache_breakpoint: Hint = None
    cache_control: Hint = None


class FunctionCall(Echoed):
    """The name and the arguments of a tool call."""

    name: Text
    arguments: Text | JsonObject = "{}"

    def for_template(self) -> dict[str, Any]:
        """Templates expect a tool call's arguments as an object. Invalid JSON is passed on as text."""
        try:
            arguments = json.loads(self.arguments) if isinstance(self.arguments, str) else self.arguments
        except (ValueError, RecursionError):
            arguments = self.arguments
        return {"name": self.name, "arguments": arguments}


class EarlierCall(Echoed):
    """A tool call that an earlier reply made."""

    id: Text = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(ApiObject):
    """One turn of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Many[Annotated[TextPart | ImagePart, Field(discriminator="type")]], TEXT_IS_ONE_PART] = Field(
        default_factory=list
    )
    name: Text | None = None
    reasoning_content: Text | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[EarlierCall] = Field(default_factory=list)
    tool_call_id: Text | None = None
    refusal: OnlyEmpty = ""
    annotations: Hint = None
    cache_control: Hint = None
    # The `openai` client and LiteLLM add `parsed` and `provider_specific_fields` to the messages that they send back.
    parsed: Hint = None
    provider_specific_fields: Hint = None

    def for_template(self) -> dict[str, Any]:
        calls = [
            {"id": call.id, "type": call.type, "function": call.function.for_template()} for call in self.tool_calls
        ]
        return self.model_dump(include={"name", "reasoning_content", "tool_call_id"}) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": "".join(part.text if isinstance(part, TextPart) else IMAGE_MARK for part in self.content),
            "tool_calls": calls or None,
        }


class FunctionName(ApiObject):
    """A function, by its name."""

    name: Text


class NamedTool(ApiObject):
    """The one tool that the reply must call."""

    type: Literal["function"]
    function: FunctionName


class ChatRequest(ChoicesRequest):
    """A conversation to reply to, in OpenAI's chat format."""

    ID_PREFIX = "chatcmpl-"

    messages: Many[Message] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Functions = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Name | None = None
    store: Hint = None
    moderation: Hint = None
    audio: Hint = None  # It counts only with the modality of that name.
    modalities: Annotated[Any, only(["text"])] = None
    metadata: Hint = None
    verbosity: Hint = None
    prediction: Hint = None
    prompt_cache_options: Hint = None
    prompt_cache_retention: Hint = None
    # The fields below have vLLM's names, for a client's `extra_body`.
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    _forces_calls: bool = PrivateAttr(default=True)

    @model_validator(mode="after")
    def _can_be_followed(self) -> Self:
        if self._must_call and not self.callable_tools:
            raise ValueError("tool_choice: it asks for a call, but `tools` has no such tool")
        if self.continue_final_message and self._is_structured:
            raise ValueError("continue_final_message: a reply that is already begun cannot be held to a schema")
        return self

    @property
    def callable_tools(self) -> Tools:
        if isinstance(self.tool_choice, NamedTool):
            return [tool for tool in self.tools if tool["function"]["name"] == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else self.tools

    @property
    def _must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def _is_structured(self) -> bool:
        return self._forces_calls if self._must_call else self.response_format.enforced is not None

    def leave_calls_unforced(self) -> None:
        self._forces_calls = False

    def choices(self, response_id: str) -> list[list[GenerateRequest]]:
        parts = [part for message in self.messages for part in message.content]
        prompt = {
            "messages": [message.for_template() for message in self.messages],
            "images": [part.image_url.url for part in parts if isinstance(part, ImagePart)],
            "tools": self.tools,
            "chat_template_kwargs": self._template_arguments(),
        }
        schema = None if self._must_call else self.response_format.enforced
        structure = {"json_schema": schema, "tools": self.callable_tools, "reasoning": True}
        return self._choices(
            [prompt],
            response_id,
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            structured_outputs=structure if self._is_structured else None,
            # A forced call is the whole reply, so no text is left for a stop string to end.
            stop=[] if self._must_call and self._is_structured else self.stop,
        )

    def _template_arguments(self) -> Json:
        arguments = self.model_dump(include={"reasoning_effort", "add_generation_prompt"}, exclude_none=True)
        if self.reasoning_effort is not None:  # Many chat templates read only `enable_thinking`, not the effort.
            arguments["enable_thinking"] = self.reasoning_effort != "none"
        if self.continue_final_message:
            arguments["continue_final_message"] = True
        return arguments | self.chat_template_kwargs

    @property
    def extras(self) -> Extras:
        top_logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return Extras(top_logprobs, self.prompt_logprobs, keeps_markup=True)

    def answer(self, reply: Reply) -> "ChatAnswer":
        return ChatAnswer(self, reply)

    def message_stream(self, call: Call, tool_parser: str) -> MessageStream:
        """Returns a parser for one reply.

        `call` must already have its first tokens, since the model's chat format arrives with them.
        """
        own = call.chat_format
        parser = own.parser.constrained if self._is_structured else own.with_parser(tool_parser).parser
        max_calls = None if self.parallel_tool_calls else 1
        return MessageStream(own, parser, self.callable_tools, max_calls, self.continue_final_message)


class ChatAnswer(ChoicesAnswer):
    """Formats each choice as a message, with its reasoning and its tool calls apart from its text."""

    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"
    _request: ChatRequest

    def __init__(self, request: ChatRequest, reply: Reply) -> None:
        super().__init__(request, reply)
        self._messages: dict[int, MessageStream] = {}

    def whole(self, deltas: Sequence[Delta]) -> Json:
        """Returns the non-streaming response, with `prompt_logprobs` at the top level, as vLLM does."""
        answer = super().whole(deltas)
        if self._request.prompt_logprobs is not None:
            answer["prompt_logprobs"] = answer["choices"][0]["prompt_logprobs"]
        return answer

    def opening_events(self) -> Iterable[Json]:
        """The `openai` client needs an empty first chunk for each choice, in order, before any has text."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._envelope(self.CHUNK, [{"index": index, **opening}]) for index in range(len(self._reply.calls))]

    def _own_fields(self, index: int, delta: Delta, streaming: bool) -> Json:
        if index not in self._messages:
            self._messages[index] = self._request.message_stream(delta.call, self._reply.tool_parser)
        reasoning, content, calls = self._messages[index].feed(delta.text, delta.is_last)
        message: Json = {} if streaming else {"role": "assistant"}
        message["content"] = content or (None if calls else "")
        if reasoning:
            message["reasoning_content"] = reasoning
        fields: Json = {"delta" if streaming else "message": message, "logprobs": None}
        if calls:
            message["tool_calls"] = [
                _tool_call(call) | ({"index": at} if streaming else {}) for at, call in enumerate(calls)
            ]
            if delta.call.so_far.stop_reason == "stop":
                fields["finish_reason"] = "tool_calls"
        if self._request.logprobs or self._request.top_logprobs:
            tokens = []
            for detail in delta.details:
                likeliest = [_token(other) for other in detail.likeliest]
                tokens.append(_token(detail) | {"top_logprobs": likeliest})
            fields["logprobs"] = {"content": tokens}
        return fields


def new_call_id() -> str:
    return uuid.uuid4().hex[:9]  # Mistral's templates accept only ids of nine characters.


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": new_call_id(), "type": "function", "function": function}


def _token(detail: TokenDetail) -> Json:
    return {"token": token_text(detail), "logprob": detail.log_prob, "bytes": list(detail.piece)}
