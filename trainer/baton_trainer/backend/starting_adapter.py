"""Starts from a model that is a peft adapter's folder: with the adapter beside the weights, or merged into them."""

import math
from collections.abc import Mapping

import torch
from torch import nn

from baton.model import adapter, pretrained
from baton.model.adapter import AdaptedLayer
from baton.types import ModelSource
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.capturing.sources import own_rows
from baton_trainer.backend import lora
from baton_trainer.backend.device import local_shard
from baton_trainer.config import EXPERTS, LoraConfig

Layers = Mapping[str, AdaptedLayer]


def require_continuable(source: ModelSource, config: LoraConfig) -> None:
    """Raises ValueError if the model is an adapter that cannot be used, or that `config` describes otherwise."""
    if not source.is_adapter:
        return
    layers = SavedNames(pretrained.load_config(source)).read_adapter(source)
    if not config.rank:
        return
    further = f"the run trains the adapter in {source.name!r} further"
    rank = max(layer.rank for layer in layers.values())
    if config.rank != rank:
        raise ValueError(f"trainer.lora.rank: {further}, so set it to that adapter's rank, {rank}")
    alpha = adapter.settings_of(source)["lora_alpha"]
    if config.alpha not in (None, alpha):
        raise ValueError(f"trainer.lora.alpha: {further}, whose alpha is {alpha}; leave the key out")
    own_targets = {EXPERTS if layer.is_of_experts else path.rpartition(".")[2] for path, layer in layers.items()}
    if config.targets and {target.rpartition(".")[2] for target in config.targets} != own_targets:
        listed = ", ".join(sorted(own_targets))
        raise ValueError(f"trainer.lora.targets: {further}, which adapts {listed}; leave the key out")


def add_beside(model: nn.Module, source: ModelSource, layers: Layers) -> lora.AdapterShape:
    """Gives the model an adapter like the folder's. `fill` gives it its values."""
    settings = adapter.settings_of(source)
    is_stabilized = bool(settings.get("use_rslora"))
    ranks = {}
    alphas = {}
    for path, layer in layers.items():
        _require_fit(model, path, layer)
        alpha = layer.scale * (math.sqrt(layer.rank) if is_stabilized else layer.rank)
        if layer.rank != settings["r"]:
            ranks[path] = layer.rank
        if not math.isclose(alpha, settings["lora_alpha"]):
            alphas[path] = alpha
    shape = lora.AdapterShape(settings["r"], settings["lora_alpha"], list(layers), ranks, alphas, is_stabilized)
    lora.add_adapter(model, shape)
    return shape


@torch.no_grad()
def fill(model: nn.Module, layers: Layers) -> None:
    for path, layer in layers.items():
        for factor, values in zip(lora.factors_of(model, path), (layer.down, layer.up), strict=True):
            local_shard(factor).copy_(values[own_rows(factor)])


@torch.no_grad()
def merge(model: nn.Module, layers: Layers) -> None:
    """Adds the adapter's change to this rank's rows of the weights. A stack's rows are its experts."""
    for path, layer in layers.items():
        _require_fit(model, path, layer)
        weight = model.get_parameter(path if layer.is_of_experts else f"{path}.weight")
        rows = local_shard(weight)
        up = layer.up[own_rows(weight)]
        down = layer.down
        if layer.is_of_experts:
            down = down[own_rows(weight)]
            stack = model.get_submodule(path.rpartition(".")[0])
            rows = rows.mT if stack.is_transposed else rows
        change = up.to(rows.device) @ down.to(rows.device)
        rows.copy_(change.mul_(layer.scale).add_(rows))


def _require_fit(model: nn.Module, path: str, layer: AdaptedLayer) -> None:
    """The experts' factors were checked when they were read."""
    if not layer.is_of_experts and model.get_parameter(f"{path}.weight").shape != (len(layer.up), layer.down.shape[1]):
        raise ValueError(f"model: the adapter of {path} does not fit the base model that adapter_config.json names")
