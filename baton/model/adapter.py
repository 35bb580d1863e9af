"""A peft adapter's folder as a model: a base model, and low-rank changes to some of its linear layers and experts."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from baton.errors import one_line
from baton.model import expert_lora
from baton.model.expert_lora import ExpertMatrix
from baton.types import ModelSource

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# With one of these, a layer computes something else than its base weights plus a low-rank product.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "arrow_config", "layer_replication")
# These ways to initialize an adapter change the base weights too.
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class AdaptedLayer:
    """The layer's weight changes by `scale * up @ down`. For a matrix of experts, both factors are stacked."""

    saved_name: str
    down: torch.Tensor
    up: torch.Tensor
    scale: float

    @property
    def rank(self) -> int:
        return self.up.shape[-1]

    @property
    def is_of_experts(self) -> bool:
        return self.up.ndim == 3


def base_of(source: ModelSource) -> ModelSource:
    """Returns the model under an adapter, and any other model as it is."""
    if not source.is_adapter:
        return source
    settings = settings_of(source)
    name = settings.get("base_model_name_or_path")
    if not name or ModelSource(name).is_adapter or (name.startswith(("/", ".")) and not Path(name).is_dir()):
        raise ValueError(
            f"model {source.name!r} is an adapter, and its base {name!r} is not a model; "
            "correct base_model_name_or_path in its adapter_config.json"
        )
    return dataclasses.replace(source, name=name, revision=settings.get("revision") or source.revision)


def holder_of(source: ModelSource, *files: str) -> ModelSource:
    """Returns an adapter's own folder if it has one of `files`, and otherwise its base model."""
    has_one = any(Path(source.name, file).is_file() for file in files)
    return source if has_one else base_of(source)


def settings_of(source: ModelSource) -> dict[str, Any]:
    folder = Path(source.name)
    try:
        settings = dict(json.loads((folder / "adapter_config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"model {source.name!r}: cannot read its adapter_config.json: {one_line(error)}") from None
    if any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        raise ValueError(f"model {source.name!r} holds both a model and an adapter; give each a folder of its own")
    if settings.get("peft_type") != "LORA":
        raise _not_plain(source, f"is of type {settings.get('peft_type')}")
    for variant in _VARIANTS:
        if settings.get(variant):
            raise _not_plain(source, f"sets {variant}")
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        raise _not_plain(source, f"sets init_lora_weights to {settings['init_lora_weights']}")
    return settings


def read_layers(
    source: ModelSource, linear_layers: Mapping[str, str], expert_matrices: Mapping[str, ExpertMatrix]
) -> dict[str, AdaptedLayer]:
    """Returns the adapted linear layers and matrices of experts by path, or none if `source` is no adapter.

    `linear_layers` maps the saved names of the base model's layers to their paths. An adapter may use either.
    """
    if not source.is_adapter:
        return {}
    settings = settings_of(source)
    saved_names = {path: saved for saved, path in linear_layers.items()}
    endings = tuple(f".{target}" for target in settings.get("target_parameters") or ())
    targeted = [path for path in expert_matrices if f".{path}".endswith(endings)]
    wrapped = {layer: path for path, layer in expert_lora.peft_layers(targeted).items()}
    known = {*saved_names, *linear_layers, *wrapped}
    matrices: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in _read_tensors(source).items():
        match = _TENSOR_NAME.fullmatch(name)
        if match is None or match[1] not in known or tensor.ndim != 2:
            raise _not_plain(source, f"has tensor {name!r}")
        matrices.setdefault(match[1], {})[match[2]] = tensor.float()
    layers = {}
    for name, pair in matrices.items():
        if len(pair) < 2:
            raise ValueError(f"model {source.name!r}: its adapter lacks one of the two matrices of {name}")
        if name in wrapped:
            path = wrapped[name]
            down, up = _stacked(source, path, expert_matrices[path], pair["A"], pair["B"])
            layers[path] = AdaptedLayer(path, down, up, _scale(settings, path, rank=up.shape[-1]))
        else:
            path = name if name in saved_names else linear_layers[name]
            scale = _scale(settings, name, rank=len(pair["A"]))
            layers[path] = AdaptedLayer(saved_names[path], pair["A"], pair["B"], scale)
    if not layers:
        raise ValueError(f"model {source.name!r}: its adapter has no tensors")
    return layers


def _stacked(
    source: ModelSource, path: str, matrix: ExpertMatrix, down: torch.Tensor, up: torch.Tensor
) -> expert_lora.Factors:
    if up.shape != (matrix.outputs, len(down)) or down.shape[1] != matrix.inputs or len(down) % matrix.experts:
        raise ValueError(
            f"model {source.name!r}: the adapter of {path} does not fit the base model that adapter_config.json names"
        )
    return expert_lora.from_peft(down, up, matrix.experts)


def _read_tensors(source: ModelSource) -> dict[str, torch.Tensor]:
    pickled = Path(source.name, "adapter_model.bin")
    plain = pickled.with_suffix(".safetensors")
    try:
        if pickled.is_file() and not plain.is_file():
            return dict(torch.load(pickled, map_location="cpu", weights_only=True))
        return load_file(plain)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"model {source.name!r}: cannot read its adapter's weights: {one_line(error)}") from None


def _scale(settings: Mapping[str, Any], layer: str, rank: int) -> float:
    from peft.utils.other import get_pattern_key

    alphas = settings.get("alpha_pattern") or {}
    alpha = alphas.get(get_pattern_key(list(alphas), layer), settings["lora_alpha"])
    return float(alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank))


def _not_plain(source: ModelSource, why: str) -> ValueError:
    return ValueError(
        f"model {source.name!r}: its adapter {why}, and only plain LoRA on the base model's linear layers and "
        "stacked experts can be used; merge it with peft's merge_and_unload, and set model to the result"
    )
