"""The `nccl` and `gloo` transports: one broadcast a bucket, between helper processes.

A collective can hang, and NCCL's watchdog ends its process. So trainer and engine never join one:
each shares two bucket buffers with a helper, and kills it at the first sign of trouble. A helper
never maps a snapshot, so it cannot damage one.
"""

import asyncio
import contextlib
import ipaddress
import socket
import threading
import uuid
from collections.abc import Callable, Iterator

import psutil
import torch

from baton import addresses, tasks
from baton.errors import BatonError, Code
from baton.process.worker import WorkerLost, WorkerProcess, WorkerRaised
from baton.timeouts import timeouts
from baton.v1 import weights_pb2
from baton.weights.buffers import Bytes, SharedBuffer
from baton.weights.receivers import Receivers


class _Helper:
    """A helper process and the buffers that it shares with us."""

    def __init__(self, backend: str, bucket_bytes: int, device: int) -> None:
        self.kind = (backend, bucket_bytes)
        self.group = ""
        shared = [SharedBuffer.create(bucket_bytes) for _ in range(2)]
        self.buffers = [each.array for each in shared]
        self._setup = (backend, device, [each.fd for each in shared])
        self.process = WorkerProcess("baton.weights.transports.member:Member", self._setup[2])
        for each in shared:
            each.close()

    def open_store(self, host: str) -> str:
        return addresses.join(host, self.process.call("open_store", host, timeout=timeouts().rendezvous))

    def join(self, group: str, store: str, rank: int, world_size: int) -> None:
        self.group = ""
        place = (store, rank, world_size, _interface_of(addresses.local_host_toward(store)))
        self.process.call("join", *self._setup, *place, timeout=timeouts().rendezvous)
        self.group = group

    def broadcast(self, buffer: int, size: int) -> None:
        self.process.call("broadcast", buffer, size, timeout=timeouts().transfer)


class CollectiveSender:
    def __init__(self, backend: str, bucket_bytes: int) -> None:
        self._backend = backend
        self._bucket_bytes = bucket_bytes
        self._helper: _Helper | None = None
        self._size = 0

    @property
    def buffers(self) -> list[Bytes]:
        assert self._helper is not None
        return self._helper.buffers

    def connect(self, receivers: Receivers) -> None:
        """Keeps the group if its members are exactly these replicas, else forms a new one."""
        if self._helper is None or not self._helper.process.alive:
            self.close()
            device = torch.cuda.current_device() if self._backend == "nccl" else 0
            self._helper = _Helper(self._backend, self._bucket_bytes, device)
        helper, members = self._helper, receivers.live
        if helper.group and self._size == len(members) and all(each.group == helper.group for each in members):
            return
        with _helper_failures("stage: the publisher's helper", self.close):
            hosts = [addresses.local_host_toward(member.address) for member in members]
            store = helper.open_store(min(hosts, key=lambda host: ipaddress.ip_address(host).is_loopback))
        group, self._size = uuid.uuid4().hex, len(members)

        def invitation(receiver: weights_pb2.Receiver) -> weights_pb2.JoinRequest:
            return weights_pb2.JoinRequest(
                version=receivers.version,
                group=group,
                backend=self._backend,
                address=store,
                rank=1 + members.index(receiver),
                world_size=1 + self._size,
                bucket_bytes=self._bucket_bytes,
            )

        receivers.call_together(
            "Join",
            invitation,
            timeouts().rendezvous,
            own_part=lambda: helper.join(group, store, 0, 1 + self._size),
            interrupt=helper.process.kill,
        )

    def send(self, receivers: Receivers, bucket: weights_pb2.Bucket, buffer: int) -> None:
        helper = self._helper
        assert helper is not None
        bucket.group = helper.group
        receivers.call_together(
            "Put",
            lambda _: bucket,
            timeouts().transfer,
            own_part=lambda: helper.broadcast(buffer, bucket.size),
            interrupt=helper.process.kill,
        )

    def close(self) -> None:
        if self._helper is not None:
            self._helper.process.kill()


class CollectiveReceiver:
    """A replica's end. A step that fails or is cancelled kills the helper, and so leaves the group."""

    def __init__(self) -> None:
        self._helper: _Helper | None = None
        self._turn = 0
        self._one_at_a_time = asyncio.Lock()

    @property
    def group(self) -> str:
        return self._helper.group if self._helper and self._helper.process.alive else ""

    async def join(self, request: weights_pb2.JoinRequest) -> None:
        async with self._one_at_a_time:
            kind = (request.backend, request.bucket_bytes)
            if self._helper is None or not self._helper.process.alive or self._helper.kind != kind:
                self.close()
                self._helper = _Helper(*kind, device=0)
            helper = self._helper
            await self._run(lambda: helper.join(request.group, request.address, request.rank, request.world_size))

    async def receive(self, bucket: weights_pb2.Bucket) -> Bytes:
        """The bucket's bytes. They stay valid until the call after next."""
        async with self._one_at_a_time:
            helper = self._helper
            if helper is None or bucket.group != self.group:
                raise BatonError("it is not in the publisher's group", Code.TRANSFER_FAILED)
            self._turn = turn = 1 - self._turn
            await self._run(lambda: helper.broadcast(turn, bucket.size))
            return helper.buffers[turn][: bucket.size]

    def close(self) -> None:
        if self._helper is not None:
            # One that is stuck in a driver is slow to die, and generation must not wait for that.
            threading.Thread(target=self._helper.process.kill, daemon=True).start()
            self._helper = None

    async def _run(self, step: Callable[[], None]) -> None:
        with _helper_failures("its helper", self.close):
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


def _interface_of(host: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(each.family in (socket.AF_INET, socket.AF_INET6) and each.address == host for each in entries):
            return name
    return None
