"""A conversation's replies as training sequences. Each follows exactly the prompt that it would be sampled from."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from baton import Span
from baton.model.chat_format import QUESTION, Chat, Tools
from baton.request import IMAGE_MARK
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.data.reasoning import closed, split_reply, without_reasoning
from baton_trainer.data.windows import Windows
from baton_trainer.types import Segment

# Up to this many replies, it costs less to render the chat again for each than to take a shortcut.
_FEW_REPLIES = 4


class Replies:
    """Tokenizes the assistant's replies of one conversation, as the model would have sampled them."""

    def __init__(self, formatter: PromptFormatter, chat: Chat, images: Sequence[bytes], tools: Tools) -> None:
        self._formatter = formatter
        self._encoder = formatter.encoder
        self._format = formatter.format
        self._chat = chat
        self._images = tuple(images)
        self._tools = tools

    def segments(self, trained: Sequence[int]) -> list[Segment]:
        """Returns segments whose spans are the replies at the indices `trained`, in order."""
        first = next(index for index, message in enumerate(self._chat) if index and message["role"] == "assistant")
        images = self._images_before(first)
        if len(trained) > _FEW_REPLIES and images == self._images_before(trained[-1]):
            whole = self._as_one_sequence(trained, images)
            if whole:
                return [whole]
            windows = Windows(
                self._chat,
                prompt_after=lambda chat: self._tokenize(self._render(chat, len(images), opens_reply=True)),
                last_reply_of=lambda chat: self._last_reply_of(chat, images),
            )
            segments = windows.segments(trained)
            if segments:
                return segments
        return [self.alone(index) for index in trained]

    def alone(self, index: int) -> Segment:
        """Returns the sequence that ends with the reply at `index`, and trains only that."""
        return self._last_reply_of(self._chat[: index + 1], self._images_before(index))

    def _last_reply_of(self, chat: Chat, images: tuple[bytes, ...]) -> Segment:
        prompt_ids, whole = self._encode(chat, len(images))
        # A token may span the end of the prompt and the reply, so the response starts at the first id that differs.
        pairs = enumerate(zip(prompt_ids, whole, strict=False))
        start = next((at for at, pair in pairs if at and pair[0] != pair[1]), len(prompt_ids))
        response = whole[start:]
        length = self._length_to_end(response)
        if length:
            response = response[:length]
        elif self._encoder.tokenizer.eos_token_id is not None:
            response = [*response, self._encoder.tokenizer.eos_token_id]
        if not response or self._encoder.placeholder_ids.intersection(response):
            raise ValueError("the assistant's message is left out by the chat template, or holds an image")
        return Segment(whole[:start], response, [0.0] * len(response), [_span(0, len(response))], images)

    def _encode(self, chat: Chat, images: int) -> tuple[list[int], list[int]]:
        """Returns the token ids of the prompt for the chat's last message, and of the prompt with that message."""
        if not self._formatter.chats and len(chat) == 2:
            question = chat[0]["content"]
            return self._encoder.encode(question, images), self._encoder.encode(question + chat[1]["content"], images)
        prompt = self._render(chat[:-1], images, opens_reply=True)
        whole = self._render(chat, images)
        if not self._continues(prompt, whole, chat[-1]):
            reply = self._reply_text(prompt, chat[-1])
            whole = whole if reply is None else prompt + reply
        prompt_ids = self._tokenize(prompt)
        if self._format.opened_by(prompt) and whole.startswith(prompt):
            # The line break after the marker is in the prompt, so it must not merge with the reply's first.
            return prompt_ids, prompt_ids + self._tokenize(whole[len(prompt) :])
        return prompt_ids, self._tokenize(whole)

    def _continues(self, prompt: str, whole: str, reply: Mapping[str, Any]) -> bool:
        """Returns whether `whole` is the prompt and then the reply, with its reasoning."""
        reasoning, _ = split_reply(reply, self._format)
        return whole.startswith(prompt) and reasoning in whole[len(prompt) :]

    def _reply_text(self, prompt: str, reply: Mapping[str, Any]) -> str | None:
        """Returns the reply as the model would write it after `prompt`, or None if the template does not tell.

        This is for a template that cuts a finished reply's reasoning, or rewrites what precedes a finished reply.
        """
        markers = self._format.markers
        reasoning, _ = split_reply(reply, self._format)
        is_open = bool(self._format.opened_by(prompt))
        # Where the answer has a marker of its own, the closing one is only the start of a new message.
        is_closed = prompt.rstrip().endswith(markers.closing) and not markers.before_answer
        if reasoning and is_closed:
            raise ValueError(
                "a reply has reasoning, but the chat template's prompt turns reasoning off; turn it on in "
                "data.chat_template_arguments, as with enable_thinking: true, or take it out of the data"
            )
        opening = self._render([QUESTION], opens_reply=True)
        written = self._render([QUESTION, reply])
        if self._continues(opening, written, reply) and is_open == bool(self._format.opened_by(opening)):
            return written.removeprefix(opening)
        header = opening.rstrip().removesuffix(markers.closing).rstrip().removesuffix(markers.opening).rstrip()
        written = self._render([QUESTION, without_reasoning(reply, self._format)])
        if not written.startswith(header):
            return None
        _, found, rest = written.removeprefix(header).partition(markers.closing)
        if is_open and found:
            return reasoning + found + rest
        _, said = split_reply(reply, self._format)
        indentation = said[: len(said) - len(said.lstrip(" \t"))]
        answer = indentation + (rest if found else written.removeprefix(header)).lstrip()
        if is_open:
            return closed(reasoning, markers) + answer
        return f"{markers.opening}\n{closed(reasoning, markers)}{answer}" if reasoning else answer

    def _as_one_sequence(self, trained: Sequence[int], images: tuple[bytes, ...]) -> Segment | None:
        """Returns all replies in one sequence, in linear time, or None if they do not fit into one."""
        located = self._locate_replies(trained[-1], len(images))
        if located is None:
            return None
        text, places = located
        encoding = self._encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        token_ids = list(encoding["input_ids"])
        token_starts = [start for start, _ in encoding["offset_mapping"]]
        bounds = []
        for index in trained:
            first_character, end_character = places[index]
            start = bisect.bisect_left(token_starts, first_character)
            response = token_ids[start : bisect.bisect_left(token_starts, end_character)]
            length = self._length_to_end(response)
            spans_prompts_end = encoding["offset_mapping"][start - 1][1] > first_character
            if spans_prompts_end or not length or self._encoder.placeholder_ids.intersection(response):
                return None
            bounds.append((start, start + length))
        offset = bounds[0][0]
        response_ids = token_ids[offset : bounds[-1][1]]
        spans = [_span(start - offset, end - offset) for start, end in bounds]
        return Segment(token_ids[:offset], response_ids, [0.0] * len(response_ids), spans, images)

    def _locate_replies(self, last: int, images: int) -> tuple[str, dict[int, tuple[int, int]]] | None:
        """Returns the chat's text up to the message `last`, and the characters at which each reply starts and ends.

        Each turn is rendered after only the chat's first messages and the reply before it. Returns None unless
        these turns add up to the text of the whole chat, as they do if the template never rewrites earlier ones.
        """
        chat = self._chat
        replies = [index for index in range(1, last + 1) if chat[index]["role"] == "assistant"]
        head = chat[: replies[0]]
        pieces = []
        places = {}
        length = 0
        for previous, index in itertools.pairwise([replies[0], *replies]):
            window = [*head, *chat[previous:index]]
            try:
                known = self._render([*head, chat[previous]], images) if previous < index else ""
                prompt = self._render(window, images, opens_reply=True)
                whole = self._render([*window, chat[index]], images)
            except ValueError:
                return None
            if not (prompt.startswith(known) and self._continues(prompt, whole, chat[index])):
                return None
            pieces.append(whole[len(known) :])
            places[index] = (length + len(prompt) - len(known), length + len(pieces[-1]))
            length += len(pieces[-1])
        text = self._render(chat[: last + 1], images)
        return (text, places) if text == "".join(pieces) else None

    def _images_before(self, index: int) -> tuple[bytes, ...]:
        """Images that no mark places stand in the first message."""
        if not self._images or not any(IMAGE_MARK in message["content"] for message in self._chat):
            return self._images
        return self._images[: sum(message["content"].count(IMAGE_MARK) for message in self._chat[:index])]

    def _length_to_end(self, response: Sequence[int]) -> int:
        """Counts the tokens through the last end of a turn: a model never writes the line break that may follow it."""
        return max((at + 1 for at, token in enumerate(response) if token in self._encoder.end_ids), default=0)

    def _render(self, chat: Chat, images: int = 0, opens_reply: bool = False) -> str:
        return self._formatter.render(chat, images, self._tools, opens_reply)

    def _tokenize(self, text: str) -> list[int]:
        return list(self._encoder.tokenizer.encode(text, add_special_tokens=False))


def _span(start: int, end: int) -> Span:
    return Span(start, end, version=0, global_steps=None, replica="", stale_kv=False)
