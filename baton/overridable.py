"""Tables of numbers that the environment can override."""

import dataclasses
import math
import os
from typing import Any, TypeVar

Table = TypeVar("Table")


def with_environment(defaults: Table, pattern: str, meaning: str) -> Table:
    """`pattern` makes a variable's name from a field's, in capitals."""
    table: Any = defaults
    for field in dataclasses.fields(table):
        variable = pattern.format(field.name.upper())
        if text := os.environ.get(variable):
            try:
                number = float(text)
            except ValueError:
                number = math.nan
            if not 0 < number < 1e6:
                raise ValueError(f"{variable} must be {meaning} between 0 and 1e6, not {text!r}")
            table = dataclasses.replace(table, **{field.name: number})
    return table  # type: ignore[no-any-return]
