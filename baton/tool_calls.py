"""Finding tool calls in a model's text. Each family of models writes them its own way.

Text that does not parse, or that names no offered tool, stays text: nothing that a model wrote is lost.
"""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from baton.request import plain_json

ParserName = Literal["hermes", "qwen_xml", "json", "pythonic"]
Schemas = Mapping[str, Mapping[str, Any]]  # Each tool's parameters, by its name.

OPENING_TAG = "<tool_call>"
_CLOSING_TAG = "</tool_call>"
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Parser:
    read: Callable[[str, Schemas], list[ToolCall]]
    # The characters with which a response that is nothing but calls begins. None: calls stand in tags.
    first_characters: str | None = None

    def split(self, text: str, tools: Sequence[Mapping[str, Any]]) -> tuple[str, list[ToolCall]]:
        """The text that is left, and the calls. `tools` are in OpenAI's form."""
        schemas = {each["function"]["name"]: each["function"].get("parameters") or {} for each in tools}
        if self.first_characters:
            calls = self._checked(text.strip(), schemas)
            return "" if calls else text, calls
        # A call that the model only thinks about is no call.
        thought, mark, said = text.rpartition("</think>")
        left, *blocks = [said] if said.lstrip().startswith("<think>") else said.split(OPENING_TAG)
        left, calls = thought + mark + left, []
        for block in blocks:
            inside, _, after = block.partition(_CLOSING_TAG)
            found = self._checked(inside.strip(), schemas)
            left += after if found else OPENING_TAG + block
            calls += found
        return left.rstrip() if calls else text, calls

    def _checked(self, text: str, schemas: Schemas) -> list[ToolCall]:
        try:
            calls = self.read(text, schemas)
            fit = all(each.name in schemas and isinstance(plain_json(each.arguments), dict) for each in calls)
        except _UNREADABLE:
            return []
        return calls if fit else []


def _read_json(text: str, _: Schemas) -> list[ToolCall]:
    """Objects with `name` and `arguments` or `parameters`: one, several in a row, or a list."""
    calls = []
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        for each in value if isinstance(value, list) else [value]:
            if not isinstance(each, dict):
                raise ValueError("a call is an object")
            arguments: Any = each.get("arguments", each.get("parameters", {}))
            calls.append(
                ToolCall(each.get("name", ""), json.loads(arguments) if isinstance(arguments, str) else arguments)
            )
        text = text[end:].lstrip("; \n")
    return calls


def _read_xml(text: str, schemas: Schemas) -> list[ToolCall]:
    """Values are bare, so the tool's schema says which of them are strings."""
    function = re.fullmatch(r"<function=([^>]+)>(.*)</function>", text, re.DOTALL)
    if function is None:
        return []
    properties = schemas.get(function[1], {}).get("properties")
    arguments = {}
    for parameter in function[2].split("<parameter=")[1:]:
        name, _, rest = parameter.partition(">")
        value = rest.partition("</parameter>")[0].removeprefix("\n").removesuffix("\n")
        schema = properties.get(name) if isinstance(properties, dict) else None
        is_text = not isinstance(schema, dict) or '"string"' in json.dumps([schema.get("type"), schema.get("anyOf")])
        arguments[name] = value if is_text else _literal(value)
    return [ToolCall(function[1], arguments)]


def _literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except _UNREADABLE:
            continue
    return text


def _read_python(text: str, _: Schemas) -> list[ToolCall]:
    """`[f(a=1), g(b="x")]`. It is parsed, never run."""
    listed = ast.parse(text, mode="eval").body
    calls = []
    for each in listed.elts if isinstance(listed, ast.List) else ():
        if not isinstance(each, ast.Call) or each.args or any(word.arg is None for word in each.keywords):
            raise ValueError("a call has named arguments only")
        arguments = {str(word.arg): ast.literal_eval(word.value) for word in each.keywords}
        calls.append(ToolCall(ast.unparse(each.func), arguments))
    return calls


PARSERS: dict[str, Parser] = {
    "hermes": Parser(_read_json),
    "qwen_xml": Parser(_read_xml),
    "json": Parser(_read_json, "{["),
    "pythonic": Parser(_read_python, "["),
}
