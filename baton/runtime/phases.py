"""Named points at which a fault test can wait, fail, kill or spoil a value. In a real run nobody listens."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

listeners: list[Callable[[str, Any], None]] = []
alterations: dict[str, Callable[[Any], Any]] = {}


def reach(phase: str, subject: Any = None) -> None:
    for listener in listeners:
        listener(phase, subject)


def altered(name: str, value: T) -> T:
    """Returns `value`, or what a test puts in its place."""
    alter = alterations.get(name)
    return alter(value) if alter else value
