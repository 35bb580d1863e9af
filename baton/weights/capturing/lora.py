"""peft's LoRA adapters: as a snapshot of their own, or folded into the weights that they adapt.

For each adapted layer X, an adapter's snapshot has `X.lora_A.weight`, and `X.lora_B.weight` times the LoRA scale.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from baton.errors import BatonError, Code
from baton.model.adapter import AdaptedLayer
from baton.weights.snapshot.layout import Layout, TensorSpec

_PART = re.compile(r"(.*)\.(base_layer|lora_A|lora_B)\.")
_DOWN = ".lora_A.weight"
_UP = ".lora_B.weight"

Scales = dict[str, dict[str, float]]
Tensors = dict[str, torch.Tensor]


class MustMerge(Exception):
    """The adapter cannot be sent alone, so it must be merged into the base weights."""


class MergeLoss:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._change = self._error = 0.0

    def add(self, base: torch.Tensor, change: torch.Tensor) -> None:
        kept = (base + change).to(self._dtype).float() - base.to(self._dtype).float()
        self._change += change.square().sum().item()
        self._error += (kept - change).square().sum().item()

    @property
    def share(self) -> float | None:
        """Returns the error of rounding the merged weights, as a share of the change that LoRA made to them."""
        return math.sqrt(self._error / self._change) if self._change else None

    @property
    def matters(self) -> bool:
        return (self.share or 0) >= 0.01

    def __str__(self) -> str:
        dtype = str(self._dtype).removeprefix("torch.")
        return f"rounding to {dtype} loses {self.share or 0:.0%} of the adapter's change"


def owner_of(name: str) -> str:
    """Returns the path of a tensor's module. LoRA tensors belong to the layer that they adapt."""
    match = _PART.match(name)
    return match[1] if match else name.rpartition(".")[0]


def scales(modules: Iterable[tuple[str, nn.Module]], plain_name: Callable[[str], str]) -> Scales:
    found: Scales = {}
    layer: Any
    for path, layer in modules:
        if "lora_A" not in layer._modules:
            continue
        plain = isinstance(layer.base_layer, nn.Linear) and not layer.lora_variant and not any(layer.lora_bias.values())
        if not plain:
            raise BatonError(f"tensor {path!r}: only plain LoRA on linear layers can be published", Code.REFUSED)
        active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
        found[plain_name(f"{path}.")[:-1]] = {name: layer.scaling[name] for name in active if name in layer.lora_A}
    return found


def base_of(tensors: Tensors, layers: Scales) -> Tensors:
    return {
        name.replace(".base_layer.", "."): tensor
        for name, tensor in tensors.items()
        if owner_of(name) not in layers or ".base_layer." in name
    }


def merged(tensors: Tensors, layers: Scales, loss: MergeLoss | None) -> Tensors:
    result = base_of(tensors, layers)
    for name, base in result.items():
        if name.endswith(".weight") and layers.get(owner := owner_of(name)):
            change = torch.zeros_like(base, dtype=torch.float32)
            for adapter, scale in layers[owner].items():
                down, up = (tensors[f"{owner}.lora_{part}.{adapter}.weight"].float() for part in "AB")
                change.addmm_(up, down, alpha=scale)
            result[name] = base.float() + change
            if loss is not None:
                loss.add(base.float(), change)
    return result


def adapter_of(tensors: Tensors, layers: Scales, saved_names: Mapping[str, str]) -> Tensors:
    """Returns the adapter's tensors under the checkpoint's layer names, which `saved_names` gives."""
    result = {}
    for owner in dict.fromkeys(owner for owner in map(owner_of, tensors) if layers.get(owner)):
        if len(layers[owner]) > 1:
            raise MustMerge("several adapters are active")
        if f"{owner}.weight" not in saved_names:
            raise MustMerge(f"{owner} is not saved as a layer of its own")
        [(name, scale)] = layers[owner].items()
        saved = saved_names[f"{owner}.weight"].removesuffix(".weight")
        result[saved + _DOWN] = tensors[f"{owner}.lora_A.{name}.weight"]
        result[saved + _UP] = tensors[f"{owner}.lora_B.{name}.weight"].detach().float() * scale
    return result


def snapshot_of(layers: Iterable[AdaptedLayer]) -> Tensors:
    """Returns the tensors of an adapter that was read from its folder."""
    result = {}
    for layer in layers:
        result[layer.saved_name + _DOWN] = layer.down
        result[layer.saved_name + _UP] = layer.up * layer.scale
    return result


def adapter_layout(adapter: Tensors, served: Layout, base_checksum: str) -> Layout:
    dtypes = {name: served.specs[served.index[f"{owner_of(name)}.weight"]].dtype for name in adapter}
    return Layout((TensorSpec(name, tuple(each.shape), dtypes[name]) for name, each in adapter.items()), base_checksum)


def pairs(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    for layer in dict.fromkeys(map(owner_of, tensors)):
        yield layer, tensors[layer + _DOWN], tensors[layer + _UP]


def ranks_in(adapter: Layout, served: Layout) -> dict[str, int]:
    shapes = {spec.name: spec.shape for spec in adapter.specs}
    found = {}
    for layer in dict.fromkeys(map(owner_of, shapes)):
        down = shapes.get(layer + _DOWN, ())
        up = shapes.get(layer + _UP, ())
        weight = served.specs[served.index[name]].shape if (name := f"{layer}.weight") in served.index else ()
        if not (len(down) == len(up) == 2 and down[0] == up[1] and (up[0], down[1]) == weight):
            raise BatonError(f"the adapter of {layer!r} does not fit the served model", Code.REFUSED)
        found[layer] = down[0]
    if not found or 2 * len(found) != len(adapter.specs):
        raise BatonError("an adapter must have one A and one B for each layer, and nothing else", Code.REFUSED)
    return found
