"""What differs between a checkpoint's config and the one that it is resumed with."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel


def config_changes(saved: dict[str, Any], config: BaseModel) -> list[str]:
    before, now = dict(flattened(saved)), dict(flattened(config.model_dump(mode="json")))
    # A key that the checkpoint does not know is from a later release, and is no change by the user.
    return [f"{key}: {before[key]} -> {value}" for key, value in now.items() if before.get(key, value) != value]


def flattened(settings: dict[str, Any], whole: tuple[str, ...] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. The sections named in `whole` are not opened."""
    for key, value in settings.items():
        if isinstance(value, dict) and value and f"{prefix}{key}" not in whole:
            yield from flattened(value, whole, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
