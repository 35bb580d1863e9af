"""Base classes of the Messages and Responses formats, which Baton serves by translating them to chat requests."""

import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from pydantic import Field

from baton.model.tool_calls import ToolCall
from baton.request import Count, GenerateRequest, Int64, JsonObject
from baton.serving.api.base import Answer, ApiRequest, Json, Reply
from baton.serving.api.chat import ChatRequest
from baton.serving.api.message_stream import MessageStream
from baton.serving.call import Delta

BlockKind = Literal["reasoning", "text"]


class TranslatedRequest(ApiRequest):
    """A request that is served as the chat request that says the same."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: Count = 0
    seed: Int64 | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    @abstractmethod
    def _chat_fields(self) -> Json:
        """Returns the equivalent chat request's fields."""

    @functools.cached_property
    def chat(self) -> ChatRequest:
        return ChatRequest.parse(self.model_dump(include=set(TranslatedRequest.model_fields)) | self._chat_fields())

    def choices(self, response_id: str) -> list[list[GenerateRequest]]:
        return self.chat.choices(response_id)

    def leave_calls_unforced(self) -> None:
        self.chat.leave_calls_unforced()


class TokenCount(Answer):
    """The answer to a request that only counts its prompt's tokens."""

    def __init__(self, **fields: str) -> None:
        self._fields = fields

    def whole(self, deltas: Sequence[Delta]) -> Json:
        return self._fields | {"input_tokens": len(deltas[0].call.so_far.prompt_ids)}

    def events(self, index: int, delta: Delta) -> list[Json]:
        return [self.whole([delta])]


class BlockAnswer(Answer):
    """Streams one reply as content blocks: reasoning, text, then tool calls. Non-streaming returns the same blocks."""

    NAMES_EVENTS = True

    def __init__(self, chat: ChatRequest, reply: Reply) -> None:
        self._chat = chat
        self._reply = reply
        [self._call] = reply.calls
        self._blocks: list[Json] = []
        self._message: MessageStream | None = None
        self._open: BlockKind | None = None
        self._texts: list[str] = []

    @abstractmethod
    def _begin(self, kind: BlockKind) -> Iterable[Json]: ...

    @abstractmethod
    def _extend(self, kind: BlockKind, text: str) -> Json: ...

    @abstractmethod
    def _end(self, kind: BlockKind, text: str) -> Iterable[Json]:
        """Records the current content block as finished, and returns the events that close it."""

    @abstractmethod
    def _add_call(self, call: ToolCall) -> Iterable[Json]: ...

    @abstractmethod
    def _document(self) -> Json:
        """Returns the JSON response with the content blocks finished so far."""

    def whole(self, deltas: Sequence[Delta]) -> Json:
        self.events(0, deltas[0])
        return self._document()

    def events(self, index: int, delta: Delta) -> list[Json]:
        self._message = self._message or self._chat.message_stream(delta.call, self._reply.tool_parser)
        reasoning, content, calls = self._message.feed(delta.text, delta.is_last)
        events = [*self._write("reasoning", reasoning), *self._write("text", content)]
        if delta.is_last:
            events += self._close()
            events += [event for call in calls for event in self._add_call(call)]
        return events

    def _write(self, kind: BlockKind, text: str) -> Iterator[Json]:
        if text and kind != self._open:
            yield from self._close()
            self._open = kind
            yield from self._begin(kind)
        if text:
            self._texts.append(text)
            yield self._extend(kind, text)

    def _close(self) -> Iterator[Json]:
        if self._open is not None:
            yield from self._end(self._open, "".join(self._texts))
        self._open = None
        self._texts = []
