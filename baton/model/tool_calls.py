"""Finding tool calls in a model's text. Each family of models writes them its own way.

Text that does not parse, or that names no offered tool, stays text: nothing that a model wrote is lost.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from baton.request import plain_json

ParserName = Literal["auto", "hermes", "qwen_xml", "glm", "gemma", "mistral", "lfm", "harmony", "json", "pythonic"]
Schemas = Mapping[str, Mapping[str, Any]]

_GEMMA_QUOTE = '<|"|>'
_PARSE_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


@dataclass(frozen=True)
class ToolCall:
    """A call that a model wrote: the tool's name and its arguments."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Parser:
    """Finds and reads the tool calls of one format in a response."""

    read: Callable[[str, Schemas], list[ToolCall]]
    # These tags enclose each call. Without a closing tag, a call runs up to the next opening tag.
    opening: str = "<tool_call>"
    closing: str = "</tool_call>"
    # For formats without tags: a response that starts with one of these prefixes is parsed whole as calls.
    beginnings: tuple[str, ...] = ()
    inner_tags: tuple[str, ...] = ()

    @property
    def markup(self) -> tuple[str, ...]:
        """Returns the tags that surround a tool call, which a tokenizer may treat as special tokens."""
        return (self.opening, self.closing, *self.inner_tags)

    @property
    def constrained(self) -> "Parser":
        """Returns a parser that expects each call as a JSON object, which is what constrained decoding produces."""
        return replace(self, read=_read_constrained, beginnings=("{",) if self.beginnings else ())

    def split(self, text: str, tools: Sequence[Mapping[str, Any]]) -> tuple[str, list[ToolCall]]:
        """Returns the text without its tool calls, and those calls. `tools` are in OpenAI's form."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}
        if self.beginnings:
            calls = self._checked(text.strip(), schemas) if text.lstrip().startswith(self.beginnings) else []
            return "" if calls else text, calls
        # Tool calls inside <think> tags are ignored. Any model may be prompted to write these tags.
        thought, mark, said = text.rpartition("</think>")
        left, *blocks = [said] if said.lstrip().startswith("<think>") else said.split(self.opening)
        left = thought + mark + left
        calls = []
        for block in blocks:
            inside, _, after = block.partition(self.closing) if self.closing else (block, "", "")
            found = self._checked(inside.strip(), schemas)
            left += after if found else self.opening + block
            calls += found
        return left.rstrip() if calls else text, calls

    def _checked(self, text: str, schemas: Schemas) -> list[ToolCall]:
        try:
            calls = self.read(text, schemas)
            fit = all(call.name in schemas and isinstance(plain_json(call.arguments), dict) for call in calls)
        except _PARSE_ERRORS:
            return []
        return calls if fit else []


def _read_json(text: str, _: Schemas) -> list[ToolCall]:
    """Parses JSON tool calls, given as one object, several consecutive objects, or a list of objects."""
    calls = []
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict):
                raise ValueError("a call is an object")
            arguments: Any = call.get("arguments", call.get("parameters", {}))
            calls.append(
                ToolCall(call.get("name", ""), json.loads(arguments) if isinstance(arguments, str) else arguments)
            )
        text = text[end:].lstrip("; \n")
    return calls


def _read_constrained(text: str, _: Schemas) -> list[ToolCall]:
    return [ToolCall(**json.loads(text))]


def _read_xml(text: str, schemas: Schemas) -> list[ToolCall]:
    function = re.fullmatch(r"<function=([^>]+)>(.*)</function>", text, re.DOTALL)
    if function is None:
        return []
    values = {}
    for parameter in function[2].split("<parameter=")[1:]:
        name, _, rest = parameter.partition(">")
        values[name] = rest.partition("</parameter>")[0].removeprefix("\n").removesuffix("\n")
    return [_typed(function[1], values, schemas)]


def _read_glm(text: str, schemas: Schemas) -> list[ToolCall]:
    name, *pairs = text.split("<arg_key>")
    values = {
        pair.partition("</arg_key>")[0]: pair.partition("<arg_value>")[2].partition("</arg_value>")[0] for pair in pairs
    }
    return [_typed(name.strip(), values, schemas)]


def _read_gemma(text: str, _: Schemas) -> list[ToolCall]:
    """Parses Gemma's `call:f{a:1}`, in which keys have no quotes and special tokens enclose strings."""
    name, brace, rest = text.removeprefix("call:").partition("{")
    pieces = [
        json.dumps(piece) if number % 2 else re.sub(r"(?<=[{,])\s*([\w.-]+)\s*:", r'"\1":', piece)
        for number, piece in enumerate((brace + rest).split(_GEMMA_QUOTE))
    ]
    return [ToolCall(name, json.loads("".join(pieces)))]


def _read_mistral(text: str, schemas: Schemas) -> list[ToolCall]:
    """Parses Mistral's tool calls: `name[ARGS]{...}`, or the JSON list that older models write."""
    name, tag, arguments = text.partition("[ARGS]")
    return [ToolCall(name.partition("[CALL_ID]")[0], json.loads(arguments))] if tag else _read_json(text, schemas)


def _read_harmony(text: str, schemas: Schemas) -> list[ToolCall]:
    """Parses a gpt-oss message, whose header names the tool either before or after the channel name."""
    header, _, arguments = text.rpartition("<|start|>")[2].partition("<|message|>")
    recipient = re.search(r"to=functions\.([\w.-]+)", header)
    return [ToolCall(recipient[1], json.loads(arguments))] if recipient else []


def _typed(tool: str, values: Mapping[str, str], schemas: Schemas) -> ToolCall:
    """Converts arguments that the model wrote as bare text, using the tool's schema to tell which are strings."""
    properties = schemas.get(tool, {}).get("properties")
    arguments = {}
    for name, value in values.items():
        schema = properties.get(name) if isinstance(properties, dict) else None
        is_text = not isinstance(schema, dict) or '"string"' in json.dumps([schema.get("type"), schema.get("anyOf")])
        arguments[name] = value if is_text else _literal(value)
    return ToolCall(tool, arguments)


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except _PARSE_ERRORS:
            continue
    return text


def _read_python(text: str, _: Schemas) -> list[ToolCall]:
    """Reads `[f(a=1), g(b="x")]` without running it."""
    listed = ast.parse(text, mode="eval").body
    calls = []
    for node in listed.elts if isinstance(listed, ast.List) else ():
        if not isinstance(node, ast.Call) or node.args or any(word.arg is None for word in node.keywords):
            raise ValueError("a call has named arguments only")
        arguments = {str(word.arg): ast.literal_eval(word.value) for word in node.keywords}
        calls.append(ToolCall(ast.unparse(node.func), arguments))
    return calls


PARSERS: dict[str, Parser] = {
    "hermes": Parser(_read_json),
    "qwen_xml": Parser(_read_xml),
    "glm": Parser(_read_glm, inner_tags=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")),
    "gemma": Parser(_read_gemma, "<|tool_call>", "<tool_call|>", inner_tags=(_GEMMA_QUOTE,)),
    "mistral": Parser(_read_mistral, "[TOOL_CALLS]", "", inner_tags=("[ARGS]", "[CALL_ID]")),
    "lfm": Parser(_read_python, "<|tool_call_start|>", "<|tool_call_end|>"),
    "harmony": Parser(_read_harmony, "", "", ("<|channel|>", "to="), ("<|channel|><|constrain|><|message|><|start|>",)),
    "json": Parser(_read_json, "", "", ("{", "[")),
    "pythonic": Parser(_read_python, "", "", ("[",)),
}
