"""Finds a mixture's experts in a transformers model."""

from typing import Any

from torch import nn


def experts_of(model: nn.Module) -> list[Any]:
    """Returns the modules that each hold all the experts of one layer."""
    return [module for module in model.modules() if hasattr(module, "num_experts") and hasattr(module, "has_gate")]
