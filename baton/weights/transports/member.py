"""What runs in a helper process: one rank of a broadcast group. NCCL and gloo differ only in the device."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from baton.rendezvous import dial_store, host_store
from baton.timeouts import timeouts
from baton.weights.buffers import map_bytes, page_lock


class Member:
    def __init__(self) -> None:
        self._store: dist.TCPStore | None = None
        self._host: list[torch.Tensor] = []
        self._on_gpu: torch.Tensor | None = None
        # Loopback is what an engine or a private Ray set for itself, not a user's choice for us.
        self._interface_is_chosen = os.environ.get("GLOO_SOCKET_IFNAME", "lo") not in ("lo", "lo0")
        self._timeout = timedelta(seconds=max(timeouts().rendezvous, timeouts().transfer))

    def open_store(self, host: str) -> int:
        self._leave()
        self._store = host_store(host, timeouts().rendezvous)
        return self._store.port

    def join(
        self, backend: str, device: int, fds: list[int], store: str, rank: int, size: int, interface: str | None
    ) -> None:
        if not self._host:
            self._map_buffers(backend, device, fds)
        if interface and not self._interface_is_chosen:
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        if rank != 0:
            self._leave()
            self._store = dial_store(store, timeouts().rendezvous)
        dist.init_process_group(
            backend,
            store=self._store,
            rank=rank,
            world_size=size,
            timeout=self._timeout,
            # Makes NCCL connect now, under the rendezvous deadline, not at the first bucket.
            device_id=None if self._on_gpu is None else self._on_gpu.device,
        )

    def broadcast(self, buffer: int, size: int) -> None:
        if size == 0:
            return
        host = self._host[buffer][:size]
        if self._on_gpu is None:
            dist.broadcast(host, src=0)
            return
        on_gpu = self._on_gpu[:size]
        if dist.get_rank() == 0:
            on_gpu.copy_(host)
        dist.broadcast(on_gpu, src=0)
        if dist.get_rank() != 0:
            host.copy_(on_gpu)
        torch.cuda.synchronize()

    def _map_buffers(self, backend: str, device: int, fds: list[int]) -> None:
        arrays = [map_bytes(fd) for fd in fds]
        self._host = [torch.from_numpy(array) for array in arrays]
        if backend == "nccl":
            torch.cuda.set_device(device)
            self._on_gpu = torch.empty_like(self._host[0], device="cuda")
            for array in arrays:
                page_lock(array)

    def _leave(self) -> None:
        if not dist.is_initialized():
            return
        if self._on_gpu is None:
            dist.destroy_process_group()
        else:  # An orderly NCCL shutdown waits for peers that may be dead.
            dist.distributed_c10d._abort_process_group()
