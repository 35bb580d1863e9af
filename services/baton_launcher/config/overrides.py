"""Parses and validates YAML and `key.path=value` arguments, with one-line errors."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from baton.errors import describe_invalid

Model = TypeVar("Model", bound=BaseModel)

_YES_OR_NO = r"(?i:yes|no|on|off)"
# Settings under these keys have no declared type, so an unquoted `no` could mean either text or false.
_UNTYPED = {"chat_template_arguments", "image_options", "vllm", "arguments"}
_MAX_DEPTH = 64
_MAX_VALUES = 200_000


class _YesOrNo(str):
    """Marks a YAML string that was written as an unquoted yes, no, on or off."""


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does: `1e-6` is a number, while `no`, `010` and `12:30` are text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in {
    "null": r"|~|null|Null|NULL|None",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
    "yes_or_no": _YES_OR_NO,
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:yes_or_no", lambda _, node: _YesOrNo(node.value))


def parse_yaml(source: str | bytes, name: str) -> Any:
    try:
        document = yaml.load(source, _Loader)
    except RecursionError:
        raise ValueError(f"{name} is nested more than {_MAX_DEPTH} deep") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{name}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{name} is not UTF-8 or UTF-16 text: {error}") from None
    # A YAML anchor can contain itself, or repeat until memory is full.
    for count, (path, _) in enumerate(_walk(document)):
        if len(path) > _MAX_DEPTH:
            raise ValueError(f"{name}: {'.'.join(path[:3])} holds itself, or is nested more than {_MAX_DEPTH} deep")
        if count > _MAX_VALUES:
            raise ValueError(f"{name}: its anchors repeat to more than {_MAX_VALUES} values")
    return document


def _walk(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(inner, (*path, str(key)))


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for argument in arguments:
        path, equals, text = argument.partition("=")
        if not equals or not all(path.split(".")):
            raise ValueError(f"{argument!r} is not of the form key.path=value")
        settings = with_dotted(settings, {path: _parse_value(text)})
    return settings


def with_dotted(settings: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    for path, value in changes.items():
        for key in reversed(path.split(".")):
            value = {key: value}
        settings = merged(settings, value)
    return settings


def _parse_value(text: str) -> Any:
    """Parses numbers, booleans, null, lists, mappings and quotes. Other text stays as typed."""
    try:
        value = parse_yaml(text, "value")
    except ValueError:
        return text
    structured = text.startswith(("[", "{", '"', "'"))
    scalar = isinstance(value, int | float | _YesOrNo | None) and "#" not in text
    return value if structured or scalar else text


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_sections else value
    return result


def validated(model: type[Model], settings: dict[str, Any]) -> Model:
    for path, value in _walk(settings):
        if isinstance(value, _YesOrNo) and _UNTYPED.intersection(path[:-1]):
            raise ValueError(
                f'{".".join(path)}: {value} could be text or a switch; write true or false, or "{value}" in quotes'
            )
    try:
        result = model.model_validate(plain(settings))
    except ValidationError as error:
        raise ValueError(describe_invalid(error.errors())) from None
    # pydantic accepts true as the number 1, so that mistake is caught here.
    values = dict(_walk(result.model_dump(exclude_unset=True)))
    for path, value in _walk(settings):
        if isinstance(value, bool) and type(values.get(path)) in (int, float):
            raise ValueError(f"{'.'.join(path)}: it must be a number, not {str(value).lower()}")
    return result


def plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {plain(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, _YesOrNo) else value
