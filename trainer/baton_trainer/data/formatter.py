"""Encoding prompts and decoding replies, with the run's chat template and its arguments."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from baton import Generation
from baton.model.chat_format import Chat, Tools
from baton.model.prompts import PromptEncoder
from baton.model.turns import Turns
from baton.serving.api.message_stream import MessageStream
from baton_trainer.config import DataConfig
from baton_trainer.data.templates import template_text


@dataclass(frozen=True)
class ReplyText:
    """One reply, decoded in the three ways that its readers need."""

    raw: str  # This is the decoded reply, with every special token.
    marked: str  # This is the decoded reply, with no special tokens except reasoning and tool-call markers.
    # Tool calls are parsed from this text: `marked`, with a line break wherever a special token was dropped. It begins
    # with `<think>` if the prompt ended with that tag.
    to_parse: str


class PromptFormatter:
    """Turns one dataset's prompts into token ids, and the replies to them into text."""

    def __init__(self, encoder: PromptEncoder, data: DataConfig, context: int, tool_parser: str = "auto") -> None:
        self.encoder = encoder
        self.context = context
        self._arguments: dict[str, Any] = {
            "chat_template": template_text(data.chat_template),
            **data.chat_template_arguments,
        }
        self.chats = bool(data.chat_template or encoder.chat_template) if data.chat is None else data.chat
        self.own_format = encoder.format_of(**self._arguments)
        self.format = self.own_format.with_parser(tool_parser)
        self._turns = Turns(encoder.renderer(**self._arguments), self.own_format, encoder.tokenizer, encoder.end_ids)
        self._unmarked = encoder.unmarked_ids(self.format)
        self.special_ids = frozenset(
            token for token, added in encoder.tokenizer.added_tokens_decoder.items() if added.special
        )

    @property
    def template_source(self) -> str:
        return str(self._arguments["chat_template"] or self.encoder.chat_template or "")

    @property
    def shows_tools(self) -> bool:
        return self.chats and self.format.shows_tools

    def encode(self, prompt: str | Chat, images: int = 0, tools: Tools = (), **arguments: Any) -> list[int]:
        self.require_shown(tools, **arguments)
        if isinstance(prompt, str) and self.chats:
            prompt = [{"role": "user", "content": prompt}]
        return self.encoder.encode(prompt, images, **self._with(tools) | arguments)

    def encode_task(self, prompt: str | Chat, images: int, tools: Tools) -> list[int]:
        """A prompt that ends with an assistant message is encoded so that the reply continues that message."""
        return self.encoder.encode(prompt, images, **self._with(tools) | _continuation(prompt))

    def prompt_text(self, chat: Chat, images: int, tools: Tools, **arguments: Any) -> str:
        self.require_shown(tools, **arguments)
        return self.encoder.render(chat, images, **self._with(tools) | arguments)

    def render(self, chat: Chat, images: int, tools: Tools, opens_reply: bool) -> str:
        arguments: dict[str, Any] = self._with(tools) | {"add_generation_prompt": opens_reply}
        return self.encoder.render(chat, images, **arguments)

    def require_shown(self, tools: Tools, **arguments: Any) -> None:
        if not self.shows_tools:
            self.encoder.require_tools_shown(tools, **self._arguments | arguments)

    def render_task(self, prompt: str | Chat, images: int, tools: Tools) -> str:
        return self.encoder.render(prompt, images, **self._with(tools) | _continuation(prompt))

    def decode(self, token_ids: Sequence[int]) -> str:
        """Decodes the tokens, dropping all special tokens except those that mark reasoning and tool calls."""
        return self.decode_whole([token for token in token_ids if token not in self._unmarked])

    def read(self, reply: Generation) -> ReplyText:
        token_ids = reply.token_ids
        opening = self.encoder.opened_by(reply.prompt_ids, self.format)
        raw = self.decode_whole(token_ids)
        last = token_ids[-1:]
        if self.special_ids.isdisjoint(token_ids[:-1]) and (
            self._unmarked.issuperset(last) or last[0] not in self.special_ids
        ):
            return ReplyText(raw, reply.text, opening + reply.text)
        runs = [list(run) for skipped, run in itertools.groupby(token_ids, self._unmarked.__contains__) if not skipped]
        ordinary_ids = [token for token in token_ids if token not in self.special_ids]
        stop_string = self.decode_whole(ordinary_ids).removeprefix(reply.text)
        marked = self.decode(token_ids)
        parted = "\n".join(map(self.decode_whole, runs))
        return ReplyText(raw, marked.removesuffix(stop_string), opening + parted.removesuffix(stop_string))

    def message_of(self, reply: Generation, tools: Tools) -> dict[str, Any]:
        """Returns a reply as the chat route gives it, and as a client then sends it back."""
        stream = MessageStream(self.format, self.format.parser, tools)
        reasoning, content, calls = stream.feed(self.api_text(reply), is_last=True)
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [{"type": "function", "function": asdict(call)} for call in calls]
        return message

    def api_text(self, reply: Generation) -> str:
        read = self.read(reply)
        return read.to_parse if self.format.reasoning else read.marked

    def room_after(self, prompt_ids: Sequence[int], images: Sequence[bytes]) -> int:
        return self.context - len(self.encoder.expand(prompt_ids, images).token_ids if images else prompt_ids)

    def bridge(self, last_id: int, messages: Chat) -> list[int]:
        """Returns token ids that put `messages` between a reply ending in the token `last_id` and the next reply."""
        if self.chats:
            return self._turns.bridge(last_id, messages)
        text = "".join(f"\n{message['content']}" for message in messages) + "\n"
        return list(self.encoder.tokenizer.encode(text, add_special_tokens=False))

    def _with(self, tools: Tools) -> dict[str, Any]:
        return self._arguments | ({"tools": tools} if tools else {})

    def decode_whole(self, token_ids: Sequence[int]) -> str:
        return str(self.encoder.tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=False))


def _continuation(prompt: str | Chat) -> dict[str, Any]:
    is_begun = not isinstance(prompt, str) and prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")
    return {"continue_final_message": True} if is_begun else {}
