"""Finds a mixture's experts in a transformers model, and records which of them each token goes to."""

import copy
import functools
import re
from typing import Any

import torch
from torch import nn

from baton.model import pretrained
from baton.model.expert_lora import ExpertMatrix, matrix_names


def experts_of(model: nn.Module) -> list[Any]:
    """Returns the modules that each hold all the experts of one layer."""
    return [module for module in model.modules() if hasattr(module, "num_experts") and hasattr(module, "has_gate")]


def is_mixture(config: Any) -> bool:
    with torch.device("meta"):
        return bool(experts_of(pretrained.model_class(config)._from_config(copy.deepcopy(config))))


def experts_by_layer(model: Any) -> dict[int, Any]:
    """Maps the number of each of the decoder's layers that has experts to them. It is empty if a layer has two sets."""
    decoder = model.get_decoder()
    stacks = set(experts_of(decoder))
    found = {}
    for name, module in decoder.named_modules():
        number = re.search(r"\.(\d+)\.", name)
        if module in stacks and number:
            found[int(number[1])] = module
    return found if len(found) == len(stacks) else {}


def matrices_of(model: nn.Module) -> dict[str, ExpertMatrix]:
    """Returns the matrices of all the model's stacks, by their parameters' paths and in their order."""
    stacks = set(experts_of(model))
    found = {}
    for path, stack in model.named_modules():
        if stack not in stacks:
            continue
        for name, weight in stack.named_parameters(recurse=False):
            if name in matrix_names(stack):
                experts, outputs, inputs = (weight.mT if stack.is_transposed else weight).shape
                found[f"{path}.{name}"] = ExpertMatrix(experts, outputs, inputs, not stack.is_concatenated)
    return found


class RouteRecorder:
    """Notes the choices that each layer's experts are called with, whatever kind of router made them."""

    def __init__(self, model: Any) -> None:
        self._choices: dict[int, torch.Tensor] = {}
        self._hooks = []
        stacks = experts_by_layer(model)
        self._layers = model.config.get_text_config().num_hidden_layers if stacks else 0
        self.mixture_layers = list(stacks)
        self.experts = max((stack.num_experts for stack in stacks.values()), default=0)
        for layer, stack in stacks.items():
            self._hooks.append(stack.register_forward_pre_hook(functools.partial(self._note, layer), with_kwargs=True))

    def last_routes(self) -> torch.Tensor | None:
        """Returns the last forward pass's experts as [tokens, layers, choices], or None if it has no such table."""
        shapes = {choices.shape for choices in self._choices.values()}
        if len(shapes) != 1:
            return None
        of_dense_layer = torch.zeros_like(next(iter(self._choices.values())))
        routes = torch.stack([self._choices.get(layer, of_dense_layer) for layer in range(self._layers)], 1)
        return routes.to(torch.uint8 if self.experts <= 256 else torch.int16)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, layer: int, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        for argument in (*arguments, *keywords.values()):
            if isinstance(argument, torch.Tensor) and not argument.is_floating_point():
                self._choices[layer] = argument.reshape(-1, argument.shape[-1])
