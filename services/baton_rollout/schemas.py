"""Narrows a JSON schema to what llguidance enforces exactly, or refuses it.

llguidance reads `oneOf` as `anyOf`, holds numbers as doubles, and counts a repeated key twice. Each would let a
response end that does not fit. Whatever fits the narrowed schema also fits the original.

The time taken here has no bound, so a caller's schema must first pass `schema_trial`.
"""

import itertools
import json
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# White space is limited, because a weak model would otherwise emit it until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_LARGEST_EXACT = 2**53 - 1
_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_APPLICATORS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_MAX_PROOF_DEPTH = 8
# llguidance expands a pattern only while it samples, and can then take memory in the square of the pattern's length.
_MAX_PATTERN_CHARACTERS = 4096


def json_grammar(schema_text: str) -> str:
    """Returns the right side of a Lark rule for the schema. Raises ValueError if it cannot be enforced."""
    schema = json.loads(schema_text)
    _Document(schema).narrow()
    return f"%json {json.dumps({**schema, 'x-guidance': _JSON_STYLE})}"


class _Document:
    """A schema with its references resolved. `subschemas` are the parts of it that can apply to a value."""

    def __init__(self, schema: Schema) -> None:
        self.subschemas: list[Schema] = []
        self._targets: dict[int, Any] = {}
        seen = set()
        pending: list[tuple[Any, Schema]] = [(schema, schema)]
        while pending:
            node, root = pending.pop()
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            self.subschemas.append(node)
            if isinstance(node.get("$id"), str) and not node["$id"].startswith("#"):
                root = node
            children = list(_children(node))
            if "$ref" in node:
                target = _resolve(node["$ref"], root)
                self._targets[id(node)] = target
                children.append(target)
                if target is None:  # A reference by anchor or by URI could name any definition.
                    children.extend(_mapping(root, "$defs").values())
                    children.extend(_mapping(root, "definitions").values())
            pending.extend((child, root) for child in children)

    def narrow(self) -> None:
        # Alternatives must exclude each other as the caller wrote them, so nothing changes until all are checked.
        tags = []
        for node in self.subschemas:
            if isinstance(node.get("oneOf"), list):
                tags.extend(self._tags_to_require(node))
        for node, key in tags:
            if key not in _required(node):
                node["required"] = [*_required(node), key]
        for node in self.subschemas:
            node.pop("discriminator", None)  # It is only a hint, and llguidance refuses it in a recursive union.
            _narrow_numbers(node)
            _check_min_properties(node)
            _check_patterns(node)
        _step_off_whole_bounds(self.subschemas)

    def _tags_to_require(self, node: Schema) -> list[tuple[Schema, str]]:
        """Checks that no response can fit two alternatives of a `oneOf`.

        pydantic leaves a union's tag optional if it has a default. Returns the tags that must become required.
        """
        shared: Schema = {keyword: node[keyword] for keyword in ("type", "required") if keyword in node}
        alternatives = node["oneOf"]
        constants = [_values(alternative) for alternative in alternatives]
        if all(values is not None for values in constants):
            listed = [value for values in constants for value in values or ()]
            if len(listed) == len(set(listed)):
                return []
        tags = []
        for first, second in itertools.permutations(alternatives, 2):
            if self._excludes([first, shared], [second], 0):
                continue
            for leaf in self._leaves(first, 0):
                if not self._excludes([leaf, shared], [second], 0):
                    tags.append(self._find_tag(leaf, shared, second))
        return tags

    def _find_tag(self, alternative: Any, shared: Schema, other: Any) -> tuple[Schema, str]:
        for part in self._parts([alternative]):
            for key in _mapping(part, "properties"):
                if self._excludes([alternative, shared, {"required": [key]}], [other], 0):
                    return part, key
        raise ValueError(
            "a value might fit several alternatives of a oneOf; use anyOf, or give them different types or tags"
        )

    def _leaves(self, schema: Any, depth: int) -> list[Any]:
        """Returns the alternatives of a union and of the unions in it, or else the schema itself."""
        if depth < _MAX_PROOF_DEPTH:
            for part in self._parts([schema]):
                alternatives = _alternatives(part)
                if alternatives:
                    return [leaf for alternative in alternatives for leaf in self._leaves(alternative, depth + 1)]
        return [schema]

    def _parts(self, schemas: list[Any]) -> list[Schema]:
        """Returns the schemas, and all that they also demand by `$ref` and `allOf`."""
        parts: dict[int, Schema] = {}
        pending = list(schemas)
        while pending:
            node = pending.pop()
            if node is False:
                node = {"type": []}
            if isinstance(node, dict) and id(node) not in parts:
                parts[id(node)] = node
                pending.append(self._targets.get(id(node)))
                if isinstance(node.get("allOf"), list):
                    pending.extend(node["allOf"])
        return list(parts.values())

    def _excludes(self, first: list[Any], second: list[Any], depth: int) -> bool:
        """Returns True if it is certain that no value fits all the schemas of both lists."""
        if depth > _MAX_PROOF_DEPTH:
            return False
        parts = self._parts(first + second)
        types = _TYPES.intersection(*(_types(part) for part in parts))
        value_sets = [values for values in map(_values, parts) if values is not None]
        if not types or (value_sets and not set.intersection(*value_sets)):
            return True
        if types == {"object"}:
            required = {key for part in parts for key in _required(part)}
            for key in sorted(required):
                if self._excludes([_property(part, key) for part in parts], [], depth + 1):
                    return True
        for union in parts:
            alternatives = _alternatives(union)
            if alternatives:
                rest = [_without_applicators(part) for part in parts if part is union or not _alternatives(part)]
                if all(self._excludes([alternative], rest, depth + 1) for alternative in alternatives):
                    return True
        return False


def _children(node: Schema) -> Iterator[Any]:
    yield from _mapping(node, "properties").values()
    yield from _mapping(node, "patternProperties").values()
    for keyword in _APPLICATORS:
        child = node.get(keyword)
        yield from child if isinstance(child, list) else [child]


def _resolve(reference: Any, root: Schema) -> Any:
    """Returns what a JSON pointer such as `#/$defs/name` names, or None for any other reference."""
    if not isinstance(reference, str):
        return None
    base, _, pointer = reference.partition("#")
    if base not in ("", root.get("$id")) or pointer[:1] not in ("", "/"):
        return None
    node: Any = root
    for escaped in unquote(pointer).split("/")[1:]:
        name = escaped.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(name)] if isinstance(node, list) else node[name]
        except (LookupError, TypeError, ValueError):
            return None
    return node


def _mapping(node: Schema, keyword: str) -> dict[str, Any]:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}


def _required(node: Schema) -> list[str]:
    keys = node.get("required")
    return [key for key in keys if isinstance(key, str)] if isinstance(keys, list) else []


def _alternatives(node: Schema) -> list[Any]:
    alternatives = node.get("anyOf") or node.get("oneOf")
    return alternatives if isinstance(alternatives, list) else []


def _without_applicators(node: Schema) -> Schema:
    return {keyword: value for keyword, value in node.items() if keyword not in ("$ref", "allOf", "anyOf", "oneOf")}


def _property(node: Schema, key: str) -> Any:
    """Returns a schema that an object's value at `key` must fit."""
    if key in _mapping(node, "properties"):
        return node["properties"][key]
    return True if node.get("patternProperties") else node.get("additionalProperties", True)


def _values(node: Any) -> set[tuple[str, Any]] | None:
    """Returns the type and the value of each constant that the schema allows, or None if it lists none.

    All arrays count as one value here, and so do all objects.
    """
    if not isinstance(node, dict):
        return None
    listed = [node["const"]] if "const" in node else node.get("enum")
    if not isinstance(listed, list):
        return None
    return {(_type_of(value), None if isinstance(value, list | dict) else value) for value in listed}


def _type_of(value: Any) -> str:
    names = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _types(node: Schema) -> set[str]:
    declared = node.get("type", list(_TYPES))
    names = declared if isinstance(declared, list) else [declared]
    types = {"number" if name == "integer" else str(name) for name in names}
    values = _values(node)
    return types if values is None else types & {name for name, _ in values}


def _narrow_numbers(node: Schema) -> None:
    """Pulls in a bound that only says "very large", such as that of an int64, and refuses other inexact numbers."""
    for keyword, sign in {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}.items():
        bound: Any = node.get(keyword)
        if _type_of(bound) == "number" and sign * bound > _LARGEST_EXACT:
            node[keyword] = sign * _LARGEST_EXACT
    for keyword in ("const", "enum", "multipleOf", "maximum", "exclusiveMaximum", "minimum", "exclusiveMinimum"):
        pending: list[Any] = [node.get(keyword)]
        while pending:
            value = pending.pop()
            if isinstance(value, list | dict):
                pending.extend(value.values() if isinstance(value, dict) else value)
            elif _type_of(value) == "number" and abs(value) > _LARGEST_EXACT:
                raise ValueError(f"{keyword} has a number beyond 2^53 - 1, which would be rounded; use a string")


def _step_off_whole_bounds(subschemas: list[Schema]) -> None:
    """llguidance allows a whole exclusive bound itself if the other bound has the same whole part, as in (0, 0.5].

    Such a bound moves inward by a billionth of the range. The other bound may be anywhere, since `allOf` joins them.
    """
    sides = [
        ("exclusiveMinimum", 1, ("maximum", "exclusiveMaximum")),
        ("exclusiveMaximum", -1, ("minimum", "exclusiveMinimum")),
    ]
    moves = []
    for keyword, sign, opposites in sides:
        others = [node.get(opposite) for node in subschemas for opposite in opposites]
        fractions = [other for other in others if isinstance(other, float) and sign * other > 0 and other % 1]
        nearest = {math.trunc(other): other for other in sorted(fractions, key=abs, reverse=True)}
        for node in subschemas:
            bound: Any = node.get(keyword)
            if _type_of(bound) == "number" and bound in nearest:
                step = max(abs(nearest[bound] - bound) * 1e-9, math.ulp(bound))
                moves.append((node, keyword, bound + sign * step))
    for node, keyword, bound in moves:
        node[keyword] = bound


def _check_patterns(node: Schema) -> None:
    for pattern in [node.get("pattern"), *_mapping(node, "patternProperties")]:
        if isinstance(pattern, str) and len(pattern) > _MAX_PATTERN_CHARACTERS:
            raise ValueError(f"a pattern has over {_MAX_PATTERN_CHARACTERS} characters; use enum for a list of values")


def _check_min_properties(node: Schema) -> None:
    """A grammar cannot keep free keys distinct, so at most one of them may be needed to reach `minProperties`."""
    minimum: Any = node.get("minProperties")
    has_free_keys = node.get("additionalProperties") is not False or node.get("patternProperties")
    if _type_of(minimum) == "number" and has_free_keys and minimum > len(set(_required(node))) + 1:
        raise ValueError("minProperties could be met by repeating a key; name the keys under required")
