"""Ray resource pools, and the worker groups that run on them. The names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from baton.cluster.batch import Batch
    from baton.cluster.connection import connect
    from baton.cluster.group import WorkerGroup
    from baton.cluster.pool import ResourcePool

__all__ = ["Batch", "ResourcePool", "WorkerGroup", "connect"]
_MODULES = {"Batch": "batch", "ResourcePool": "pool", "WorkerGroup": "group", "connect": "connection"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
