"""The one LoRA adapter of a vLLM worker. Every request names it, and a load changes its weights in place.

So a request that is kept across an update goes on under the new adapter, as it would under new whole weights.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import PackedLoRALayerWeights
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.platform_utils import is_pin_memory_available

from baton.model.expert_lora import ExpertMatrix, Factors
from baton.runtime import phases
from baton.weights.capturing import lora
from baton.weights.snapshot.layout import Layout

REQUEST = LoRARequest("baton", 1, "snapshot")  # vLLM requires an adapter path, but "snapshot" is never read.


def absorbed_layers(model: torch.nn.Module) -> set[str]:
    """Returns the paths of the layers that the model lends to an attention kernel, as MLA does `kv_b_proj`.

    The kernel works on its own copy of their weights, and so leaves out an adapter that vLLM has accepted for them.
    """
    of_kernels: set[torch.nn.Module] = set()
    of_model: set[torch.nn.Module] = set()
    for module in model.modules():
        if module is _unwrapped(module):
            held = of_kernels if isinstance(module, AttentionLayerBase) else of_model
            held.update(map(_unwrapped, module.children()))
    lent = of_kernels & of_model
    return {path for path, module in model.named_modules(remove_duplicate=False) if _unwrapped(module) in lent}


def _unwrapped(layer: torch.nn.Module) -> torch.nn.Module:
    return getattr(layer, "base_layer", layer)


class WrappedExperts:
    """One layer's experts as vLLM has wrapped them, and the two matrices of the transformers model that they are."""

    def __init__(self, wrapper: Any, matrices: Mapping[str, ExpertMatrix]) -> None:
        self._wrapper = wrapper
        self.matrices = matrices
        # The paths of the matrices before and after the activation.
        self._first, self._last = sorted(matrices, key=lambda path: path.endswith(".down_proj"))

    def packed(self, name: str, adapter: Mapping[str, Factors], dtype: torch.dtype) -> PackedLoRALayerWeights | None:
        """Returns a copy of the factors of this worker's experts, in the order in which the wrapper takes them."""
        if not adapter.keys() & self.matrices.keys():
            return None
        first_down, first_up = self._own_factors(self._first, adapter)
        last_down, last_up = self._own_factors(self._last, adapter)
        downs = [_host_copy(first_down, dtype), _host_copy(last_down, dtype)]
        if isinstance(self._wrapper, FusedMoE3DWithLoRA):
            ups = [_host_copy(first_up, dtype), _host_copy(last_up, dtype)]
        else:  # This wrapper holds the gate and the up projection apart. Without a gate it ignores the third entry.
            gate, up = self._gate_and_up(first_up)
            downs.append(downs[0])
            ups = [_host_copy(factor, dtype) for factor in (gate, last_up, up)]
        rank = max(down.shape[1] for down in downs)
        return PackedLoRALayerWeights(name, rank, [rank] * len(ups), downs, ups)

    def _own_factors(self, path: str, adapter: Mapping[str, Factors]) -> Factors:
        """vLLM wants both matrices adapted, so one that the adapter leaves out gets zeros."""
        count = self._wrapper.local_num_experts
        if path not in adapter:
            matrix = self.matrices[path]
            return torch.zeros(count, 1, matrix.inputs), torch.zeros(count, matrix.outputs, 1)
        first = self._wrapper.ep_rank * count
        down, up = adapter[path]
        return down[first : first + count], up[first : first + count]

    def _gate_and_up(self, factor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._first.endswith(".gate_up_proj"):
            return factor, factor[:, :0]
        if self.matrices[self._first].is_interleaved:
            return factor[:, ::2], factor[:, 1::2]
        gate, up = factor.chunk(2, dim=1)
        return gate, up


def _wrapped_experts(wrappers: Mapping[str, Any], matrices: Mapping[str, ExpertMatrix]) -> dict[str, WrappedExperts]:
    """vLLM and transformers name a layer's experts differently, so they are paired by the layer's number."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, wrapper in wrappers.items():
        # Where experts do not divide evenly, a worker's are not at the place that vLLM's LoRA assumes.
        if isinstance(wrapper, FusedMoEWithLoRA) and wrapper.global_num_experts % wrapper.local_num_experts == 0:
            names[_layer_number(name)].append(name)
    of_layers: dict[str, dict[str, ExpertMatrix]] = defaultdict(dict)
    for path, matrix in matrices.items():
        of_layers[_layer_number(path)][path] = matrix
    found = {}
    for number, of_layer in of_layers.items():
        if len(names[number]) != 1 or len(of_layer) != 2:
            continue
        [name] = names[number]
        if all(matrix.experts == wrappers[name].global_num_experts for matrix in of_layer.values()):
            found[name] = WrappedExperts(wrappers[name], of_layer)
    return found


def _layer_number(path: str) -> str:
    match = re.search(r"\.(\d+)\.", path)
    return match[1] if match else ""


def _host_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The snapshot's memory is reused, so vLLM gets a copy. It is pinned, or vLLM would copy it again."""
    return torch.empty(tensor.shape, dtype=dtype, pin_memory=is_pin_memory_available()).copy_(tensor)


class Adapter:
    """Hands vLLM the adapter from memory. `layers` are the linear layers and experts' matrices that it applies."""

    def __init__(
        self, manager: Any, layout: Layout, linear_layers: Iterable[str], expert_matrices: Mapping[str, ExpertMatrix]
    ) -> None:
        self._manager = manager
        self._dtype = manager.lora_config.lora_dtype
        wrapped = manager._adapter_manager
        mapper = getattr(wrapped.model, "hf_to_vllm_mapper", None)
        self._mapper = mapper and mapper.get_rename_mapper()
        # vLLM silently ignores adapter layers that it has not wrapped.
        known = {*wrapped.modules, *(name for packed in wrapped.packed_modules.values() for name in packed)}
        known -= phases.altered("absorbed layers", absorbed_layers(wrapped.model))
        self.layers = [layer for layer in linear_layers if self._vllm_name(layer) in known]
        if not self.layers:
            raise ValueError("vLLM can adapt none of the model's layers")
        # vLLM rejects an empty adapter, so an all-zero one is used when there is no adapter.
        rows, columns = layout.specs[layout.index[f"{self.layers[0]}.weight"]].shape
        self._zeros = {self.layers[0]: (torch.zeros(1, columns), torch.zeros(rows, 1))}
        self._experts = _wrapped_experts(wrapped.modules, expert_matrices)
        for experts in self._experts.values():
            self.layers += experts.matrices
        manager._load_adapter = self._build
        self.replace({})

    def replace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._manager.remove_adapter(REQUEST.lora_int_id)
        adapter = {layer: (down, up) for layer, down, up in lora.pairs(tensors)}
        self._linear: dict[str, Factors] = {}
        for layer, (down, up) in adapter.items():
            if down.ndim == 2:
                self._linear[layer] = _host_copy(down, self._dtype), _host_copy(up, self._dtype)
        self._packed: dict[str, PackedLoRALayerWeights] = {}
        for name, experts in self._experts.items():
            packed = experts.packed(name, adapter, self._dtype)
            if packed is not None:
                self._packed[name] = packed
        self._manager.add_adapter(REQUEST)

    def _vllm_name(self, layer: str) -> str:
        return str(parse_fine_tuned_lora_name(f"{layer}.lora_A.weight", self._mapper)[0])

    def _build(self, request: LoRARequest) -> LoRAModel:
        """vLLM calls this method when a request names the adapter and the worker lacks it."""
        linear = self._linear or self._zeros
        tensors = {}
        for layer, (down, up) in linear.items():
            tensors[f"{layer}.lora_A.weight"] = down
            tensors[f"{layer}.lora_B.weight"] = up
        rank = max(len(down) for down, _ in linear.values())
        settings = PEFTHelper(r=rank, lora_alpha=rank, target_modules=[])
        model = LoRAModel.from_lora_tensors(
            request.lora_int_id, tensors, settings, "cpu", self._dtype, weights_mapper=self._mapper
        )
        model.loras.update(self._packed)
        return model
