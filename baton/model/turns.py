"""The tokens between a reply and the next one: the end of its turn, the new messages, and a new turn's start.

The history is never rendered again, since that would not reproduce the sampled token ids. Instead the new
messages are rendered after a dummy reply, and only what follows that reply is kept.
"""

import contextlib
from collections.abc import Collection
from typing import Any

from baton.model.chat_format import ANSWER, QUESTION, Chat, ChatFormat, Render, calling

_REPLY = {"role": "assistant", "content": ANSWER}


class Turns:
    """Gives the tokens between a model's reply and its next turn, so that earlier tokens are never rendered again."""

    def __init__(self, render: Render, chat_format: ChatFormat, tokenizer: Any, end_ids: Collection[int]) -> None:
        self._render = render
        self._format = chat_format
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._added = frozenset(tokenizer.added_tokens_decoder)

    def bridge(self, last_id: int, messages: Chat) -> list[int]:
        """Returns the token ids that append `messages` to a chat whose last reply ended with the token `last_id`."""
        text, starts_with_eos = self._after_calls(messages) or self._after_a_reply(messages)
        token_ids = self._encode(text)
        if last_id not in self._added:
            return token_ids
        before_messages = self._encode(text.partition(messages[0]["content"].strip() or text)[0] if messages else text)
        if last_id in before_messages and (last_id in self._end_ids or last_id == token_ids[0]):
            return token_ids[token_ids.index(last_id) + 1 :]
        # A reply that ended with an EOS token needs no second one from the template, even a different one.
        return token_ids[1:] if last_id in self._end_ids and starts_with_eos else token_ids

    def _after_a_reply(self, messages: Chat) -> tuple[str, bool]:
        """Renders `messages` after a dummy assistant reply, and returns the text that follows the reply.

        Also returns whether that text starts with an end-of-turn token.
        """
        _, found, text = self._render([QUESTION, _REPLY, *messages]).partition(ANSWER)
        if not found:
            raise ValueError("the chat template leaves out earlier replies, so a conversation cannot go on")
        if messages and text == self._render([QUESTION, _REPLY]).partition(ANSWER)[2]:
            raise ValueError(f"the chat template leaves out messages of the role {messages[0]['role']!r}")
        ending = self._render([QUESTION, _REPLY], opens_reply=False).partition(ANSWER)[2]
        return text, all(self._added.intersection(self._encode(piece)[:1]) for piece in (ending, text))

    def _after_calls(self, messages: Chat) -> tuple[str, bool] | None:
        """Renders tool results after a dummy tool call, which some templates need, and cuts the call off."""
        names = [message.get("name") or "tool" for message in messages if message["role"] == "tool"]
        if not names or messages[0]["role"] != "tool":
            return None
        for reply in (calling(names), calling(names[:1])):  # Llama's template allows one tool call per turn.
            ids = iter([call["id"] for call in reply["tool_calls"]] * len(names))
            results = [dict(message) for message in messages]
            for result in results:
                if result["role"] == "tool":
                    result["tool_call_id"] = next(ids)
            with contextlib.suppress(ValueError):
                alone = self._render([QUESTION, reply])
                text = self._render([QUESTION, reply, *results])
                if ANSWER in text and text != alone:
                    return self._past_the_call(text.rpartition(ANSWER)[2])
        return None

    def _past_the_call(self, text: str) -> tuple[str, bool] | None:
        """Removes the rest of the dummy tool call from the start of `text`, or returns None if it has no end.

        Returns the remaining text, and whether it starts with an end-of-turn token.
        """
        ends = [self._tokenizer.convert_ids_to_tokens(token_id) for token_id in self._end_ids]
        turn_end = min((text.index(end) for end in ends if end and end in text), default=-1)
        call, closing, rest = text.partition(self._format.parser.closing or text)
        if self._format.parser.closing and closing and not 0 <= turn_end < len(call):
            return rest, bool(self._added.intersection(self._encode(rest)[:1]))
        return (text[turn_end:], True) if turn_end >= 0 else None

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
