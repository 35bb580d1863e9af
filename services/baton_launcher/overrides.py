"""YAML, `key.path=value` arguments, and their errors in one line."""

import re
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from baton.errors import describe_invalid

Model = TypeVar("Model", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """YAML 1.2's plain scalars: `1e-6` is a number, while `no`, `010` and `12:30` are text."""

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
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)


def parse_yaml(source: str | bytes, name: str) -> Any:
    try:
        return yaml.load(source, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{name}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{name} is not UTF-8 or UTF-16 text: {error}") from None


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for argument in arguments:
        path, equals, text = argument.partition("=")
        if not equals or not all(path.split(".")):
            raise ValueError(f"{argument!r} is not of the form key.path=value")
        settings = merged(settings, nested(path, _parse_value(text)))
    return settings


def nested(path: str, value: Any) -> dict[str, Any]:
    key, dot, rest = path.partition(".")
    return {key: nested(rest, value) if dot else value}


def _parse_value(text: str) -> Any:
    """A number, list or mapping where it reads as one. Anything else stays exactly as typed."""
    try:
        value = parse_yaml(text, "value")
    except ValueError:
        return text
    structured = text.startswith(("[", "{", '"', "'"))
    scalar = isinstance(value, int | float | None) and "#" not in text
    return value if structured or scalar else text


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both_sections = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_sections else value
    return result


def validated(model: type[Model], settings: dict[str, Any]) -> Model:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        raise ValueError(describe_invalid(error.errors())) from None
