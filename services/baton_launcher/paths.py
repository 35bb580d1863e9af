"""Making a config's paths absolute, so that every process of a run finds the same files.

A name that is no file or folder stays as it is: it may be a hub name, or a template's text.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# Keys, and the form of their values: a path, and what may follow it. The first that finds a file wins.
_RULES = [
    (
        r"model|distill\.teacher|trainer\.critic\.model|data\.(train|validation|prompt_template|chat_template)",
        r"(.+)()",
    ),
    (r"data\.(train|validation)", r"(.+)(@.*)"),
    (r"(reward|advantage|loss|environment|models\.[^.]+)\.function", r"(.+\.py)(:.*)"),
    # Arguments are anybody's, so only what looks like a path counts.
    (r"(environment|models\.[^.]+)\.arguments\..+", r"(.+\.(?:py|sh)|\.\.?/.+?)(:\w+|)"),
]
_OF_A_DATASET = r"(datasets\.[^.]+\.)?"


def anchored(value: Any, bases: Sequence[Path], key: tuple[str, ...] = ()) -> Any:
    """A copy of some settings, with each path as it is found in the first of `bases` that has it."""
    if isinstance(value, dict):
        return {name: anchored(each, bases, (*key, str(name))) for name, each in value.items()}
    if isinstance(value, list):
        return [anchored(each, bases, key) for each in value]
    if isinstance(value, str):
        for keys, form in _RULES:
            match = re.fullmatch(f"{_OF_A_DATASET}({keys})", ".".join(key)) and re.fullmatch(form, value)
            if match and (found := _existing(match[1], bases)):
                return found + match[2]
    return value


def _existing(name: str, bases: Sequence[Path]) -> str | None:
    try:
        return next((str(path.resolve()) for base in bases if (path := base / Path(name).expanduser()).exists()), None)
    except (OSError, RuntimeError, ValueError):  # A template's text, too long to be a name.
        return None
