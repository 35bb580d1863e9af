"""Makes a command's flags from the fields of a config, so that a setting is declared only there."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from baton_launcher.config.overrides import parse_overrides

Command = TypeVar("Command", bound=Callable[..., None])


def with_flags_of(config: type[BaseModel]) -> Callable[[Command], Command]:
    """Gives a command, in place of its `**flags`, one option for each field. `settings_from` reads them."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
        added = [_parameter(name, field) for name, field in config.model_fields.items()]
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return command

    return decorate


def settings_from(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that the flags give, not yet validated."""
    settings = {}
    for name, value in flags.items():
        if isinstance(value, list):
            settings[name] = parse_overrides(value)
        elif value is not None:
            settings[name] = value
    return settings


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    """A mapping's flag is repeated for each entry, so its name is the singular."""
    meaning = " ".join((field.description or "").split())
    kind: Any
    if get_origin(field.annotation) is dict:
        flag = "--" + name.removesuffix("s").replace("_", "-")
        option = typer.Option(flag, metavar="KEY=VALUE", help=f"{meaning} Repeatable.")
        return _keyword(name, Annotated[list[str] | None, option], None)
    if get_origin(field.annotation) is Literal:
        kind = str
        meaning += f" One of {', '.join(get_args(field.annotation))}."
    else:
        kind = _plain_type(field.annotation)
    return _keyword(name, Annotated[kind | None, typer.Option(help=meaning)], field.default)


def _plain_type(annotation: Any) -> type:
    """Returns the type without `| None` and without its constraints, which pydantic checks later."""
    while get_args(annotation):
        annotation = get_args(annotation)[0]
    return annotation if annotation in (bool, int, float, Path) else str


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
