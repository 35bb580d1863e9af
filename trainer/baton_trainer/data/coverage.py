"""Checks that what a row says reaches the model. It knows no templates: it looks only at what one has written.

Two things are looked for. Each text must be in the rendered chat, which finds a template that cuts texts. A short
text can be there by chance, so a chat of the same shape is also rendered with a unique word in every part.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from baton.model.chat_format import THINK, Chat, Tools
from baton.request import IMAGE_MARK
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.data.literals import Literals
from baton_trainer.data.reasoning import split_reply

# A template may escape a text, as in JSON.
_ESCAPES = re.compile(r"\\+[nrt]?")
# A template may act on a tag or a switch in a text, such as `<think>` or `/no_think`, and not copy it.
_SWITCH = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|(?<![\w<\[/])/[a-z_]{4,}\b")
_REMEDY = "change the row, or set data.chat_template to a template that shows it"
_TOOL_WORD = "baton_offered_tool"
_MAX_SHAPES = 1024

# For each message: its role, whether it has text, and its number of tool calls.
_Shape = tuple[tuple[str, bool, int], ...]


class Coverage:
    """Finds the parts of a chat that the chat template leaves out of the tokens."""

    def __init__(self, formatter: PromptFormatter) -> None:
        self._formatter = formatter
        switches = {IMAGE_MARK, *_SWITCH.findall(formatter.template_source)}
        self._switches = re.compile("|".join(map(re.escape, sorted(switches, key=len, reverse=True))))
        self._probe = functools.lru_cache(_MAX_SHAPES)(self._render_shape)

    def require_shown(self, chat: Chat, tools: Tools, text: str, exempt: Collection[int] = ()) -> None:
        """Raises ValueError unless `text`, the rendered `chat`, has the tools and all messages but those `exempt`."""
        shape = tuple(
            (message["role"], bool(self._said(message).strip()), len(message.get("tool_calls", ()))) for message in chat
        )
        words = self._probe(shape, bool(tools))
        if tools and not (self._formatter.shows_tools if words is None else _TOOL_WORD in words):
            raise ValueError(
                "the chat template leaves out the row's tools, so the model would never see them; set "
                "data.chat_template to a template that shows them, or data.tools_key to '' to train without"
            )
        rendered = _Rendered(text)
        for index, message in enumerate(chat):
            if index in exempt:
                continue
            for place, (part, texts, arguments) in enumerate(_parts(message, self._said(message))):
                has_no_place = words is not None and _word(index, place) not in words
                if has_no_place or not self._holds(rendered, texts, arguments):
                    raise ValueError(f"the chat template leaves out {part} of {_named(index, message)}; {_REMEDY}")

    def require_trained(self, index: int, reply: Mapping[str, Any], trained_text: str) -> None:
        """Raises ValueError unless `trained_text` has the reply's reasoning, text and calls."""
        reasoning, answer = split_reply(reply, self._formatter.format)
        rendered = _Rendered(trained_text)
        for part, texts, arguments in [("the reasoning", [reasoning], None), *_parts(reply, answer)]:
            if not self._holds(rendered, texts, arguments):
                raise ValueError(
                    f"the chat template leaves out {part} of {_named(index, reply)}, so it would not be trained; "
                    f"{_REMEDY}"
                )

    def _said(self, message: Mapping[str, Any]) -> str:
        """Returns a message's text, without the reasoning that a template may drop from an earlier reply."""
        if message["role"] != "assistant":
            return str(message["content"])
        _, answer = split_reply(message, self._formatter.format)
        return answer.rpartition(THINK.closing)[2] if answer != message["content"] else answer

    def _holds(self, rendered: "_Rendered", texts: list[str], arguments: Any) -> bool:
        if arguments and not rendered.literals.has_all(arguments):
            return False
        return all(rendered.has(piece) for text in texts for piece in self._switches.split(text))

    def _render_shape(self, shape: _Shape, has_tools: bool) -> frozenset[str] | None:
        """Returns the unique words that the template keeps, or None if it refuses the made-up chat."""
        chat = []
        call_ids: list[str] = []
        for index, (role, has_text, calls) in enumerate(shape):
            message: dict[str, Any] = {"role": role, "content": _word(index, 0) if has_text else ""}
            if calls:
                message["tool_calls"] = [_made_up_call(index, int(has_text) + number) for number in range(calls)]
                call_ids = [call["id"] for call in message["tool_calls"]]
            if role == "tool":
                message["name"] = "tool"
                message["tool_call_id"] = call_ids.pop(0) if call_ids else "0" * 9
            chat.append(message)
        function = {"name": _TOOL_WORD, "description": "Any.", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}] if has_tools else []
        try:
            text = self._formatter.render(chat, 0, tools, opens_reply=shape[-1][0] != "assistant")
        except ValueError:
            return None
        return frozenset(re.findall(rf"{_TOOL_WORD}|baton_\d+_\d+_", text))


class _Rendered:
    """A rendered chat. Texts mostly come in order, so each search starts where the last one ended."""

    def __init__(self, text: str) -> None:
        self._original = text
        self._text = _squeezed(text)
        self._position = 0

    @functools.cached_property
    def literals(self) -> Literals:
        return Literals(self._original)

    def has(self, text: str) -> bool:
        for spelling in _spellings(text):
            wanted = _squeezed(spelling)
            found = self._text.find(wanted, self._position)
            if found < 0:
                found = self._text.find(wanted)
            if found >= 0:
                self._position = found + len(wanted)
                return True
        return False


def _spellings(text: str) -> Iterator[str]:
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]


def _squeezed(text: str) -> str:
    """Drops white space, which SentencePiece writes as ▁, and escapes. Tokenizers may also normalise Unicode."""
    return "".join(_ESCAPES.sub("", unicodedata.normalize("NFKD", text)).replace("▁", "").split())


def _parts(message: Mapping[str, Any], said: str) -> Iterator[tuple[str, list[str], Any]]:
    """Yields the name of each part of a message, the texts in it, and its arguments if it is a call."""
    if said.strip():
        yield "the text", [said], None
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        arguments = function.get("arguments")
        yield f"the call to {function['name']!r}", [function["name"], *_strings(arguments)], arguments


def _strings(value: Any) -> Iterator[str]:
    """Yields the keys and strings in a call's arguments. `Literals` looks for the other values."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, inner in value.items():
            if inner is not None:
                yield key
                yield from _strings(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner)


def _word(index: int, place: int) -> str:
    return f"baton_{index}_{place}_"


def _made_up_call(index: int, place: int) -> dict[str, Any]:
    function = {"name": _word(index, place), "arguments": {}}
    return {"id": f"{index:05}{place:04}", "type": "function", "function": function}


def _named(index: int, message: Mapping[str, Any]) -> str:
    return f"message {index + 1} (role {message['role']!r})"
