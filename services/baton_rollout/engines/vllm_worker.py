"""Runs inside each vLLM worker, as a worker extension: loads a snapshot from the replica's shared memory."""

from pathlib import Path
from typing import Any

import psutil
import torch

from baton.model.adapter import read_layers
from baton.model.expert_lora import ExpertMatrix
from baton.runtime.device import has_gpu
from baton.types import ModelSource
from baton.v1 import weights_pb2
from baton.weights.capturing import lora
from baton.weights.snapshot.layout import Layout
from baton.weights.snapshot.mappings import Mappings
from baton_rollout.engines import unrestored_parameters
from baton_rollout.engines.vllm_adapter import Adapter
from baton_rollout.engines.vllm_loading import Tensors, reload, without_lora_wrappers
from baton_rollout.engines.vllm_releases import uses_v1_runner
from baton_rollout.served_model import BaseWeights


def _forget_expert_kernels(model: torch.nn.Module) -> None:
    """Forces vLLM to rebuild its CPU MoE kernels, which convert expert weights to their format only when built."""
    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if hasattr(method, "moe_kernel"):
            method.moe_kernel = None


def _skip_seeds_in_prefill(runner: Any) -> None:
    """vLLM samples for a request that is still in prefill, drops the token, and rewinds the request's seeded RNG.

    A CPU RNG cannot be rewound, so such a request is sampled without its RNG.
    """
    sample_tokens = runner.sample_tokens

    def sample(*args: Any, **kwargs: Any) -> Any:
        generators = runner.input_batch.generators
        unfinished = runner.discard_request_mask.np
        skipped = {row: generators.pop(row) for row in list(generators) if unfinished[row]}
        try:
            return sample_tokens(*args, **kwargs)
        finally:
            generators.update(skipped)

    runner.sample_tokens = sample


class SnapshotLoader:
    """vLLM mixes this class into its Worker, so the method names have a prefix that avoids clashes."""

    reload_weights: Any
    get_model: Any
    model_runner: Any
    vllm_config: Any

    def baton_attach(
        self, manifest: bytes, lock_pages: bool, files: dict[str, str], linear: dict[str, str], experts: dict[str, Any]
    ) -> list[str]:
        """Prepares the worker for weight updates. Returns those of `linear` and `experts` that can take an adapter."""
        self._baton_linear = linear
        self._baton_experts = {path: ExpertMatrix(*form) for path, form in experts.items()}
        self._baton_layout = Layout.from_manifest(weights_pb2.Manifest.FromString(manifest))
        # Unlink vLLM's /dev/shm files, so that a kill cannot leak them. Every worker has them open by now.
        for mapping in psutil.Process().memory_maps():
            if mapping.path.startswith("/dev/shm/vllm_dist_"):
                Path(mapping.path).unlink(missing_ok=True)
        if not has_gpu() and uses_v1_runner(self.vllm_config):
            _skip_seeds_in_prefill(self.model_runner)
        # Weights are mapped read-only: some loaders modify their input, and the node's replicas share this memory.
        self._baton_slots = Mappings(lock_pages and has_gpu(), read_only=True)
        self._baton_base_weights = BaseWeights(self._baton_layout, files)
        self._baton_has_base_weights = True
        manager = getattr(self.model_runner, "lora_manager", None)
        self._baton_adapter = Adapter(manager, self._baton_layout, linear, self._baton_experts) if manager else None
        return self._baton_adapter.layers if self._baton_adapter else []

    def baton_adapt(self, folder: str) -> None:
        """Applies the peft adapter in `folder`, until the first update replaces it."""
        assert self._baton_adapter is not None
        layers = read_layers(ModelSource(folder), self._baton_linear, self._baton_experts)
        self._baton_adapter.replace(lora.snapshot_of(layers.values()))

    def baton_check_reload(self) -> list[str]:
        return unrestored_parameters(self.get_model(), lambda: self._baton_reload(self._baton_base_weights.tensors()))

    def baton_has_mapped(self, slot: str) -> bool:
        return self._baton_slots.is_ready(slot)

    def baton_load(self, slot: str, adapter: bytes) -> list[str]:
        """Loads weights from the file `slot`, and returns the names of the parameters not replaced.

        If the file holds a LoRA adapter, `adapter` is its serialized tensor layout.
        """
        snapshot = self._baton_slots.of(slot)
        tensors = {}
        if adapter:
            tensors = dict(Layout.from_manifest(weights_pb2.Manifest.FromString(adapter)).tensors(snapshot))
            unloaded = [] if self._baton_has_base_weights else self._baton_reload(self._baton_base_weights.tensors())
        else:
            unloaded = self._baton_reload(self._baton_layout.tensors(snapshot))
        self._baton_has_base_weights = bool(adapter)
        if self._baton_adapter:
            self._baton_adapter.replace(tensors)
        if has_gpu():
            torch.cuda.synchronize()
        return unloaded

    def _baton_reload(self, tensors: Tensors) -> list[str]:
        if not has_gpu():
            _forget_expert_kernels(self.get_model())
        with without_lora_wrappers(self.get_model()):
            return reload(self.get_model(), self.reload_weights, tensors)
