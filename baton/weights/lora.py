"""Folding peft's LoRA adapters into the weights that they adapt, since replicas serve plain models."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from baton.errors import BatonError, Code

_PART = re.compile(r"(.*)\.(base_layer|lora_A|lora_B)\.")

Scales = dict[str, dict[str, float]]


def owner_of(name: str) -> str:
    """The module that a tensor belongs to. An adapter's belong to the layer that it adapts."""
    match = _PART.match(name)
    return match[1] if match else name.rpartition(".")[0]


def scales(model: nn.Module, plain_name: Callable[[str], str]) -> Scales:
    """For each adapted layer, the scale of each active adapter."""
    found: Scales = {}
    layer: Any
    for path, layer in model.named_modules():
        if "lora_A" not in layer._modules:
            continue
        plain = isinstance(layer.base_layer, nn.Linear) and not layer.lora_variant and not any(layer.lora_bias.values())
        if not plain:
            raise BatonError(f"tensor {path!r}: only plain LoRA on linear layers can be published", Code.REFUSED)
        active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
        found[plain_name(f"{path}.")[:-1]] = {name: layer.scaling[name] for name in active if name in layer.lora_A}
    return found


def merged(tensors: dict[str, torch.Tensor], layers: Scales) -> dict[str, torch.Tensor]:
    result = {}
    for name, tensor in tensors.items():
        owner = owner_of(name)
        if owner not in layers:
            result[name] = tensor
        elif name == f"{owner}.base_layer.weight":
            for adapter, scale in layers[owner].items():
                down, up = (tensors[f"{owner}.lora_{part}.{adapter}.weight"].float() for part in "AB")
                tensor = torch.addmm(tensor.float(), up, down, alpha=scale)
            result[f"{owner}.weight"] = tensor
        elif name == f"{owner}.base_layer.bias":
            result[f"{owner}.bias"] = tensor
    return result
