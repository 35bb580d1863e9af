"""Splits streamed text into reasoning, content and tool calls. Chunk boundaries never change the result."""

from baton.model.chat_format import ChatFormat, Tools
from baton.model.tool_calls import Parser, ToolCall
from baton.serving.call import partial_match


class MessageStream:
    """Takes the reasoning out of one reply's text, and then the tool calls out of the rest."""

    def __init__(
        self,
        chat_format: ChatFormat,
        parser: Parser,
        tools: Tools,
        max_calls: int | None = None,
        is_continuation: bool = False,
    ) -> None:
        self._reasoning = ReasoningStream(chat_format, is_continuation)
        self._calls = ToolStream(parser, tools)
        self._max_calls = max_calls

    def feed(self, text: str, is_last: bool) -> tuple[str, str, list[ToolCall]]:
        """Returns (reasoning, content, tool calls) that are now safe to stream. Calls come only if `is_last`."""
        reasoning, said = self._reasoning.feed(text, is_last)
        content, calls = self._calls.feed(said, is_last)
        return reasoning, content, calls[: self._max_calls]


class ReasoningStream:
    """Recognises reasoning only at the start of a reply, since text already streamed as content cannot be recalled."""

    def __init__(self, chat_format: ChatFormat, is_continuation: bool) -> None:
        self._markers = chat_format.markers
        self._is_continuation = is_continuation
        self._phase = "start" if chat_format.reasoning else "answer"
        self._held = ""
        self._has_reasoned = False

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        markers = self._markers
        reasoning = ""
        self._held += text
        if self._phase == "start":
            if self._held.lstrip().startswith(markers.opening):
                self._phase = "reasoning"
                self._held = self._held.lstrip().removeprefix(markers.opening)
            elif is_last or not markers.opening.startswith(self._held.lstrip()):
                self._phase = "answer" if self._is_continuation else "between"
        if self._phase == "reasoning":
            reasoning = self._take_reasoning(is_last)
        if self._phase == "between":
            said = self._held.lstrip()
            if is_last or (said and not (markers.before_answer.startswith(said) and said != markers.before_answer)):
                self._phase = "answer"
                self._held = said.removeprefix(markers.before_answer)
        if self._phase != "answer":
            return reasoning, ""
        said = self._held
        self._held = ""
        return reasoning, said

    def _take_reasoning(self, is_last: bool) -> str:
        """Trailing white space is held back, since it is dropped if the reasoning ends there."""
        held = self._held if self._has_reasoned else self._held.lstrip()
        thought, closing, said = held.partition(self._markers.closing)
        if not (closing or is_last):
            thought = thought[: len(thought) - partial_match(thought, [self._markers.closing])]
        thought = thought.rstrip()
        if closing:
            self._phase = "between"
            self._held = said
        else:
            self._held = held[len(thought) :]
        self._has_reasoned |= bool(thought)
        return thought


class ToolStream:
    """Holds back text that may turn out to be a tool call, and parses the calls when the reply ends."""

    def __init__(self, parser: Parser, tools: Tools) -> None:
        self._parser = parser
        self._tools = tools
        self._text = ""
        self._sent = 0

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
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
        beginnings = self._parser.beginnings
        if beginnings:
            start = unsent.lstrip()
            may_be_calls = any(marker.startswith(start) or start.startswith(marker) for marker in beginnings)
            return unsent if self._sent or not may_be_calls else ""
        opening = self._parser.opening
        before, tag, _ = unsent.partition(opening)
        if not tag:
            before = before[: len(before) - partial_match(before, [opening])]
        # Trailing white space is not sent yet, since it is dropped if only tool calls follow.
        return before.rstrip()
