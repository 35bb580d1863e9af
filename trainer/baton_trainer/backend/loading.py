"""Builds a model on the meta device, shards it, and reads only this rank's slices of its weights."""

import contextlib
import copy
import functools
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping

from baton.model import adapter, pretrained
from baton.model.mixtures import experts_of
from baton.model.prompts import PromptEncoder
from baton.model.stored import Shapes, StoredTensors
from baton.types import ModelSource
from baton.weights.capturing.base_check import require_same_as_stored
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.capturing.sources import own_rows
from baton_trainer.backend import lora, starting_adapter
from baton_trainer.backend.device import local_shard
from baton_trainer.backend.linear_attention import pack_linear_attention
from baton_trainer.backend.model import TrainedModel
from baton_trainer.backend.parallelism import Mesh, parallelize
from baton_trainer.backend.precision import hold_in_float32
from baton_trainer.backend.spec import FROZEN_ROLES, BackendSpec


def load_sharded(
    role: str,
    spec: BackendSpec,
    prompts: PromptEncoder,
    dtype: torch.dtype,
    device: torch.device,
    keep_precise: Callable[[nn.Module, Collection[str]], list[nn.Parameter]] = hold_in_float32,
    saved_names: Callable[[Any, Shapes], SavedNames] = SavedNames,
) -> tuple[TrainedModel, Mesh]:
    """Raises if the policy would not be saved as it was loaded. Tests replace the last two arguments to see that."""
    config = spec.trainer
    with _parameters_on_meta():
        options = {"attn_implementation": config.attention} if config.attention else {}
        # The model stays in eval mode: dropout would make the trained policy differ from the sampled one.
        plain = (
            pretrained.model_class(prompts.config)
            ._from_config(copy.deepcopy(prompts.config), dtype=dtype, **options)
            .eval()
        )
        saved = _SavedWeights(adapter.base_of(prompts.source), plain)
        stored = StoredTensors.of(prompts.source, download=False)
        names = saved_names(prompts.config, stored.shapes)
        precise = keep_precise(plain, names.float32_tensors(stored.precise))
        # LoRA renames weights and FSDP replaces them, so the module that owns each weight is noted first, by its
        # original name.
        holders = {name: plain.get_submodule(name.rpartition(".")[0]) for name in plain.state_dict()}
        adapted = names.read_adapter(prompts.source)
        # An adapter is merged only into a model that is trained in full, and into that model's reference.
        is_beside = role == "teacher" or (role != "critic" and config.lora.rank > 0)
        if adapted and is_beside:
            starting_adapter.add_beside(plain, prompts.source, adapted)
        elif role == "policy" and config.lora.rank:
            lora.add_adapter(plain, lora.AdapterShape.new(plain, config.lora))
        pack_linear_attention(plain)
        pretrained.restore_time_step_limits(plain)
        model = TrainedModel(plain, prompts.placeholder_ids, critic=role == "critic")
    frozen = model.vision_parameters() if config.freeze_vision else ()
    for parameter in model.parameters() if role in FROZEN_ROLES else frozen:
        parameter.requires_grad_(False)
    if role == "policy" and config.expert_parallel > 1 and not experts_of(model):
        raise ValueError(f"trainer.expert_parallel: model {spec.model!r} has no stacked experts to spread")
    mesh = Mesh(config, device, bool(experts_of(model)))
    offload = spec.roles[role].cpu_offload
    parallelize(model, model.blocks, mesh, dtype, offload, precise)
    register_fsdp_forward_method(model, "with_weights")
    _allocate(model, torch.device("cpu") if offload else device, device)
    kept = set(model.modules())  # A critic has no LM head, so only the weights of the modules that remain are read.
    tensors = {name: getattr(at, name.rpartition(".")[2]) for name, at in holders.items() if at in kept}
    is_comparable = saved.read_into(tensors)
    if is_comparable and role == "policy":
        require_same_as_stored(plain, names, stored, dtype)
    _initialize_new_weights(model, spec.seed)
    if is_beside:
        starting_adapter.fill(plain, adapted)
    else:
        starting_adapter.merge(plain, adapted)
    return model, mesh


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this keeps buffers real, because rotary tables are not in the saved weights."""
    thread = threading.get_ident()  # The hook below is process-wide, and must ignore models built by other threads.

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or threading.get_ident() != thread:
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        yield


def _allocate(model: nn.Module, weights_device: torch.device, device: torch.device) -> None:
    buffers = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
    model.to_empty(device=weights_device)
    for module, name, buffer in buffers:
        setattr(module, name, buffer.to(device))


@torch.no_grad()
def _initialize_new_weights(model: TrainedModel, seed: int) -> None:
    """Every rank draws the full LoRA matrices, so that their values do not depend on the number of ranks."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if ".lora_A" in name:
            # The bound, 1 / sqrt(in_features), matches peft's initialization of lora_A.
            bound = weight.shape[-1] ** -0.5
            rows = own_rows(weight)
            local_shard(weight).copy_(torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)[rows])
        elif ".lora_B" in name or name.startswith("value_head."):
            local_shard(weight).zero_()


@dataclass
class _Conversion:
    """How saved tensors become one tensor of the model. Without a `converter`, a saved tensor is just renamed."""

    converter: Any
    # Tensor names in the weight files, grouped by the name pattern of `converter` that they match.
    sources: dict[str, list[str]] = field(default_factory=dict)

    @property
    def only_stacks(self) -> bool:
        """Whether the weight is built just by stacking checkpoint tensors, so a rank can read only its own."""
        first, *rest = self.converter.operations
        joins_rows = all(isinstance(step, conversion.Concatenate) and step.dim > 0 for step in rest)
        return isinstance(first, conversion.MergeModulelist) and first.dim == 0 and joins_rows


class _SavedWeights:
    """A model's weight files, read with transformers' own conversion rules."""

    def __init__(self, source: ModelSource, model: Any) -> None:
        self._name = source.name
        self._model = model
        stored = StoredTensors.of(source)
        self._files = {} if pretrained.quantization_of(model.config) else stored.files
        self._read = stored.read
        self._source = source
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, conversion.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, conversion.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        known = model.state_dict()
        prefix = model.base_model_prefix
        self._conversions: dict[str, _Conversion] = {}
        for saved in sorted(self._files, key=conversion.dot_natural_key):
            name, pattern = conversion.rename_source_key(saved, renamings, converters, prefix, known)
            if name not in known and saved in known:
                name = saved
                pattern = None
            if name in known:
                plan = self._conversions.setdefault(name, _Conversion(by_pattern.get(pattern)))
                plan.sources.setdefault(pattern or saved, []).append(saved)

    @torch.no_grad()
    def read_into(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        """Fills `tensors` from the weight files. A tied tensor may be saved under any one of its names.

        Returns whether the files are plain safetensors, which the result can be compared with.
        """
        missing = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
        for name, part in self._parts(tensors):
            target = local_shard(tensors[name])
            if part.shape != target.shape:
                raise ValueError(
                    f"model {self._name!r}: the saved {name} does not have the shape that its config gives"
                )
            if missing.pop(id(tensors[name]), None):
                target.copy_(part)
        if missing:
            raise ValueError(f"model {self._name!r}: its weights lack {min(missing.values())}")
        return bool(self._files)

    def _parts(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        if not self._files:  # Pickled or quantized weights cannot be read in slices.
            whole = pretrained.load_model(self._source, dequantize=True).state_dict()
            yield from ((name, _rows_of(whole[name], tensor)) for name, tensor in tensors.items())
        for name in tensors:
            plan = self._conversions.get(name)
            if plan is None:
                continue
            if plan.converter is None:
                [[saved]] = plan.sources.values()
                yield name, _rows_of(self._read(saved), tensors[name])
                continue
            rows = own_rows(tensors[name]) if plan.only_stacks else None
            if rows:
                yield from self._convert(name, plan, operator.itemgetter(slice(rows.start, rows.stop))).items()
            else:
                for key, whole in self._convert(name, plan, list).items():
                    yield key, _rows_of(whole, tensors[key])

    def _convert(
        self, name: str, plan: _Conversion, choose: Callable[[list[str]], list[str]]
    ) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(plan.converter)
        for pattern, names in plan.sources.items():
            for saved in choose(names):
                converter.add_tensor(name, saved, pattern, functools.partial(self._read, saved))
        return dict(converter.convert(name, model=self._model, config=self._model.config))


def _rows_of(whole: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Returns this rank's rows of `whole`, or all of it if `target` is unsharded or has another shape."""
    if not isinstance(target, DTensor) or whole.shape != target.shape:
        return whole
    rows = own_rows(target)
    return whole[rows.start : rows.start + len(rows)]
