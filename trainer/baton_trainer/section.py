"""The base of every config section."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def builtin_or_file(name: str, builtins: tuple[str, ...]) -> str:
    if name not in builtins and ".py:" not in name:
        raise ValueError(f"{name!r} is neither file.py:function nor one of {', '.join(builtins)}")
    return name
