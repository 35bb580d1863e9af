"""A dataset's prompts, and its environment's, as token ids: with the run's chat template and its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from baton.prompts import Chat, PromptEncoder
from baton_trainer.config import DataConfig
from baton_trainer.data.templates import template_text

Tools = Sequence[Mapping[str, Any]]

_REPLY = "\N{OBJECT REPLACEMENT CHARACTER}reply\N{OBJECT REPLACEMENT CHARACTER}"
_QUESTION = {"role": "user", "content": "?"}


class Prompting:
    def __init__(self, encoder: PromptEncoder, data: DataConfig, context: int) -> None:
        self.encoder = encoder
        self.context = context
        self._arguments: dict[str, Any] = {
            "chat_template": template_text(data.chat_template),
            **data.chat_template_arguments,
        }
        self.chats = bool(data.chat_template or encoder.chat_template) if data.chat is None else data.chat

    def encode(self, prompt: str | Chat, images: int = 0, tools: Tools = (), **arguments: Any) -> list[int]:
        """Text becomes a user's message, if that is what happens to the data's text."""
        if isinstance(prompt, str) and self.chats:
            prompt = [{"role": "user", "content": prompt}]
        arguments = self._arguments | arguments | ({"tools": tools} if tools else {})
        return self.encoder.encode(prompt, images, **arguments)

    def render(self, prompt: str | Chat, images: int = 0) -> str:
        return self.encoder.render(prompt, images, **self._arguments)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.encoder.tokenizer.decode(token_ids, skip_special_tokens=True))

    def room_after(self, prompt_ids: Sequence[int], images: Sequence[bytes]) -> int:
        return self.context - len(self.encoder.expand(prompt_ids, images).token_ids if images else prompt_ids)

    def shows(self, tools: Tools) -> bool:
        """Whether the template puts tools into the prompt at all."""
        return self.chats and self.encode([_QUESTION], tools=tools) != self.encode([_QUESTION])

    def bridge(self, last_id: int, messages: Chat) -> list[int]:
        """What comes between a reply and the next one: the end of its turn, the messages, and a new turn's start.

        The history is never rendered again, since neither templates nor tokenizers give back what was sampled.
        """
        tokenizer = self.encoder.tokenizer
        if self.chats:
            text = self._after_a_reply(messages)
            if messages and text == self._after_a_reply([]):
                raise ValueError(f"the chat template leaves out messages of the role {messages[0]['role']!r}")
        else:
            text = "".join(f"\n{each['content']}" for each in messages) + "\n"
        token_ids: list[int] = tokenizer.encode(text, add_special_tokens=False)
        ended_its_turn = token_ids[:1] == [last_id] and last_id in tokenizer.added_tokens_decoder
        return token_ids[ended_its_turn:]

    def _after_a_reply(self, messages: Chat) -> str:
        chat = [_QUESTION, {"role": "assistant", "content": _REPLY}, *messages]
        _, found, text = self.render(chat).partition(_REPLY)
        if not found:
            raise ValueError("the chat template leaves out earlier replies, so a conversation cannot go on")
        return text
