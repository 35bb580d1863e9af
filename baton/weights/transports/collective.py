"""The `nccl` and `gloo` transports: each trainer node broadcasts buckets to one replica on each inference node.

A collective can hang, and NCCL's watchdog ends its process. So trainer and engine never join one: each shares its
buffer with a helper process, which it kills at the first sign of trouble. Every sender has a group of its own.
"""

import asyncio
import contextlib
import functools
import ipaddress
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from baton.errors import BatonError, Code
from baton.runtime import addresses, tasks
from baton.runtime.limits import timeouts
from baton.runtime.workers import WorkerLost, WorkerProcess, WorkerRaised
from baton.v1 import weights_pb2
from baton.weights import ranks
from baton.weights.capturing.capture import Capture, RankLocation
from baton.weights.snapshot import packing
from baton.weights.snapshot.buffers import SharedBuffer
from baton.weights.snapshot.layout import Extent
from baton.weights.snapshot.mappings import wait_for_mapping
from baton.weights.snapshot.packing import ByteRun
from baton.weights.transports.base import Transfer, Transport


class _Broadcast(Transport):
    """One rank on each trainer node broadcasts that node's part of the snapshot."""

    backend: ClassVar[str]

    def __init__(self) -> None:
        self._sender = _Sender(self.backend)
        self._receiver = _Receiver()

    def share_of(self, capture: Capture, extents_by_rank: Sequence[list[Extent]]) -> list[Extent]:
        own = []
        for owner, extents in zip(capture.owners, extents_by_rank, strict=True):
            if owner == ranks.rank():
                own += extents
        return sorted(own)

    def connect(self, transfer: Transfer) -> None:
        self._sender.connect(transfer)
        self._sender.map_slots(transfer)

    def send(self, transfer: Transfer, extents: list[Extent]) -> None:
        self._sender.send(transfer, extents)

    async def join(self, request: weights_pb2.JoinRequest) -> None:
        await self._receiver.join(request)

    async def receive(self, bucket: weights_pb2.Bucket, slot: SharedBuffer, runs: list[ByteRun]) -> None:
        await self._receiver.receive(bucket, slot, runs)

    @property
    def groups(self) -> list[str]:
        return list(self._receiver.groups)

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()


class Gloo(_Broadcast):
    """Broadcasts from host memory, over TCP."""

    backend = "gloo"


class Nccl(_Broadcast):
    """Broadcasts between GPUs, each of which may hold only one member of a group."""

    backend = "nccl"
    needs_gpu = True

    @classmethod
    def why_unusable(cls, senders: Sequence[RankLocation], heads: Sequence[weights_pb2.Receiver]) -> str | None:
        if not all(sender.gpu for sender in senders):
            return "the publisher uses no GPU"
        owners = {sender.gpu: "the publisher" for sender in senders}
        for head in heads:
            if not head.gpus:
                return f"replica {head.id} has no GPU"
            if head.gpus[0] in owners:
                return f"replica {head.id} shares a GPU with {owners[head.gpus[0]]}"
            owners[head.gpus[0]] = f"replica {head.id}"
        return None


class _Helper:
    """The process that is a member of a group in its owner's place."""

    def __init__(self, backend: str, device: int, bucket_bytes: int) -> None:
        self.kind = (backend, device, bucket_bytes)
        self.group = ""
        self.process = WorkerProcess("baton.weights.transports.member:BroadcastMember")

    def open_store(self, host: str) -> str:
        return addresses.join(host, self.process.call("open_store", host, timeout=timeouts().rendezvous))

    def join(self, group: str, store: str, rank: int, world_size: int) -> None:
        self.group = ""
        args = (store, rank, world_size, addresses.interface_of(addresses.local_host_toward(store)))
        self.process.call("join", *self.kind, *args, timeout=timeouts().rendezvous)
        self.group = group

    def map(self, slot: SharedBuffer) -> None:
        """The helper is asked again and again, so that a frozen one is found long before a slow lock would end."""

        def is_ready(seconds: float) -> bool:
            return bool(self.process.call("has_mapped", seconds, timeout=timeouts().transfer, fd=slot.fd))

        wait_for_mapping(is_ready)

    def broadcast(self, slot: SharedBuffer, runs: list[ByteRun], size: int, is_sender: bool) -> None:
        self.process.call("broadcast", runs, size, is_sender, timeout=timeouts().transfer, fd=slot.fd)


class _Sender:
    """Broadcasts for a publisher's rank, through one helper process."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._helper: _Helper | None = None
        self._size = 0

    def connect(self, transfer: Transfer) -> None:
        """Forms a broadcast group with the heads, unless exactly that group exists."""
        receivers = transfer.receivers
        heads = transfer.live_heads
        if not heads:
            raise BatonError("stage: no replica is left to broadcast to", Code.TRANSFER_FAILED)
        kind = (self._backend, transfer.capture.locations[ranks.rank()].device, transfer.bucket_bytes)
        if self._helper is None or not self._helper.process.alive or self._helper.kind != kind:
            self.close()
            self._helper = _Helper(*kind)
        helper = self._helper
        if self._size == 1 + len(heads) and all(helper.group in head.groups for head in heads):
            return
        with _helper_failures("stage: the publisher's helper", self.close):
            hosts = [addresses.local_host_toward(head.address) for head in heads]
            store = helper.open_store(min(hosts, key=lambda host: ipaddress.ip_address(host).is_loopback))
        group = uuid.uuid4().hex
        self._size = 1 + len(heads)

        def join_request(rank: int) -> weights_pb2.JoinRequest:
            return weights_pb2.JoinRequest(
                version=receivers.version,
                group=group,
                transport=self._backend,
                address=store,
                rank=rank,
                world_size=self._size,
                bucket_bytes=transfer.bucket_bytes,
                sender=ranks.rank(),
            )

        receivers.call_together(
            "Join",
            [(head, join_request(rank)) for rank, head in enumerate(heads, 1)],
            timeouts().rendezvous,
            own_part=lambda: helper.join(group, store, 0, self._size),
            interrupt=helper.process.kill,
        )

    def map_slots(self, transfer: Transfer) -> None:
        """Has every helper of the group page-lock its slot, which may take far longer than a bucket is given.

        A bucket with no pieces asks a head for that.
        """
        helper = self._helper
        slot = transfer.capture.slot
        assert helper is not None and slot is not None
        empty = weights_pb2.Bucket(version=transfer.receivers.version, transport=self._backend, group=helper.group)
        transfer.receivers.call_together(
            "Put",
            [(head, empty) for head in transfer.live_heads],
            timeouts().load,
            own_part=functools.partial(helper.map, slot),
            interrupt=helper.process.kill,
            while_waiting=transfer.note_progress,
        )

    def send(self, transfer: Transfer, extents: list[Extent]) -> None:
        capture = transfer.capture
        heads = transfer.live_heads
        for bucket in transfer.labelled(packing.buckets(capture.layout, extents, transfer.bucket_bytes)):
            helper = self._helper
            assert helper is not None and capture.slot is not None
            bucket.transport = self._backend
            bucket.group = helper.group
            runs = packing.runs_of(capture.layout, bucket)
            transfer.receivers.call_together(
                "Put",
                [(head, bucket) for head in heads],
                timeouts().transfer,
                own_part=functools.partial(helper.broadcast, capture.slot, runs, bucket.size, is_sender=True),
                interrupt=helper.process.kill,
            )

    def close(self) -> None:
        if self._helper is not None:
            self._helper.process.kill()


class _Receiver:
    """Receives broadcast weights for a replica, through one helper process per sending rank.

    A failed or cancelled call kills the helper that ran it.
    """

    def __init__(self) -> None:
        self._helpers: dict[int, _Helper] = {}
        self._one_at_a_time: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def groups(self) -> dict[str, int]:
        joined = {helper.group: sender for sender, helper in self._helpers.items() if helper.process.alive}
        joined.pop("", None)
        return joined

    async def join(self, request: weights_pb2.JoinRequest) -> None:
        sender = request.sender
        async with self._one_at_a_time[sender]:
            kind = (request.transport, 0, request.bucket_bytes)
            helper = self._helpers.get(sender)
            if helper is None or not helper.process.alive or helper.kind != kind:
                self._kill(sender)
                helper = self._helpers[sender] = _Helper(*kind)
            args = (request.group, request.address, request.rank, request.world_size)
            await self._run(sender, lambda: helper.join(*args))

    async def receive(self, bucket: weights_pb2.Bucket, slot: SharedBuffer, runs: list[ByteRun]) -> None:
        """Receives a broadcast bucket into `slot`.

        After a failure, the receiving subprocess may keep writing to `slot` until it has died.
        """
        async with self._one_at_a_time[self.groups.get(bucket.group, -1)]:
            sender = self.groups.get(bucket.group)
            if sender is None:
                raise BatonError("it is not in the publisher's group", Code.TRANSFER_FAILED)
            helper = self._helpers[sender]
            if bucket.pieces:
                await self._run(sender, lambda: helper.broadcast(slot, runs, bucket.size, is_sender=False))
            else:
                await self._run(sender, lambda: helper.map(slot))

    def close(self) -> None:
        for sender in list(self._helpers):
            self._kill(sender)

    def _kill(self, sender: int) -> None:
        helper = self._helpers.pop(sender, None)
        if helper is not None:
            # A helper that is stuck in a driver is slow to die, and generation must not wait for it.
            threading.Thread(target=helper.process.kill, daemon=True).start()

    async def _run(self, sender: int, step: Callable[[], None]) -> None:
        with _helper_failures("its helper", lambda: self._kill(sender)):
            await tasks.in_daemon_thread(step)


@contextlib.contextmanager
def _helper_failures(whose: str, kill: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        kill()
        if isinstance(error, WorkerLost | WorkerRaised | OSError):
            raise BatonError(f"{whose} failed: {error}", Code.TRANSFER_FAILED) from None
        raise
