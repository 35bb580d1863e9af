"""The device of this process, and the `torch.distributed` groups that it joins."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from baton.runtime import addresses
from baton.runtime.limits import timeouts


def has_gpu() -> bool:
    return torch.cuda.is_available()


def own_device() -> torch.device:
    return torch.device("cuda" if has_gpu() else "cpu")


def visible_gpus() -> list[Any]:
    return [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count() if has_gpu() else 0)]


def has_fast_bfloat16() -> bool:
    if has_gpu():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def host_store(host: str, seconds: float) -> dist.TCPStore:
    listener = addresses.listen(addresses.join(host, 0))  # TCPStore alone would bind every interface.
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect_store(address: str, seconds: float) -> dist.TCPStore:
    return dist.TCPStore(*addresses.split(address), is_master=False, timeout=timedelta(seconds=seconds))


def join_default_group(store: dist.Store, rank: int, size: int) -> None:
    backend = "cpu:gloo,cuda:nccl" if has_gpu() else "gloo"
    timeout = timedelta(seconds=timeouts().trainer)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
