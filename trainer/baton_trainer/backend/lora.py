"""The adapter that a run trains: which layers it is on, how a model gets it, and its form for peft.

Linear layers get peft's wrappers. Experts get factors of Baton's own, since peft would add its product to a copy of
all the experts in every pass.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from baton.model import expert_lora, pretrained
from baton.model.mixtures import experts_of, matrices_of
from baton.types import ModelSource
from baton.weights.capturing.saved_names import SavedNames
from baton_trainer.backend.blocks import blocks_of
from baton_trainer.config import EXPERTS, LoraConfig


@dataclass(frozen=True)
class AdapterShape:
    """An adapter without its values. A path is that of a linear layer, or of a matrix of a stack of experts."""

    rank: int
    alpha: float
    paths: list[str]
    # By path, the ranks and alphas that differ from those above.
    ranks: Mapping[str, int]
    alphas: Mapping[str, float]
    is_stabilized: bool = False  # With rsLoRA, the scale is alpha / sqrt(rank).

    @classmethod
    def new(cls, model: Any, config: LoraConfig) -> "AdapterShape":
        return cls(config.rank, config.alpha or 2 * config.rank, _chosen_paths(model, config), {}, {})

    def peft_config(self, modules: list[str], parameters: list[str] | None = None) -> Any:
        import peft

        paths = {*modules, *(parameters or ())}
        return peft.LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,
            use_rslora=self.is_stabilized,
            rank_pattern={path: rank for path, rank in self.ranks.items() if path in paths},
            alpha_pattern={path: alpha for path, alpha in self.alphas.items() if path in paths},
            target_modules=modules,
            target_parameters=parameters or None,
            task_type="CAUSAL_LM",
        )


def targets_for(source: ModelSource, config: LoraConfig) -> list[str]:
    """Returns what a run on this model adapts, as a value of `trainer.lora.targets`. It reads no base weights.

    Raises ValueError if `config` names a layer that cannot be adapted.
    """
    if not config.rank:
        return []
    model_config = pretrained.load_config(source)
    if source.is_adapter:
        names = SavedNames(model_config)
        return _targets_of(list(names.read_adapter(source)), names.expert_matrices())
    with torch.device("meta"):
        model = pretrained.model_class(model_config)._from_config(copy.deepcopy(model_config))
    paths = _chosen_paths(model, config)
    return config.targets or _targets_of(paths, matrices_of(model))


def _targets_of(paths: list[str], expert_matrices: Mapping[str, object]) -> list[str]:
    names = [EXPERTS if path in expert_matrices else path.rpartition(".")[2] for path in paths]
    return list(dict.fromkeys(names))


def _chosen_paths(model: Any, config: LoraConfig) -> list[str]:
    in_blocks = {module for block in blocks_of(model) for module in block.modules()}
    linear = [path for path, module in model.named_modules() if isinstance(module, nn.Linear) and module in in_blocks]
    matrices = {}
    for path, matrix in matrices_of(model).items():
        if model.get_submodule(path.rpartition(".")[0]) in in_blocks:
            matrices[path] = matrix
    for target in config.targets or ():
        exists = bool(matrices) if target == EXPERTS else any(path.endswith(f".{target}") for path in linear)
        if not exists:
            known = ", ".join(_targets_of([*linear, *matrices], matrices))
            raise ValueError(f"trainer.lora.targets: the model has no {target!r}; it has {known}")
    chosen = [path for path in linear if config.adapts(path)]
    refused = _refused_by_peft(model, {path.rpartition(".")[2] for path in chosen})
    if refused and config.targets:
        raise ValueError(f"trainer.lora.targets: peft cannot adapt this model's {min(refused)!r}; leave it out")
    chosen = [path for path in chosen if path.rpartition(".")[2] not in refused]
    if config.adapts(EXPERTS):
        chosen += matrices
    if not chosen:
        raise ValueError("trainer.lora.rank: the model's blocks have no layer that LoRA can adapt; set it to 0")
    return chosen


def _refused_by_peft(model: Any, names: set[str]) -> set[str]:
    """Tries each layer name on a stand-in. peft refuses those that a fused kernel would bypass, as Mamba's does."""
    import peft

    refused = set()
    for name in names:
        stand_in: Any = nn.Module()
        stand_in.config = model.config
        stand_in.add_module(name, nn.Linear(1, 1))
        try:
            peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=[name]), stand_in)
        except ValueError:
            refused.add(name)
    return refused


def add_adapter(model: Any, shape: AdapterShape) -> None:
    """Adapts the model in place, and freezes the rest of it."""
    import peft

    linear, matrices = _by_kind(model, shape)
    model.requires_grad_(False)
    if linear:
        peft.inject_adapter_in_model(shape.peft_config(linear), model)
    for path in matrices:
        stack, _, matrix = path.rpartition(".")
        rank = shape.ranks.get(path, shape.rank)
        scale = shape.alphas.get(path, shape.alpha) / (math.sqrt(rank) if shape.is_stabilized else rank)
        expert_lora.add_factors(model.get_submodule(stack), matrix, rank, scale)


def factors_of(model: nn.Module, path: str) -> expert_lora.Factors:
    """Returns the two trained parameters of the layer or matrix at `path`."""
    owner, _, name = path.rpartition(".")
    if name in expert_lora.scales_of(model.get_submodule(owner)):
        down, up = expert_lora.factor_names(name)
        return model.get_parameter(f"{owner}.{down}"), model.get_parameter(f"{owner}.{up}")
    return model.get_parameter(f"{path}.lora_A.default.weight"), model.get_parameter(f"{path}.lora_B.default.weight")


def for_peft(model: Any, shape: AdapterShape) -> tuple[Any, dict[str, torch.Tensor]]:
    """Returns the config and the tensors of the adapter's folder. The model must not be sharded.

    The config names every layer in full: peft takes a bare `down_proj` to mean the experts too, at twice the rank.
    """
    linear, matrices = _by_kind(model, shape)
    wrappers = expert_lora.peft_layers(matrices)
    tensors = {}
    for path in shape.paths:
        down, up = factors_of(model, path)
        if path in wrappers:
            down, up = expert_lora.to_peft(down, up)
        prefix = f"base_model.model.{wrappers.get(path, path)}"
        tensors[f"{prefix}.lora_A.weight"] = down.detach().contiguous()
        tensors[f"{prefix}.lora_B.weight"] = up.detach().contiguous()
    return shape.peft_config(linear, matrices), tensors


def _by_kind(model: nn.Module, shape: AdapterShape) -> tuple[list[str], list[str]]:
    """Returns the paths of the adapted linear layers, and those of the experts' matrices in the model's order."""
    of_model = matrices_of(model)
    return [path for path in shape.paths if path not in of_model], [path for path in of_model if path in shape.paths]


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """The scales are set to 0, because peft's own switch changes `requires_grad`, which FSDP has recorded."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    scales = {stack: expert_lora.scales_of(stack) for stack in experts_of(model)}
    for layer in layers:
        layer.set_scale("default", 0.0)
    for stack, own in scales.items():
        stack.lora_scales = dict.fromkeys(own, 0.0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1.0)
        for stack, own in scales.items():
            stack.lora_scales = own
