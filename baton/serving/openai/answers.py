"""OpenAI's answers, whole and in chunks. Each choice also has what training needs: ids, log-probabilities, spans."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from baton.chat.tool_calls import ToolCall
from baton.serving.call import Call
from baton.serving.feed import Piece
from baton.serving.openai.message_stream import MessageStream
from baton.serving.openai.requests import ChatRequest, CompletionRequest
from baton.v1.rollout_pb2 import TokenDetail

Json = dict[str, Any]


class _Answer(ABC):
    WHOLE: str
    CHUNK: str

    def __init__(
        self, request: ChatRequest | CompletionRequest, name: str, calls: list[Call], model: Callable[[], str]
    ) -> None:
        self._head = {"id": name, "created": int(time.time())}
        self._model = model  # A request can arrive before any replica has named it.
        self._calls = calls
        self._n = request.n
        self._streams_usage = request.stream_options.include_usage

    @abstractmethod
    def _own_fields(self, index: int, piece: Piece, streaming: bool) -> Json: ...

    def whole(self, pieces: Sequence[Piece]) -> Json:
        choices = [self._choice(index, piece, streaming=False) for index, piece in enumerate(pieces)]
        return self._envelope(self.WHOLE, choices) | {"usage": self._usage()}

    def opening_events(self) -> Iterable[Json]:
        return ()

    def events(self, index: int, piece: Piece) -> Iterable[Json]:
        return [self._envelope(self.CHUNK, [self._choice(index, piece, streaming=True)])]

    def closing_events(self) -> Iterable[Json]:
        return [self._envelope(self.CHUNK, []) | {"usage": self._usage()}] if self._streams_usage else []

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {**self._head, "object": kind, "model": self._model(), "choices": choices}

    def _choice(self, index: int, piece: Piece, streaming: bool) -> Json:
        response = piece.call.so_far
        choice: Json = {"index": index, "finish_reason": None}
        if piece.is_last:
            # OpenAI has no word for "aborted", and "length" also says that the text was cut short.
            choice["finish_reason"] = "stop" if response.stop_reason == "stop" else "length"
            choice |= {"stop_reason": response.stop_reason, "prompt_token_ids": response.prompt_ids[:]}
        choice |= {"token_ids": piece.token_ids, "log_probs": piece.log_probs}
        choice["spans"] = piece.spans
        return choice | self._own_fields(index, piece, streaming)

    def _usage(self) -> Json:
        prompt = sum(len(call.so_far.prompt_ids) for call in self._calls[:: self._n])
        completion = sum(len(call.so_far.token_ids) for call in self._calls)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class ChatAnswer(_Answer):
    WHOLE, CHUNK = "chat.completion", "chat.completion.chunk"

    def __init__(
        self, request: ChatRequest, name: str, calls: list[Call], model: Callable[[], str], tool_parser: str
    ) -> None:
        super().__init__(request, name, calls, model)
        self._request, self._tool_parser = request, tool_parser
        self._messages: dict[int, MessageStream] = {}

    def opening_events(self) -> Iterable[Json]:
        """The client's stream helper needs each choice announced, in order, and keeps what these hold for good."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._envelope(self.CHUNK, [{"index": index, **opening}]) for index in range(len(self._calls))]

    def _own_fields(self, index: int, piece: Piece, streaming: bool) -> Json:
        reasoning, content, calls = self._message_of(index, piece.call).feed(piece.text, piece.is_last)
        message: Json = {} if streaming else {"role": "assistant"}
        message["content"] = content or (None if calls else "")
        if reasoning:
            message["reasoning_content"] = reasoning
        fields: Json = {"delta" if streaming else "message": message, "logprobs": None}
        if calls:
            kept = calls if self._request.parallel_tool_calls else calls[:1]
            message["tool_calls"] = [
                _tool_call(call) | ({"index": at} if streaming else {}) for at, call in enumerate(kept)
            ]
            if piece.call.so_far.stop_reason == "stop":
                fields["finish_reason"] = "tool_calls"
        if self._request.logprobs or self._request.top_logprobs:
            tokens = [_token(each) | {"top_logprobs": [*map(_token, each.likeliest)]} for each in piece.details]
            fields["logprobs"] = {"content": tokens}
        return fields

    def _message_of(self, index: int, call: Call) -> MessageStream:
        """It is made with the first text, since only a replica knows the model's format."""
        if index not in self._messages:
            chat_format = call.chat_format.with_parser(self._tool_parser)
            tools = self._request.tools if self._request.tool_choice == "auto" else []
            self._messages[index] = MessageStream(chat_format, tools)
        return self._messages[index]


class CompletionAnswer(_Answer):
    WHOLE = CHUNK = "text_completion"

    def __init__(self, request: CompletionRequest, name: str, calls: list[Call], model: Callable[[], str]) -> None:
        super().__init__(request, name, calls, model)
        self._has_logprobs = request.logprobs is not None
        self._offsets: Counter[int] = Counter()

    def _own_fields(self, index: int, piece: Piece, streaming: bool) -> Json:
        if not self._has_logprobs:
            return {"text": piece.text, "logprobs": None}
        offsets = []
        for each in piece.details:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in each.piece)  # The characters that it begins.
        logprobs = {
            "tokens": [_name(each) for each in piece.details],
            "token_logprobs": piece.log_probs,
            "top_logprobs": [{_name(top): top.log_prob for top in _ranked(each)} for each in piece.details],
            "text_offset": offsets,
        }
        return {"text": piece.text, "logprobs": logprobs}


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}  # Mistral's templates want 9.


def _token(detail: TokenDetail) -> Json:
    return {"token": _name(detail), "logprob": detail.log_prob, "bytes": list(detail.piece)}


def _name(detail: TokenDetail) -> str:
    return detail.piece.decode(errors="backslashreplace")


def _ranked(detail: TokenDetail) -> list[TokenDetail]:
    """The likeliest tokens and the sampled one. Of two with one name, such as padded rows, the likelier stays."""
    first: dict[bytes, TokenDetail] = {}
    for each in (*detail.likeliest, detail):
        first.setdefault(each.piece, each)
    return list(first.values())
