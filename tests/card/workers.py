"""Workers for the simulated card, each in some trouble. A test names one in vLLM's option `worker_cls`."""

import copy
import dataclasses
import json
import os
from pathlib import Path

import torch
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.fused_moe.router import base_router
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.utils import request_memory

from baton.runtime import phases
from baton_rollout.engines.vllm_releases import sleep_loses_loose_tensors
from tests.support.simulated_card.worker import SimulatedWorker, tensors_of


def note(value):
    with Path(os.environ["WORKER_NOTES"]).open("a") as notes:
        notes.write(json.dumps(value) + "\n")


class ShortOfMemory(SimulatedWorker):
    """The model would fit without LoRA's slots."""

    def load_model(self, **options):
        note("start")
        if self.vllm_config.lora_config:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB for LoRA")
        super().load_model(**options)


class FailsOnce(SimulatedWorker):
    """Any second attempt would succeed, whatever it left out."""

    def load_model(self, **options):
        if not Path(os.environ["WORKER_NOTES"]).read_text():
            note("start")
            raise RuntimeError("a shard could not be read")
        super().load_model(**options)


class UnknownRouter(SimulatedWorker):
    """vLLM takes the model's routers for a kind whose routes it cannot record."""

    def load_model(self, **options):
        super().load_model(**options)
        base_router.BaseRouter = type("AnotherRouter", (), {})


class ChecksAsForGraphs(SimulatedWorker):
    """It makes vLLM's own checks before a capture of CUDA graphs, which the simulated card leaves out."""

    def initialize_from_config(self, kv_cache_config):
        note(kv_cache_config.num_blocks)
        compilation = copy.copy(self.vllm_config.compilation_config)
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        compilation.resolve_cudagraph_mode_and_sizes(
            AttentionCGSupport.ALWAYS,
            None,
            kv_cache_config=kv_cache_config,
            max_num_reqs=self.scheduler_config.max_num_seqs,
        )
        super().initialize_from_config(kv_cache_config)


class BesideATrainer(SimulatedWorker):
    """After the first start, a trainer holds a fifth of the card, and what it allocates spoils any measurement."""

    def determine_available_memory(self):
        is_restart = bool(Path(os.environ["WORKER_NOTES"]).read_text())
        if is_restart:
            crowded = dataclasses.replace(self.init_snapshot, auto_measure=False)
            crowded.free_memory = crowded.total_memory * 4 // 5
            request_memory(crowded, self.cache_config)
            assert self.cache_config.kv_cache_memory_bytes, "Error in memory profiling"
        return super().determine_available_memory()

    def initialize_from_config(self, kv_cache_config):
        note(kv_cache_config.num_blocks)
        super().initialize_from_config(kv_cache_config)


class NotesTopP(SimulatedWorker):
    """It notes each use of the function that stands in for the kernels of top-k and top-p."""

    def load_model(self, **options):
        super().load_model(**options)
        apply = topk_topp_sampler.apply_top_k_top_p_pytorch

        def note_and_apply(logits, top_k, top_p, **keywords):
            note([*logits.shape, *(str(getattr(tensor, "dtype", None)) for tensor in (logits, top_k, top_p))])
            return apply(logits, top_k, top_p, **keywords)

        topk_topp_sampler.apply_top_k_top_p_pytorch = note_and_apply


class SecondEngineMissesATensor(SimulatedWorker):
    """Under data parallelism, only the second engine's load of a snapshot is incomplete."""

    def load_model(self, **options):
        super().load_model(**options)
        if self.parallel_config.data_parallel_index == 1:
            phases.alterations["snapshot tensors"] = _without_a_norm


def _without_a_norm(tensors):
    return ((name, tensor) for name, tensor in tensors if name != "model.norm.weight")


class SleepsAsTheOldestRelease(SimulatedWorker):
    """At level 2 it keeps only the model's buffers, as vLLM 0.32 does. On that release it changes nothing."""

    is_changed = False

    def load_model(self, **options):
        super().load_model(**options)
        self.is_changed = not sleep_loses_loose_tensors(self)

    @property
    def sleep_mode_backend(self):
        backend = super().sleep_mode_backend
        return _DiscardingBackend(backend, self.get_model()) if self.is_changed else backend


class _DiscardingBackend:
    """A newer release's backend, with the older one's `suspend`."""

    def __init__(self, backend, model):
        self._backend = backend
        self._model = model

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def suspend(self, level):
        everything = {tensor.untyped_storage().data_ptr() for tensor in tensors_of(self._model).values()}
        buffers = {buffer.untyped_storage().data_ptr() for buffer in self._model.buffers()}
        self._backend.suspend(everything - buffers if level else set())


class NotesItsDraft(SimulatedWorker):
    """It notes the sum of the draft model's weights at the start, and after each wake."""

    def load_model(self, **options):
        super().load_model(**options)
        self._note_draft()

    def wake_up(self, tags=None):
        super().wake_up(tags)
        if "kv_cache" in tags:
            self._note_draft()

    def _note_draft(self):
        note(sum(float(parameter.sum()) for parameter in self.get_draft_model().parameters()))
