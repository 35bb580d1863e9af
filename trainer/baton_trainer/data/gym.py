"""Rows that reasoning-gym generates, for a source such as `reasoning-gym:leg_counting?size=2000&max_animals=4`."""

import json
from typing import Any
from urllib.parse import parse_qsl

import yaml

from baton.errors import one_line
from baton_trainer.data.text_files import Row

PREFIX = "reasoning-gym:"
# reasoning-gym generates row i from seed + i, so training and validation get seeds that lie far apart.
_DEFAULTS = {"train": {"size": 10_000, "seed": 0}, "validation": {"size": 200, "seed": 1 << 30}}
_MAX_ROWS = 1_000_000


def generate_rows(source: str, split: str) -> list[tuple[str, Row]]:
    try:
        import reasoning_gym
    except ImportError:
        raise ValueError(
            f"{source}: reasoning-gym is not installed; it comes with Baton's extra of that name"
        ) from None
    name, _, query = source.removeprefix(PREFIX).partition("?")
    try:
        given = {key: yaml.safe_load(value) for key, value in parse_qsl(query, strict_parsing=bool(query))}
        settings: dict[str, Any] = _DEFAULTS[split] | given
        if not 0 < settings["size"] <= _MAX_ROWS:
            raise ValueError(f"size must be from 1 to {_MAX_ROWS}")
        entries = list(reasoning_gym.create_dataset(name, **settings))
    except Exception as error:
        raise ValueError(f"{source}: {one_line(error)}") from error
    task = {"gym_task": name, "gym_settings": json.dumps(settings)}
    # Some generators accept many answers and state none, so the rows have no `answer` column.
    rows = ({"prompt": entry["question"], "gym_entry": entry, **task} for entry in entries)
    return [(f"{source}, row {number}", row) for number, row in enumerate(rows, 1)]
