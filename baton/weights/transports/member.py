"""One rank of an NCCL or gloo group that broadcasts weights. It runs in a helper process."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from baton.runtime.device import connect_store, host_store
from baton.runtime.limits import timeouts
from baton.weights.snapshot.mappings import Mappings
from baton.weights.snapshot.packing import ByteRun


class BroadcastMember:
    """One end of a broadcast. It runs in a helper process, which is killed if the collective hangs."""

    def __init__(self) -> None:
        self._store: dist.TCPStore | None = None
        self._slots = Mappings(lock_pages=False)
        self._buffer = torch.empty(0, dtype=torch.uint8)
        # GLOO_SOCKET_IFNAME is respected, unless it names the loopback interface, which vLLM or Ray may have set.
        self._interface_is_chosen = os.environ.get("GLOO_SOCKET_IFNAME", "lo") not in ("lo", "lo0")
        self._timeout = timedelta(seconds=max(timeouts().rendezvous, timeouts().transfer))

    def open_store(self, host: str) -> int:
        self._leave()
        self._store = host_store(host, timeouts().rendezvous)
        return self._store.port

    def join(
        self, backend: str, device: int, bucket_bytes: int, store: str, rank: int, size: int, interface: str | None
    ) -> None:
        if not len(self._buffer):
            if backend == "nccl":
                torch.cuda.set_device(device)
            self._buffer = torch.empty(bucket_bytes, dtype=torch.uint8, device="cuda" if backend == "nccl" else "cpu")
            self._slots = Mappings(lock_pages=self._buffer.is_cuda)
        if interface and not self._interface_is_chosen:
            os.environ["GLOO_SOCKET_IFNAME"] = interface
        if rank != 0:
            self._leave()
            self._store = connect_store(store, timeouts().rendezvous)
        dist.init_process_group(
            backend,
            store=self._store,
            rank=rank,
            world_size=size,
            timeout=self._timeout,
            # Makes NCCL connect now, under the rendezvous deadline, not at the first bucket.
            device_id=self._buffer.device if self._buffer.is_cuda else None,
        )

    def has_mapped(self, slot_fd: int, seconds: float) -> bool:
        return self._slots.is_ready(slot_fd, seconds)

    def broadcast(self, slot_fd: int, runs: list[ByteRun], size: int, is_sender: bool) -> None:
        """Rank 0 is the sender of these byte ranges of its snapshot buffer. The others receive them into theirs."""
        slot = torch.from_numpy(self._slots.of(slot_fd))
        wire = self._buffer[:size]
        pairs = [(slot[start : start + length], wire[at : at + length]) for start, at, length in runs]
        if wire.is_cpu and [run.length for run in runs] == [size]:
            wire = pairs[0][0]
            pairs = []
        if is_sender:
            for in_slot, on_wire in pairs:
                on_wire.copy_(in_slot, non_blocking=True)
        dist.broadcast(wire, src=0)
        if not is_sender:
            for in_slot, on_wire in pairs:
                in_slot.copy_(on_wire, non_blocking=True)
        if wire.is_cuda:
            torch.cuda.synchronize()

    def _leave(self) -> None:
        if not dist.is_initialized():
            return
        if self._buffer.is_cpu:
            dist.destroy_process_group()
        else:  # NCCL is aborted, since an orderly shutdown would wait for peers that may be dead.
            dist.distributed_c10d._abort_process_group()
