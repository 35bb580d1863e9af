"""vLLM's GPU worker on the simulated card.

In every test it fails a reload that moves a tensor, and a sleep that loses one.
"""

import contextlib
from unittest import mock

import torch
import vllm.device_allocator
from vllm.distributed import parallel_state
from vllm.utils.mem_utils import MemorySnapshot
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.worker_base import CompilationTimes

from tests.support.simulated_card import interpreter, kernels, runtime
from tests.support.simulated_card.allocator import SPOILED, SleepAllocator

KV_CACHE_BYTES = 32 << 20


class SimulatedWorker(gpu_worker.Worker):
    """It leaves out only what measures, warms up or captures on the card."""

    def init_device(self):
        runtime.run_on_host()
        kernels.install()
        interpreter.speed_up()
        self.allocator = SleepAllocator()
        vllm.device_allocator.get_mem_allocator_instance = lambda: self.allocator
        gpu_worker.get_mem_allocator_instance = lambda: self.allocator
        self.device = runtime.DEVICE
        # With CUDA, a process group would name its device "cuda:0".
        with mock.patch.object(parallel_state, "torch", _TorchOnHost()):
            gpu_worker.init_worker_distributed_environment(
                self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
            )
        set_random_seed(self.model_config.seed)
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = 0
        self._init_workspace_and_model_runner()

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes or KV_CACHE_BYTES

    def compile_or_warm_up_model(self):
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def reload_weights(self, *args, **kwargs):
        """A CUDA graph keeps the addresses that it was captured with, so it would go on reading a moved tensor."""
        before = tensors_of(self.get_model())
        addresses = {path: tensor.data_ptr() for path, tensor in before.items()}
        super().reload_weights(*args, **kwargs)
        after = tensors_of(self.get_model())
        moved = [path for path, address in addresses.items() if path in after and after[path].data_ptr() != address]
        assert not moved, f"the reload moved {moved}"

    def sleep(self, level=1):
        self._spoiled_before_sleep = self._spoiled_tensors()  # Some hold -1 by right.
        super().sleep(level)

    def wake_up(self, tags=None):
        """The KV cache wakes last, so all else must be whole by then."""
        super().wake_up(tags)
        if tags is None or "kv_cache" in tags:
            lost = sorted(self._spoiled_tensors() - self._spoiled_before_sleep)
            assert not lost, f"the sleep lost {lost}"

    def _spoiled_tensors(self):
        spoiled = set()
        for path, tensor in tensors_of(self.get_model()).items():
            if self.allocator.tag_of(tensor) not in (None, "kv_cache", "workspace"):
                raw_bytes = tensor.detach().flatten().contiguous().view(torch.uint8)
                if (raw_bytes == SPOILED).all():
                    spoiled.add(path)
        return spoiled

    def _scoped_allocator_max_split(self, max_split_size_mb):
        return contextlib.nullcontext()


class _TorchOnHost:
    """The `torch` module, but every device that it makes is the host."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def device(self, *_):
        return torch.device("cpu")


def tensors_of(model):
    """Returns, by path, every tensor that the model refers to: also those that are neither parameters nor buffers."""
    tensors = {}
    pending = [(path, vars(module)) for path, module in model.named_modules(prefix="model")]
    seen = {id(module) for module in model.modules()}
    while pending:
        path, value = pending.pop()
        if isinstance(value, torch.Tensor):
            if value.numel() and not value.is_meta and not path.endswith("_cpu"):  # So vLLM marks one on the host.
                tensors[path] = value
        elif id(value) not in seen:
            seen.add(id(value))
            for name, part in _parts_of(value):
                is_registry = name in ("_parameters", "_buffers")
                pending.append((path if is_registry else f"{path}.{name}", part))
    return tensors


def _parts_of(value):
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    home = type(value).__module__
    is_vllms_helper = home.startswith("vllm.") and not home.startswith("vllm.config")
    if isinstance(value, torch.nn.Module) or is_vllms_helper:
        return getattr(value, "__dict__", {}).items()
    return ()
