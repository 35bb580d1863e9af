"""Turns a chat into the ids of its template's text, and keeps the ids that were sampled wherever that text has them.

A reply's text may have other tokenizations than the sampled one. Tokenizing the whole chat again would then start a new
training sequence at each turn. Where the template changes an earlier reply, as by dropping its reasoning, the prompt
follows the template, since that is what the model will see in production. The episode forks there.
"""

import bisect
from dataclasses import dataclass

import xxhash

from baton import Generation
from baton.model.prompts import require_near_context
from baton_trainer.data.formatter import PromptFormatter

_OPENING_TOKENS = 16  # A template opens a reply within so many tokens.


@dataclass(frozen=True)
class _Place:
    """A place from which a later prompt may go on. The text up to there is known by its length and digest alone."""

    text_bytes: int
    digest: bytes
    reply: Generation
    tokens: int  # So many ids of the reply's prompt, and then of the reply, lie before it.


class Splicer:
    """Remembers where the replies of one episode begin and end."""

    def __init__(self, formatter: PromptFormatter) -> None:
        self._formatter = formatter
        self._tokenizer = formatter.encoder.tokenizer
        self._places: list[_Place] = []  # These are sorted by length.

    def note(self, prompt_text: str, reply: Generation) -> None:
        opening = reply.prompt_ids[-_OPENING_TOKENS:]
        whole_text = prompt_text + self._text_after(opening[-1], reply.token_ids)
        self._add(whole_text, reply, len(reply.prompt_ids) + len(reply.token_ids))
        # If the reply is rewritten, only what follows its opening is tokenized again. No token spans a special one.
        for at, token in enumerate(opening):
            if token in self._formatter.special_ids:
                rest = self._text_after(token, opening[at + 1 :])
                if prompt_text.endswith(rest):
                    self._add(prompt_text.removesuffix(rest), reply, len(reply.prompt_ids) - len(opening) + at + 1)
                return

    def encode(self, prompt_text: str) -> list[int]:
        require_near_context(prompt_text, self._formatter.context)
        text = memoryview(prompt_text.encode())
        for place in reversed(self._places):
            if place.text_bytes > len(text) or xxhash.xxh3_128_digest(text[: place.text_bytes]) != place.digest:
                continue
            earlier_ids = (place.reply.prompt_ids + place.reply.token_ids)[: place.tokens]
            later_ids = self._ids_after(earlier_ids[-1], bytes(text[place.text_bytes :]).decode())
            if later_ids is not None:
                return earlier_ids + later_ids
        return self._tokenize(prompt_text)

    def _add(self, text: str, reply: Generation, tokens: int) -> None:
        encoded = text.encode()
        place = _Place(len(encoded), xxhash.xxh3_128_digest(encoded), reply, tokens)
        bisect.insort(self._places, place, key=lambda other: other.text_bytes)

    def _ids_after(self, last_id: int, text: str) -> list[int] | None:
        """Tokenizes text that follows a token, or returns None if it cannot be done without changing the text.

        Some tokenizers put a space before the beginning of a text, so the last token is tokenized with it if possible.
        """
        if last_id in self._formatter.special_ids:
            token_ids = self._tokenize(self._formatter.decode_whole([last_id]) + text)
            if token_ids[:1] == [last_id]:
                return token_ids[1:]
        token_ids = self._tokenize(text)
        return token_ids if self._text_after(last_id, token_ids) == text else None

    def _text_after(self, last_id: int, token_ids: list[int]) -> str:
        """Some tokenizers drop a space at the beginning of what they decode, so the token before is decoded too."""
        decode = self._formatter.decode_whole
        return decode([last_id, *token_ids]).removeprefix(decode([last_id]))

    def _tokenize(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
