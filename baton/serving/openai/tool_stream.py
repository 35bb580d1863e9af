"""A response's text, split into content and tool calls as it arrives. The result is the same however it is cut."""

from collections.abc import Mapping, Sequence
from typing import Any

from baton.serving.feed import overhang
from baton.tool_calls import OPENING_TAG, Parser, ToolCall


class ToolStream:
    def __init__(self, parser: Parser, tools: Sequence[Mapping[str, Any]]) -> None:
        self._parser = parser
        self._tools = tools
        self._text = ""
        self._sent = 0

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """The content that is now certain. Calls come whole, with the last text."""
        if not self._tools:
            return text, []
        self._text += text
        if is_last:
            content, calls = self._parser.split(self._text, self._tools)
            return content[self._sent :], calls
        certain = self._certain(self._text[self._sent :])
        self._sent += len(certain)
        return certain, []

    def _certain(self, unsent: str) -> str:
        if first := self._parser.first_characters:
            return unsent if self._sent or unsent.lstrip()[:1] not in first else ""
        before, tag, _ = unsent.partition(OPENING_TAG)
        # White space is held too: if only calls follow, it is dropped.
        return (before if tag else before[: len(before) - overhang(before, [OPENING_TAG])]).rstrip()
