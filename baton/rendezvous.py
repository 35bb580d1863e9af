"""Meeting points for `torch.distributed` groups, on one interface and a port that cannot clash."""

from datetime import timedelta

import torch
import torch.distributed as dist

from baton import addresses
from baton.timeouts import timeouts


def host_store(host: str, seconds: float) -> dist.TCPStore:
    listener = addresses.listen(addresses.join(host, 0))  # Left to itself, it listens on every interface.
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=timedelta(seconds=seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def dial_store(address: str, seconds: float) -> dist.TCPStore:
    return dist.TCPStore(*addresses.split(address), is_master=False, timeout=timedelta(seconds=seconds))


def join_default_group(store: dist.Store, rank: int, size: int) -> None:
    """For a process that sees only its own GPU, or none."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    timeout = timedelta(seconds=timeouts().trainer)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
