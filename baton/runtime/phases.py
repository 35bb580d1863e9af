"""Named points in an update, at which a fault test can wait, fail or kill. In a real run nobody listens."""

from collections.abc import Callable
from typing import Any

listeners: list[Callable[[str, Any], None]] = []


def reach(phase: str, subject: Any = None) -> None:
    for listener in listeners:
        listener(phase, subject)
