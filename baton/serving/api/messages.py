"""`POST /v1/messages`: Anthropic's Messages format."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from baton.model.tool_calls import ToolCall
from baton.request import Count, JsonObject, Many, Name, Text
from baton.runtime import limits
from baton.serving.api.base import (
    TEXT_IS_ONE_PART,
    Answer,
    ApiObject,
    Echoed,
    Hint,
    Json,
    OnlyEmpty,
    Reply,
    only,
    token_fields,
)
from baton.serving.api.chat import new_call_id
from baton.serving.api.translated import BlockAnswer, BlockKind, TokenCount, TranslatedRequest
from baton.serving.call import Delta, Extras


class TextBlock(Echoed):
    """Text in a turn."""

    type: Literal["text"]
    text: Text

    def as_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class ImageSource(Echoed):
    """An image's bytes, in base64."""

    type: Literal["base64"]
    data: Text


class ImageBlock(Echoed):
    """An image in a turn."""

    type: Literal["image"]
    source: ImageSource

    def as_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.source.data}}


class ThinkingBlock(Echoed):
    """The reasoning of an earlier reply."""

    type: Literal["thinking"]
    thinking: Text


class RedactedThinkingBlock(Echoed):
    """Reasoning that only Anthropic can read."""

    type: Literal["redacted_thinking"]


class ToolUseBlock(Echoed):
    """A tool call that an earlier reply made."""

    type: Literal["tool_use"]
    id: Text
    name: Text
    input: JsonObject


class ToolResultBlock(Echoed):
    """What a tool call returned."""

    type: Literal["tool_result"]
    tool_use_id: Text
    content: Annotated[Many[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], TEXT_IS_ONE_PART] = Field(
        default_factory=list
    )


Block = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]


class OutputFormat(ApiObject):
    """A JSON schema that the reply must fit."""

    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(ApiObject):
    """The reply's reasoning effort and its format."""

    effort: Name | None = None
    format: OutputFormat | None = None
    task_budget: Hint = None


class Turn(ApiObject):
    """One turn of a conversation, as text or as blocks."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[Many[Block], TEXT_IS_ONE_PART] = Field(default_factory=list)
    # These two belong to a system message. With `next_user_message`, it is shown only until the user's next turn.
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    def as_chat(self) -> Iterator[Json]:
        """Anthropic puts tool results inside a user's turn, while OpenAI's chat makes each a separate message."""
        message: Json = {"role": self.role, "content": [], "tool_calls": []}
        for block in self.content:
            if isinstance(block, ToolResultBlock):
                content = [part.as_chat() for part in block.content]
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}
            elif isinstance(block, ToolUseBlock):
                message["tool_calls"].append(
                    {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                )
            elif isinstance(block, ThinkingBlock):
                message["reasoning_content"] = block.thinking
            elif not isinstance(block, RedactedThinkingBlock):
                message["content"].append(block.as_chat())
        if self.role == "system" and not self.content:
            return
        if not self.content or not all(isinstance(block, ToolResultBlock) for block in self.content):
            yield message


class Tool(Echoed):
    """A tool that the reply may call."""

    type: Literal["custom"] = "custom"
    name: Text
    description: Text | None = None
    input_schema: JsonObject

    def as_chat(self) -> Json:
        described = self.model_dump(include={"name", "description"}, exclude_none=True)
        return {"type": "function", "function": described | {"parameters": self.input_schema}}


class ToolChoice(ApiObject):
    """Whether the reply may or must call a tool, and which."""

    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: Text = ""
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Any:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(ApiObject):
    """Whether the model reasons before it answers."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Hint = None  # A reasoning budget is ignored: only `max_tokens` limits a reply.
    display: Hint = None
    block_binding: Hint = None


class MessagesRequest(TranslatedRequest):
    """A conversation to reply to, in Anthropic's Messages format."""

    ID_PREFIX = "msg_"

    messages: Many[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: Annotated[Many[TextBlock], TEXT_IS_ONE_PART] = Field(default_factory=list)
    max_tokens: Count | None = None
    stop_sequences: Many[Text] = Field(default_factory=list)
    tools: Many[Tool] = Field(default_factory=list, max_length=limits.TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    metadata: Hint = None
    cache_control: Hint = None
    service_tier: Hint = None
    inference_geo: Hint = None
    speed: Hint = None
    context_management: Hint = None  # Baton never edits a conversation. One that is too long is refused.
    billing_policy: Hint = None
    container: Hint = None
    diagnostics: Hint = None
    fallbacks: Hint = None
    fallback_credit_token: Hint = None
    server_timeout_minutes: Hint = None
    mcp_servers: OnlyEmpty = ""
    # Neither may ask to go on from an earlier response, since Baton stores none.
    resumption: Annotated[Any, only({"type": "enabled"}, {"type": "disabled"})] = None
    thread: Annotated[Any, only({"type": "create"})] = None

    def answer(self, reply: Reply) -> Answer:
        return MessagesAnswer(self.chat, reply)

    def _chat_fields(self) -> Json:
        system = "\n\n".join(block.text for block in self.system)
        messages = [{"role": "system", "content": system}] if system else []
        last_of_user = max((at for at, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        effort = self.output_config.effort
        for at, turn in enumerate(self.messages):
            effort = turn.output_config.effort or effort
            if turn.clear_at == "never" or at > last_of_user:
                messages += turn.as_chat()
        output_format = self.output_config.format
        switch = {}
        schema = {"schema": output_format.json_schema} if output_format else None
        if self.thinking is not None:
            switch["enable_thinking"] = self.thinking.type != "disabled"
        return {
            "messages": messages,
            # In this format, a last message of the assistant is the beginning of the reply.
            "continue_final_message": self.messages[-1].role == "assistant",
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.as_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "response_format": {"type": "json_schema", "json_schema": schema} if schema else None,
            "reasoning_effort": effort,
            "chat_template_kwargs": switch | self.chat_template_kwargs,
        }


class MessagesCountRequest(MessagesRequest):
    """A conversation whose tokens are to be counted."""

    @property
    def extras(self) -> Extras:
        return Extras(only_encodes=True)

    def answer(self, reply: Reply) -> TokenCount:
        return TokenCount()


class MessagesAnswer(BlockAnswer):
    """Formats a reply as Anthropic's content blocks, and their events."""

    def opening_events(self) -> Iterable[Json]:
        return [{"type": "message_start", "message": self._head() | {"usage": self._usage(output_tokens=0)}}]

    def closing_events(self) -> Iterable[Json]:
        usage = self._usage(len(self._call.so_far.token_ids))
        delta = {"type": "message_delta", "delta": self._ending(), "usage": usage}
        return [delta | self._for_training(), {"type": "message_stop"}]

    def _begin(self, kind: BlockKind) -> Iterator[Json]:
        yield self._event("start", content_block=_block(kind, ""))

    def _extend(self, kind: BlockKind, text: str) -> Json:
        name = "thinking" if kind == "reasoning" else "text"
        return self._event("delta", delta={"type": f"{name}_delta", name: text})

    def _end(self, kind: BlockKind, text: str) -> Iterator[Json]:
        yield self._event("stop")
        self._blocks.append(_block(kind, text))

    def _add_call(self, call: ToolCall) -> Iterator[Json]:
        block = {"type": "tool_use", "id": new_call_id(), "name": call.name}
        yield self._event("start", content_block=block | {"input": {}})
        yield self._event("delta", delta={"type": "input_json_delta", "partial_json": json.dumps(call.arguments)})
        yield self._event("stop")
        self._blocks.append(block | {"input": call.arguments})

    def _document(self) -> Json:
        usage = self._usage(len(self._call.so_far.token_ids))
        return self._head() | {"content": self._blocks, "usage": usage} | self._ending() | self._for_training()

    def _head(self) -> Json:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return {
            "id": self._reply.id,
            "type": "message",
            "role": "assistant",
            "model": self._reply.model(),
            **unfinished,
        }

    def _ending(self) -> Json:
        if self._call.so_far.stop_reason != "stop":
            reason = "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._blocks):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if self._call.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self._call.stop_string or None}

    def _for_training(self) -> Json:
        return token_fields(Delta.all_of(self._call)) | {"aborted": self._call.so_far.stop_reason == "aborted"}

    def _usage(self, output_tokens: int) -> Json:
        return {"input_tokens": len(self._call.so_far.prompt_ids), "output_tokens": output_tokens}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks), **fields}


def _block(kind: BlockKind, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
