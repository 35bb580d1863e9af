"""The device of a rank, and how memory is handled there."""

import ctypes
import functools
import platform
from datetime import timedelta

import torch
import torch.distributed as dist

from baton.timeouts import timeouts
from baton_trainer.types import Array

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def own_device() -> torch.device:
    """Ray shows each rank only its own GPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
