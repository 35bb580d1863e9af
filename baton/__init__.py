"""Baton: reinforcement learning on language models, without stopping generation for training.

The names in `__all__` are the Python API. Every submodule but `baton.cluster` and `baton.v1` is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from baton.clients.fleet import FleetClient
from baton.clients.rollout import RolloutClient
from baton.clients.trainer import TrainerClient
from baton.errors import BatonError
from baton.request import SamplingParams
from baton.types import Generation, ReplicaOutcome, Sample, Span, UpdateReport

if TYPE_CHECKING:
    from baton.weights.sending.publisher import WeightPublisher

__all__ = [
    "BatonError",
    "FleetClient",
    "Generation",
    "ReplicaOutcome",
    "RolloutClient",
    "Sample",
    "SamplingParams",
    "Span",
    "TrainerClient",
    "UpdateReport",
    "WeightPublisher",
]


def __getattr__(name: str) -> Any:
    if name == "WeightPublisher":  # The import is lazy, so that `import baton` loads no torch.
        return importlib.import_module("baton.weights.sending.publisher").WeightPublisher
    raise AttributeError(f"module 'baton' has no attribute {name!r}")
