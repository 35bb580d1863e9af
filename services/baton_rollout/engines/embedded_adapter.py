"""The LoRA adapter of the embedded engine."""

import functools
from collections.abc import Mapping

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from baton.model.expert_lora import AdaptedStack, Factors
from baton.weights.capturing import lora


class EmbeddedAdapter:
    """Applies an adapter's snapshot beside a transformers model's weights, whose names and values stay as they are."""

    def __init__(self, linear_layers: Mapping[str, str]) -> None:
        self._linear_layers = linear_layers
        self._applied: list[RemovableHandle | AdaptedStack] = []

    def replace(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        """The tensors are copied. Without any, the model is left with no adapter."""
        while self._applied:
            self._applied.pop().remove()
        by_stack: dict[str, dict[str, Factors]] = {}
        for name, down, up in lora.pairs(tensors):
            if name in self._linear_layers:
                layer = model.get_submodule(self._linear_layers[name])
                weight = layer.get_parameter("weight")
                hook = functools.partial(_with_change, down.to(weight, copy=True), up.to(weight, copy=True))
                self._applied.append(layer.register_forward_hook(hook))
            else:
                path, _, matrix = name.rpartition(".")
                by_stack.setdefault(path, {})[matrix] = down, up
        for path, factors in by_stack.items():
            self._applied.append(AdaptedStack(model.get_submodule(path), factors))


def _with_change(
    down: torch.Tensor, up: torch.Tensor, _: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor
) -> torch.Tensor:
    return output + inputs[0] @ down.T @ up.T
