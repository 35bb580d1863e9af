"""Starts from a model that is a peft adapter's folder: with the adapter beside the weights, or merged into them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from baton.model import adapter, pretrained
from baton.model.adapter import AdaptedLayer
from baton.types import ModelSource
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.capturing.sources import own_rows
from baton_trainer.backend.device import local_shard
from baton_trainer.config import LoraConfig

Layers = Mapping[str, AdaptedLayer]


def require_continuable(source: ModelSource, config: LoraConfig) -> None:
    """Raises ValueError if the model is an adapter that cannot be used, or that `config` describes otherwise."""
    if not source.is_adapter:
        return
    layers = adapter.read_layers(source, SavedNames(pretrained.load_config(source)).linear_layers())
    if not config.rank:
        return
    further = f"the run trains the adapter in {source.name!r} further"
    rank = max(len(layer.down) for layer in layers.values())
    if config.rank != rank:
        raise ValueError(f"trainer.lora.rank: {further}, so set it to that adapter's rank, {rank}")
    alpha = adapter.settings_of(source)["lora_alpha"]
    if config.alpha not in (None, alpha):
        raise ValueError(f"trainer.lora.alpha: {further}, whose alpha is {alpha}; leave the key out")
    own_targets = {path.rpartition(".")[2] for path in layers}
    if config.targets and {target.rpartition(".")[2] for target in config.targets} != own_targets:
        listed = ", ".join(sorted(own_targets))
        raise ValueError(f"trainer.lora.targets: {further}, which adapts {listed}; leave the key out")


def add_beside(model: nn.Module, source: ModelSource, layers: Layers) -> Any:
    """Gives the model LoRA layers like the adapter's, and returns peft's config. `fill` gives them their values."""
    import peft

    settings = adapter.settings_of(source)
    is_stabilized = bool(settings.get("use_rslora"))
    ranks = {}
    alphas = {}
    for path, layer in layers.items():
        _require_fit(model, path, layer)
        rank = len(layer.down)
        alpha = layer.scale * (math.sqrt(rank) if is_stabilized else rank)
        if rank != settings["r"]:
            ranks[path] = rank
        if not math.isclose(alpha, settings["lora_alpha"]):
            alphas[path] = alpha
    config = peft.LoraConfig(
        r=settings["r"],
        lora_alpha=settings["lora_alpha"],
        use_rslora=is_stabilized,
        rank_pattern=ranks,
        alpha_pattern=alphas,
        target_modules=list(layers),
        task_type="CAUSAL_LM",
    )
    peft.inject_adapter_in_model(config, model)
    return config


@torch.no_grad()
def fill(model: nn.Module, layers: Layers) -> None:
    for path, layer in layers.items():
        for part, values in (("lora_A", layer.down), ("lora_B", layer.up)):
            weight = model.get_parameter(f"{path}.{part}.default.weight")
            local_shard(weight).copy_(values[own_rows(weight)])


@torch.no_grad()
def merge(model: nn.Module, layers: Layers) -> None:
    """Adds the adapter's change to this rank's rows of the weights."""
    for path, layer in layers.items():
        _require_fit(model, path, layer)
        weight = model.get_parameter(f"{path}.weight")
        rows = local_shard(weight)
        change = layer.up[own_rows(weight)].to(rows.device) @ layer.down.to(rows.device)
        rows.copy_(rows.float() + layer.scale * change)


def _require_fit(model: nn.Module, path: str, layer: AdaptedLayer) -> None:
    if model.get_parameter(f"{path}.weight").shape != (len(layer.up), layer.down.shape[1]):
        raise ValueError(f"model: the adapter of {path} does not fit the base model that adapter_config.json names")
