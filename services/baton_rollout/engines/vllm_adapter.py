"""The one LoRA adapter of a vLLM worker. Every request names it, and a load changes its weights in place.

So a request that is kept across an update goes on under the new adapter, as it would under new whole weights.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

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


class Adapter:
    def __init__(self, manager: Any, layout: Layout, linear_layers: Iterable[str]) -> None:
        self._manager = manager
        wrapped = manager._adapter_manager
        mapper = getattr(wrapped.model, "hf_to_vllm_mapper", None)
        self._mapper = mapper and mapper.get_rename_mapper()
        # vLLM silently ignores adapter layers that it has not wrapped.
        known = {*wrapped.modules, *(name for packed in wrapped.packed_modules.values() for name in packed)}
        known -= phases.altered("absorbed layers", absorbed_layers(wrapped.model))
        self.layers = [each for each in linear_layers if self._vllm_name(each) in known]
        if not self.layers:
            raise ValueError("vLLM can adapt none of the model's layers")
        # vLLM rejects an empty adapter, so an all-zero one is used when there is no adapter.
        rows, columns = layout.specs[layout.index[f"{self.layers[0]}.weight"]].shape
        self._zero_pairs = [(self.layers[0], torch.zeros(1, columns), torch.zeros(rows, 1))]
        manager._load_adapter = self._build
        self.replace({})

    def replace(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._pairs = list(lora.pairs({name: each.clone() for name, each in tensors.items()})) or self._zero_pairs
        self._manager.remove_adapter(REQUEST.lora_int_id)
        self._manager.add_adapter(REQUEST)

    def _vllm_name(self, layer: str) -> str:
        return str(parse_fine_tuned_lora_name(f"{layer}.lora_A.weight", self._mapper)[0])

    def _build(self, request: LoRARequest) -> LoRAModel:
        """vLLM calls this method when a request names the adapter and the worker lacks it."""
        tensors = {
            f"{layer}.lora_{part}.weight": each
            for layer, *pair in self._pairs
            for part, each in zip("AB", pair, strict=True)
        }
        rank = max(len(down) for _, down, _ in self._pairs)
        settings = PEFTHelper(r=rank, lora_alpha=rank, target_modules=[])
        dtype = self._manager.lora_config.lora_dtype
        return LoRAModel.from_lora_tensors(
            request.lora_int_id, tensors, settings, "cpu", dtype, weights_mapper=self._mapper
        )
