"""LoRA adapters: as a snapshot of their own, or folded into the weights that they adapt.

For each adapted layer X, an adapter's snapshot has `X.lora_A.weight`, and `X.lora_B.weight` times the LoRA scale.
A linear layer goes by its name in the checkpoint. A matrix of a stack of experts goes by its path in the transformers
model, since a checkpoint may hold each expert apart, and its factors are stacked as `expert_lora` describes.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from baton.errors import BatonError, Code
from baton.model import expert_lora
from baton.model.adapter import AdaptedLayer
from baton.model.expert_lora import ExpertMatrix, Factors
from baton.model.mixtures import experts_of
from baton.weights.snapshot.layout import Layout, TensorSpec

_PART = re.compile(r"(.*?)\.(base_layer|lora_A|lora_B)\.")
_FACTOR = re.compile(r"\.lora_[AB][._]")
_WRAPPER = re.compile(r"\.base_layer(?=\.)")
_DOWN = ".lora_A.weight"
_UP = ".lora_B.weight"

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Change:
    """What one active adapter adds to a weight: the product of the tensors with these names, times `scale`."""

    down: str
    up: str
    scale: float


@dataclass(frozen=True)
class AdaptedWeight:
    """A weight with LoRA beside it. It has no changes if its adapters are switched off, or merged already."""

    changes: list[Change]
    experts: int = 0  # 0 for a linear layer.
    is_transposed: bool = False  # Whether a stack holds it as [experts, inputs, outputs].


Adapters = dict[str, AdaptedWeight]  # By the weight's name in a model without LoRA.


class MustMerge(Exception):
    """The adapter cannot be sent alone, so it must be merged into the base weights."""


class MergeLoss:
    """Measures how much of an adapter is lost when the merged weights are rounded to a dtype."""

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


def adapters_in(modules: Iterable[tuple[str, nn.Module]], plain_name: Callable[[str], str]) -> Adapters:
    """Finds peft's LoRA layers, and the factors that Baton's trainer gives to stacks of experts."""
    found: Adapters = {}
    module: Any
    for path, module in modules:
        if "lora_A" in module._modules:
            name, weight = _adapted_by_peft(module, plain_name(f"{path}."))
            found[name] = weight
        for matrix, scale in expert_lora.scales_of(module).items():
            prefix = plain_name(f"{path}.")
            down, up = expert_lora.factor_names(matrix)
            changes = [Change(prefix + down, prefix + up, scale)]
            found[prefix + matrix] = AdaptedWeight(changes, module.num_experts, module.is_transposed)
    return found


def _adapted_by_peft(layer: Any, prefix: str) -> tuple[str, AdaptedWeight]:
    base = layer.get_base_layer()
    parameter = getattr(layer, "parameter_name", None)  # It is set for peft's `target_parameters`.
    is_linear = parameter is None and isinstance(base, nn.Linear)
    is_stack = base in experts_of(base) and parameter in expert_lora.matrix_names(base)
    if not (is_linear or is_stack) or layer.lora_variant or any(layer.lora_bias.values()):
        message = f"tensor {prefix[:-1]!r}: only plain LoRA on linear layers and experts can be published"
        raise BatonError(message, Code.REFUSED)
    active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
    changes = []
    for name in active:
        if name in layer.lora_A:
            changes.append(
                Change(f"{prefix}lora_A.{name}.weight", f"{prefix}lora_B.{name}.weight", layer.scaling[name])
            )
    if is_linear:
        return f"{prefix}weight", AdaptedWeight(changes)
    return _WRAPPER.sub("", f"{prefix}{parameter}"), AdaptedWeight(changes, base.num_experts, base.is_transposed)


def changed(base: Iterable[str], adapters: Adapters) -> Adapters:
    """Returns the weights among those named in `base` that an adapter changes."""
    return {name: adapters[name] for name in base if name in adapters and adapters[name].changes}


def base_of(tensors: Tensors, adapters: Adapters) -> Tensors:
    if not adapters:
        return dict(tensors)
    return {_WRAPPER.sub("", name): tensor for name, tensor in tensors.items() if not _FACTOR.search(name)}


def merged(tensors: Tensors, adapters: Adapters, loss: MergeLoss | None) -> Tensors:
    """Takes whole tensors. The adapted ones come back in float32."""
    result = base_of(tensors, adapters)
    for name, weight in changed(result, adapters).items():
        result[name] = result[name].to(torch.float32, copy=True)
        terms = [(*_factors(tensors, weight, change), change.scale) for change in weight.changes]
        if not weight.experts:
            _add_products(result[name], terms, loss)
            continue
        # The experts are merged one by one, so that no temporary tensor has the size of the stack.
        for expert, matrix in enumerate(result[name].mT if weight.is_transposed else result[name]):
            _add_products(matrix, [(down[expert], up[expert], scale) for down, up, scale in terms], loss)
    return result


def _add_products(
    matrix: torch.Tensor, terms: list[tuple[torch.Tensor, torch.Tensor, float]], loss: MergeLoss | None
) -> None:
    change = matrix.new_zeros(matrix.shape)
    for down, up, scale in terms:
        change.addmm_(up.float(), down.float(), alpha=scale)
    if loss is not None:
        loss.add(matrix, change)
    matrix += change


def _factors(
    tensors: Tensors, weight: AdaptedWeight, change: Change, whole: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> Factors:
    down = tensors[change.down]
    up = tensors[change.up]
    if not weight.experts or down.ndim == 3:
        return down, up
    if whole is not None:  # peft's matrices are not sharded by expert.
        down = whole(down)
        up = whole(up)
    return expert_lora.from_peft(down, up, weight.experts)


def adapter_of(
    tensors: Tensors, adapters: Adapters, saved_names: Mapping[str, str], whole: Callable[[torch.Tensor], torch.Tensor]
) -> Tensors:
    """Returns the adapter's snapshot. `saved_names` gives the checkpoint's names, and `whole` gathers a tensor."""
    result = {}
    for name, weight in changed(base_of(tensors, adapters), adapters).items():
        if len(weight.changes) > 1:
            raise MustMerge("several adapters are active")
        if not weight.experts and name not in saved_names:
            raise MustMerge(f"{owner_of(name)} is not saved as a layer of its own")
        layer = name if weight.experts else saved_names[name].removesuffix(".weight")
        [change] = weight.changes
        down, up = _factors(tensors, weight, change, whole)
        result[layer + _DOWN] = down
        result[layer + _UP] = up.detach().float() * change.scale
    return result


def snapshot_of(layers: Iterable[AdaptedLayer]) -> Tensors:
    """Returns the tensors of an adapter that was read from its folder."""
    result = {}
    for layer in layers:
        result[layer.saved_name + _DOWN] = layer.down
        result[layer.saved_name + _UP] = layer.up * layer.scale
    return result


def adapter_layout(adapter: Tensors, served: Layout, base_checksum: str) -> Layout:
    """A linear layer's factors get the dtype of its weight, and the experts' that of the model's largest tensor."""
    largest = max(served.specs, key=lambda spec: math.prod(spec.shape))
    specs = []
    for name, factor in adapter.items():
        adapted = largest if factor.ndim == 3 else served.specs[served.index[f"{owner_of(name)}.weight"]]
        specs.append(TensorSpec(name, tuple(factor.shape), adapted.dtype))
    return Layout(specs, base_checksum)


def pairs(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    for layer in dict.fromkeys(map(owner_of, tensors)):
        yield layer, tensors[layer + _DOWN], tensors[layer + _UP]


def ranks_in(adapter: Layout, served: Layout, expert_matrices: Mapping[str, ExpertMatrix]) -> dict[str, int]:
    """Returns each adapted layer's rank. Raises if the adapter is not one for the served model."""
    shapes = {spec.name: spec.shape for spec in adapter.specs}
    found = {}
    for layer in dict.fromkeys(map(owner_of, shapes)):
        down = shapes.get(layer + _DOWN, ())
        up = shapes.get(layer + _UP, ())
        if layer in expert_matrices:
            fits = expert_matrices[layer].fits(down, up)
        else:
            index = served.index.get(f"{layer}.weight")
            weight = () if index is None else served.specs[index].shape
            fits = len(down) == len(up) == 2 and down[0] == up[1] and (up[0], down[1]) == weight
        if not fits:
            raise BatonError(f"the adapter of {layer!r} does not fit the served model", Code.REFUSED)
        found[layer] = up[-1]
    if not found or 2 * len(found) != len(adapter.specs):
        raise BatonError("an adapter must have one A and one B for each layer, and nothing else", Code.REFUSED)
    return found
