"""How a rank handles its device's memory: copies to it, and moving its state off it while the replicas use it."""

import ctypes
import functools
import platform
from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from baton.runtime.limits import timeouts
from baton_trainer.types import Array

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def to_device(values: Array | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory would make the host wait for the GPU, so this goes through page-locked memory."""
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def keep_freed_memory() -> None:
    """glibc hands each large tensor's pages back, and the next step pays a page fault for every one of them.

    After this call it uses them again, as CUDA's allocator does, so the process stays at its peak size.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


@functools.cache
def side_group(purpose: str) -> dist.ProcessGroup:
    """Threads that talk to each other while the ranks train need a group of their own. All ranks ask for it at once."""
    group: dist.ProcessGroup = dist.new_group(
        backend="gloo", timeout=timedelta(seconds=timeouts().trainer), group_desc=purpose
    )
    return group


class Offload:
    """Storages are emptied and filled again in place, so every view that FSDP or the optimizer holds stays right."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._moved: list[tuple[torch.UntypedStorage, torch.Tensor]] = []

    @torch.no_grad()
    def move_out(self, tensors: Iterable[torch.Tensor]) -> None:
        """torch keeps page-locked memory that is freed, so only the first turn pays for locking it."""
        for tensor in (each.to_local() if isinstance(each, DTensor) else each for each in tensors):
            storage = tensor.untyped_storage()
            if tensor.device.type == self._device.type and storage.nbytes():
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
                self._moved.append((storage, copy.copy_(_bytes_of(storage), non_blocking=True)))
                storage.resize_(0)  # The stream's order keeps this memory from reuse until the copy is over.
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def bring_back(self) -> None:
        while self._moved:
            storage, copy = self._moved.pop()
            storage.resize_(len(copy))
            _bytes_of(storage).copy_(copy, non_blocking=True)


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
