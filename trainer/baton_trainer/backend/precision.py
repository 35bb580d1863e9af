"""Keeps in float32 the untrained tensors that a model needs so, such as a router's selection bias."""

from collections.abc import Collection

import torch
from torch import nn


def hold_in_float32(model: nn.Module, names: Collection[str]) -> list[nn.Parameter]:
    """Call it before the weights are read. Returns the parameters among `names`, which sharding must not round.

    FSDP rounds every parameter for the forward pass, so one that the model itself never trains becomes a buffer.
    """
    parameters = []
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        tensor = getattr(module, attribute)
        if tensor.requires_grad:
            parameters.append(tensor)
        else:
            delattr(module, attribute)
            module.register_buffer(attribute, torch.empty(tensor.shape, dtype=torch.float32))
    return parameters
