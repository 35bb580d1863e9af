"""How a model marks its reasoning and writes tool calls, found by rendering dummy chats with its template."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from baton.model.tool_calls import PARSERS, Parser, ToolCall

Chat = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]


class Render(Protocol):
    """Applies a chat template, or raises ValueError. `opens_reply` is transformers' `add_generation_prompt`."""

    def __call__(self, chat: Chat, *, tools: Tools = (), opens_reply: bool = True) -> str: ...


@dataclass(frozen=True)
class Markers:
    """The strings that open and close a model's reasoning and, in some formats, introduce its answer."""

    opening: str
    closing: str
    before_answer: str = ""


THINK = Markers("<think>", "</think>")
# Reasoning tags to look for in a chat template's text when rendering a dummy chat does not reveal them.
_KNOWN_MARKERS = (
    Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"),
    Markers("<|channel>thought", "<channel|>"),
    THINK,
    Markers("[THINK]", "[/THINK]"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),
)

# A message may hold its reasoning under one of these keys.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# These messages are rendered to probe a chat template, so they use words that no template contains.
QUESTION = {"role": "user", "content": "BatonQuestion"}
ANSWER = "BatonAnswer"
_THOUGHT = "BatonThought"
_TOOL_NAME = "baton_tool"
_PARAMETERS = {
    "type": "object",
    "properties": {"word": {"type": "string", "description": "Any."}},
    "required": ["word"],
}
_TOOLS = [{"type": "function", "function": {"name": _TOOL_NAME, "description": "Any.", "parameters": _PARAMETERS}}]


def calling(names: Sequence[str]) -> dict[str, Any]:
    """Returns a dummy assistant message that calls these tools. Mistral's templates need nine-character call ids."""
    calls = [
        {"id": f"{number:09}", "type": "function", "function": {"name": name, "arguments": {"word": ANSWER}}}
        for number, name in enumerate(names)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@dataclass(frozen=True)
class ChatFormat:
    """How a model's chat template shows tools and reasoning, and so how its replies are parsed."""

    shows_tools: bool = False
    tool_parser: str | None = None
    reasoning: Markers | None = None
    reasoning_key: str | None = None  # The template reads a reply's reasoning from this key, if from any.
    shows_later_system: bool = True  # Whether the template shows a system message that is not the first message.

    @classmethod
    def of(cls, render: Render, source: str, added_tokens: Collection[str]) -> Self:
        def attempt(*replies: Mapping[str, Any], tools: Tools = ()) -> str:
            try:
                return render([QUESTION, *replies], tools=tools, opens_reply=not replies)
            except ValueError:
                return ""

        offered = attempt(tools=_TOOLS)
        turn_end = attempt({"role": "assistant", "content": ANSWER}).partition(ANSWER)[2]
        called = attempt(calling([_TOOL_NAME]), tools=_TOOLS)
        thought = dict.fromkeys(REASONING_KEYS, _THOUGHT)
        reasoned = attempt({"role": "assistant", "content": ANSWER, **thought})
        read_keys = (
            key
            for key in REASONING_KEYS
            if _THOUGHT in attempt({"role": "assistant", "content": ANSWER, key: _THOUGHT})
        )
        return cls(
            shows_later_system=_shows_later_system(render),
            shows_tools=_TOOL_NAME in offered,
            tool_parser=_find_parser(offered, called, turn_end),
            reasoning=_find_markers(reasoned, source, added_tokens),
            reasoning_key=next(read_keys, None),
        )

    def fitted(self, chat: Chat) -> Chat:
        """Returns a request's messages with each part where the template reads it."""
        messages: list[dict[str, Any]] = []
        holds_system = False  # Whether the last message is a user's only because a system message became one.
        for message in map(dict, chat):
            if self.reasoning_key and "reasoning_content" in message:
                message[self.reasoning_key] = message["reasoning_content"]
            is_later_system = bool(messages) and message["role"] == "system" and not self.shows_later_system
            # Some templates need the user's and the assistant's turns to alternate, so no turn is added needlessly.
            if (is_later_system and messages[-1]["role"] != "assistant") or (
                holds_system and message["role"] == "user"
            ):
                messages[-1]["content"] += f"\n\n{message['content']}"
                continue
            messages.append(message | {"role": "user"} if is_later_system else message)
            holds_system = is_later_system
        return messages

    def with_parser(self, name: str) -> Self:
        return self if name == "auto" else replace(self, tool_parser=name)

    @property
    def parser(self) -> Parser:
        return PARSERS[self.tool_parser or "hermes"]

    @property
    def markers(self) -> Markers:
        return self.reasoning or THINK

    def is_markup(self, token: str) -> bool:
        """Returns whether decoding must keep this special token, so that reasoning and calls can be parsed."""
        markers = self.markers
        return any(token in tag for tag in (*vars(markers).values(), *self.parser.markup))

    def opened_by(self, prompt_end: str) -> str:
        """Returns the tag that opens reasoning, such as `<think>`, if the prompt ends with it. Otherwise returns ""."""
        return self.markers.opening if prompt_end.rstrip().endswith(self.markers.opening) else ""

    def split(self, text: str) -> tuple[str, str]:
        """Returns a reply's reasoning and content. Reasoning that is never closed leaves no content."""
        markers = self.markers
        thought, _, said = text.rpartition(markers.closing)
        said, _, unfinished = said.partition(markers.opening)
        reasoning = thought.replace(markers.opening, "").replace(markers.closing, "\n") + unfinished
        return reasoning.strip(), said.strip().removeprefix(markers.before_answer).strip()

    def calls_in(self, text: str, tools: Tools) -> list[ToolCall]:
        """Returns the tool calls in a reply, ignoring any inside its reasoning."""
        return self.parser.split(self.split(text)[1], tools)[1]


def _shows_later_system(render: Render) -> bool:
    roles = ("system", "system", "user", "system", "assistant", "system", "user", "system")
    chat = [{"role": role, "content": f"{ANSWER}{number}"} for number, role in enumerate(roles)]
    try:
        text = render(chat)
    except ValueError:
        return False
    return all(message["content"] in text for message in chat)


def _find_parser(offered: str, called: str, turn_end: str) -> str | None:
    """Names the parser that reads the dummy tool call in the rendered chat `called`.

    If the template rendered no call, the parser is guessed from `offered`, a prompt that lists the tools.
    """
    reply = called.removeprefix(offered) if called.startswith(offered) else called.rpartition(QUESTION["content"])[2]
    reply = re.sub(r"<\|call\|>$", "", reply.removesuffix(turn_end))  # gpt-oss ends a tool call with `<|call|>`.
    for name, parser in PARSERS.items():
        if parser.split(reply, _TOOLS)[1] == [ToolCall(_TOOL_NAME, {"word": ANSWER})]:
            return name
    if ANSWER in reply:
        return None
    if "<function=" in offered:
        return "qwen_xml"
    return "hermes" if "<tool_call>" in offered else None


def _find_markers(reasoned: str, source: str, added_tokens: Collection[str]) -> Markers | None:
    before, thought, after = reasoned.partition(_THOUGHT)
    between, answer, _ = after.partition(ANSWER)
    if thought and answer and between.strip():
        known = (markers for markers in _KNOWN_MARKERS if markers.closing + markers.before_answer == between.strip())
        opening = re.search(r"(?:<[^<>]*>|\[[^\[\]]*\]|[^\s<>\[\]]+)$", before.rstrip())
        if opening:
            return next(known, Markers(opening[0], between.strip()))
    for markers in _KNOWN_MARKERS:
        if markers.opening in source or (not markers.before_answer and markers.closing in source):
            return markers
    return next((markers for markers in _KNOWN_MARKERS if markers.closing in added_tokens), None)
