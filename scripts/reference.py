"""Writes the tables of keys in docs/configuration.md from the config's fields. `make reference` runs it.

Each table stands between `<!-- keys: SECTION ... -->` and `<!-- end -->`. A dot stands for the keys of the top level.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from baton_launcher.config.run_config import RunConfig
from baton_trainer.config.section import AUTO_IF_UNSET
from baton_trainer.parts import load_part

PAGE = Path(__file__).parents[1] / "docs/configuration.md"
TABLE = re.compile(r"(<!-- keys: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
_REFUSED_IN_A_RUN = {"rollout.image_options"}


def with_current_tables(page: str) -> str:
    return TABLE.sub(lambda table: table[1] + _table(table[2].split()) + table[3], page)


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    """Returns the class of a section, or of each entry in a mapping of named sections."""
    for candidate in (field.annotation, *get_args(field.annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _table(sections: list[str]) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for section in sections:
        for name, field in RunConfig.model_fields.items():
            if name == section or (section == "." and section_of(field) is None):
                lines += _rows(name, field)
    return "\n".join(lines) + "\n"


def _rows(key: str, field: FieldInfo) -> Iterator[str]:
    """A section with a description of its own gets one row, since its keys are listed elsewhere."""
    section = section_of(field)
    if key in _REFUSED_IN_A_RUN:
        return
    if section is None or field.description:
        yield f"| `{key}` | {_default(field)} | {_meaning(key, field)} |"
        return
    prefix = key if field.annotation is section else f"{key}.NAME"
    for name, inner in section.model_fields.items():
        yield from _rows(f"{prefix}.{name}", inner)
    for part, reference in getattr(section, "BUILT_IN", {}).items():
        part_class: Any = load_part(reference)
        for name, inner in part_class.model_fields.items():
            yield f"| `{key}.{name}`, under `{part}` | {_default(inner)} | {_meaning(name, inner)} |"


def _default(field: FieldInfo) -> str:
    if field.is_required() or section_of(field) is not None:
        return ""
    if field.json_schema_extra == AUTO_IF_UNSET:
        return "`auto`"
    value = field.get_default(call_default_factory=True)
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:g}".replace("e-0", "e-")
    if type(value) is int:
        return str(value)
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _meaning(key: str, field: FieldInfo) -> str:
    if not field.description:
        raise ValueError(f"{key} has no docstring")
    meaning = " ".join(field.description.split())
    if get_origin(field.annotation) is Literal:
        *choices, last = [f"`{choice}`" for choice in get_args(field.annotation)]
        meaning = f"{meaning} One of {', '.join(choices)} and {last}."
    return meaning.removesuffix(".")


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
