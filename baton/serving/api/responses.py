"""`POST /v1/responses`: OpenAI's Responses format. Baton stores nothing, so each request brings its whole history."""

import itertools
import json
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from baton.errors import BatonError
from baton.model.tool_calls import ToolCall
from baton.request import Count, JsonObject, Many, Name, Text
from baton.runtime import limits
from baton.serving.api.base import TEXT_IS_ONE_PART, Answer, ApiObject, Echoed, Hint, Json, Reply, token_fields
from baton.serving.api.chat import new_call_id
from baton.serving.api.choices import NamedSchema
from baton.serving.api.translated import BlockAnswer, BlockKind, TokenCount, TranslatedRequest
from baton.serving.call import Delta, Extras


class TextContent(Echoed):
    """Text in an item."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: Text

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class ImageContent(Echoed):
    """An image in an item, as a `data:` URL."""

    type: Literal["input_image"]
    image_url: Text

    def as_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


Content = Annotated[Many[Annotated[TextContent | ImageContent, Field(discriminator="type")]], TEXT_IS_ONE_PART]


class MessageItem(Echoed):
    """One turn of a conversation."""

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Echoed):
    """The reasoning of an earlier reply."""

    type: Literal["reasoning"]
    content: Many[TextContent] = Field(default_factory=list)


class CallItem(Echoed):
    """A tool call that an earlier reply made."""

    type: Literal["function_call"]
    call_id: Text
    name: Text
    namespace: Text = ""
    arguments: Text


class CallOutputItem(Echoed):
    """What a tool call returned."""

    type: Literal["function_call_output"]
    call_id: Text
    output: Content


Item = Annotated[
    Annotated[MessageItem | ReasoningItem | CallItem | CallOutputItem, Field(discriminator="type")],
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class FunctionTool(Echoed):
    """A tool that the reply may call."""

    type: Literal["function"]
    name: Text
    description: Text | None = None
    parameters: JsonObject | None = None


class NamespaceTool(Echoed):
    """Tools under a common name. The model sees each as NAMESPACE__NAME."""

    type: Literal["namespace"]
    name: Text
    tools: Many[FunctionTool] = Field(max_length=limits.TOOLS)


Tool = Annotated[FunctionTool | NamespaceTool, Field(discriminator="type")]


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class NamedFunction(ApiObject):
    """The one tool that the reply must call."""

    type: Literal["function"]
    name: Text


class TextFormat(NamedSchema):
    """Whether the reply is free text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(ApiObject):
    """The form of the reply's text."""

    format: TextFormat = Field(default_factory=TextFormat)
    verbosity: Hint = None


class ReasoningOptions(Echoed):
    """How much the model reasons before it answers."""

    effort: Name | None = None


def _refuse_stored(_: Any) -> None:
    raise ValueError("Baton stores no responses; send the whole conversation as `input`")


Stored = Annotated[Any, AfterValidator(_refuse_stored)]


class ResponsesRequest(TranslatedRequest):
    """A whole conversation to reply to, in OpenAI's Responses format."""

    ID_PREFIX = "resp_"

    input: Annotated[
        Many[Item], BeforeValidator(lambda text: [{"role": "user", "content": text}] if isinstance(text, str) else text)
    ] = Field(max_length=limits.MESSAGES)
    instructions: Text | None = None
    max_output_tokens: Count | None = None
    tools: Many[Tool] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    prompt_cache_key: Name = ""
    previous_response_id: Stored = None
    conversation: Stored = None
    store: Hint = None
    background: Hint = None  # The response comes when it is complete.
    background_options: Hint = None
    # Baton never edits a conversation. One that is too long is refused.
    truncation: Hint = None
    context_management: Hint = None
    top_logprobs: Hint = None
    max_tool_calls: Hint = None  # It counts only calls of hosted tools.
    moderation: Hint = None
    access_programs: Hint = None
    storage_routing: Hint = None
    image: Hint = None
    client_metadata: Hint = None
    include: Hint = None
    metadata: Hint = None
    user: Hint = None
    safety_identifier: Hint = None
    service_tier: Hint = None
    stream_options: Hint = None
    prompt_cache_options: Hint = None
    prompt_cache_retention: Hint = None

    def answer(self, reply: Reply) -> Answer:
        return ResponsesAnswer(self, reply)

    @property
    def functions(self) -> list[tuple[str, FunctionTool]]:
        """Each function with its namespace, which may be empty."""
        functions = []
        for tool in self.tools:
            functions += [("", tool)] if isinstance(tool, FunctionTool) else [(tool.name, own) for own in tool.tools]
        return functions

    def _chat_fields(self) -> Json:
        functions = [
            tool.model_dump(exclude={"type"}, exclude_none=True) | {"name": _full_name(namespace, tool.name)}
            for namespace, tool in self.functions
        ]
        tool_choice: Any = self.tool_choice
        if isinstance(tool_choice, NamedFunction):
            tool_choice = {"type": "function", "function": {"name": tool_choice.name}}
        text_format = self.text.format
        schema = {"schema": text_format.json_schema} if text_format.type == "json_schema" else None
        return {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": text_format.type, "json_schema": schema},
            "reasoning_effort": self.reasoning.effort,
            "prompt_cache_key": self.prompt_cache_key,
        }

    def _messages(self) -> list[Json]:
        """Merges the separate reasoning, text and tool-call items of each reply into one chat message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if isinstance(item, CallOutputItem):
                content = [part.as_chat() for part in item.output]
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
                continue
            if isinstance(item, MessageItem) and item.role != "assistant":
                messages.append({"role": item.role, "content": [part.as_chat() for part in item.content]})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            if isinstance(item, CallItem):
                function = {"name": _full_name(item.namespace, item.name), "arguments": item.arguments}
                messages[-1]["tool_calls"].append({"id": item.call_id, "function": function})
            elif isinstance(item, ReasoningItem):
                messages[-1]["reasoning_content"] = "".join(part.text for part in item.content) or None
            else:
                messages[-1]["content"] += [part.as_chat() for part in item.content]
        return messages


class ResponsesCountRequest(ResponsesRequest):
    """A conversation whose tokens are to be counted."""

    @property
    def extras(self) -> Extras:
        return Extras(only_encodes=True)

    def answer(self, reply: Reply) -> TokenCount:
        return TokenCount(object="response.input_tokens")


class ResponsesAnswer(BlockAnswer):
    """Formats a reply as output items, and their numbered events."""

    STREAMS_FULL_CONTEXT = True  # OpenAI does so, and Codex recognises that error nowhere else.

    def __init__(self, request: ResponsesRequest, reply: Reply) -> None:
        super().__init__(request.chat, reply)
        self._request = request
        self._created_at = int(time.time())
        self._sequence = itertools.count()

    def opening_events(self) -> Iterable[Json]:
        response = self._document(is_over=False)
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def closing_events(self) -> Iterable[Json]:
        response = self._document()
        return [self._event(response["status"], response=response)]

    def error_events(self, path: str, error: BatonError) -> list[Json]:
        [body] = super().error_events(path, error)
        event = {**body, **body["error"]} | {"type": "error", "sequence_number": next(self._sequence)}
        response = self._document(is_over=False) | {"status": "failed", "error": body["error"]}
        return [event, self._event("failed", response=response)]

    def _begin(self, kind: BlockKind) -> Iterator[Json]:
        yield self._item_event("added", self._item(kind, "in_progress", []))
        yield self._part_event("content_part.added", part=_part(kind, ""))

    def _extend(self, kind: BlockKind, text: str) -> Json:
        return self._part_event(f"{_PART_TYPES[kind]}.delta", delta=text, logprobs=[])

    def _end(self, kind: BlockKind, text: str) -> Iterator[Json]:
        yield self._part_event(f"{_PART_TYPES[kind]}.done", text=text, logprobs=[])
        yield self._part_event("content_part.done", part=_part(kind, text))
        item = self._item(kind, "completed", [_part(kind, text)])
        yield self._item_event("done", item)
        self._blocks.append(item)

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        item = {"type": "function_call", "id": self._item_id, "call_id": new_call_id(), "name": call.name}
        for namespace, tool in self._request.functions:
            if namespace and call.name == _full_name(namespace, tool.name):
                item |= {"namespace": namespace, "name": tool.name}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield self._part_event("function_call_arguments.delta", delta=arguments)
        yield self._part_event("function_call_arguments.done", arguments=arguments, name=item["name"])
        completed = item | {"arguments": arguments, "status": "completed"}
        yield self._item_event("done", completed)
        self._blocks.append(completed)

    def _document(self, is_over: bool = True) -> Json:
        echoed = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p", "tool_choice"}
        document = self._request.model_dump(include=echoed | {"tools"}) | {
            "id": self._reply.id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._reply.model(),
            "output": list(self._blocks),
            "status": "in_progress",
        }
        if not is_over:
            return document
        response = self._call.so_far
        prompt = len(response.prompt_ids)
        output = len(response.token_ids)
        usage = {
            "input_tokens": prompt,
            "output_tokens": output,
            "total_tokens": prompt + output,
            # OpenAI's format requires these counts, but Baton does not track them, so they are 0.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        document |= {"status": "completed", "usage": usage, "stop_reason": response.stop_reason}
        if response.stop_reason != "stop":
            document |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return document | token_fields(Delta.all_of(self._call))

    @property
    def _item_id(self) -> str:
        return f"{self._reply.id}_{len(self._blocks)}"

    def _item(self, kind: BlockKind, status: str, content: list[Json]) -> Json:
        own = {"type": "reasoning", "summary": []} if kind == "reasoning" else {"type": "message", "role": "assistant"}
        return own | {"id": self._item_id, "status": status, "content": content}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}

    def _item_event(self, kind: str, item: Json) -> Json:
        return self._event(f"output_item.{kind}", output_index=len(self._blocks), item=item)

    def _part_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item_id, output_index=len(self._blocks), content_index=0, **fields)


_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


def _part(kind: BlockKind, text: str) -> Json:
    return {"type": _PART_TYPES[kind], "text": text} | ({"annotations": []} if kind == "text" else {})
