"""One try at an update, from the rank that talks to the fleet: connect, stage, commit."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from baton import rpc
from baton.access import Keys
from baton.errors import BatonError, Code
from baton.timeouts import timeouts
from baton.v1 import common_pb2, coordinator_pb2, weights_pb2
from baton.weights.buffers import SharedBuffer
from baton.weights.layout import Layout
from baton.weights.packing import DeltaBase, Packer
from baton.weights.receivers import Receivers
from baton.weights.session import UpdateSession
from baton.weights.sources import NamedTensor
from baton.weights.transports import SENDERS, Sender, auto_transports, nccl_obstacle, shared

log = logging.getLogger(__name__)


class Sending:
    """Holds what is worth keeping between updates: channels, the group, the slots, the layout and the delta base."""

    def __init__(self, coordinator: str, bucket_bytes: int, delta: bool, keys: Keys) -> None:
        self._address = coordinator
        self._channel = rpc.blocking_channel(coordinator)
        self._keys = keys
        self._bucket_bytes = bucket_bytes
        self._delta = delta
        self._receivers = Receivers(keys)
        self._slots = shared.Slots()
        self._given_up: dict[str, set[str]] = {}  # For each transport, the addresses of the fleet on which it failed.
        self._senders: dict[str, Sender] = {}
        self.layout = Layout([])
        self._base: DeltaBase | None = None
        self.transport = ""
        self._digests: list[int] = []
        self._bytes_sent = 0

    def close(self) -> None:
        for sender in self._senders.values():
            sender.close()
        self._receivers.close()
        self._channel.close()

    def begin(self, retry: bool) -> UpdateSession:
        """A retry leaves out the replicas that earlier tries found dead."""
        if not retry:
            self._receivers.dropped.clear()
        session = UpdateSession(rpc.keyed(self._channel, self._keys), self._address, self._receivers.dropped)
        self._receivers.dropped.update({each.id: each.error for each in session.plan.absent})
        self._receivers.start(session.plan.version, session.plan.receivers)
        return session

    def connect(self, session: UpdateSession, transport: str) -> None:
        if self.layout.digest != session.plan.layout_digest:
            manifest = self._receivers.ask_any("Describe", common_pb2.Empty(), timeouts().control)
            self.layout = Layout.from_manifest(manifest)
            self._base = DeltaBase(self.layout) if self._delta else None
        self.transport = self._resolve(transport)
        if self.transport == "shared":
            return
        if self.transport not in self._senders:
            self._senders[self.transport] = SENDERS[self.transport](self._bucket_bytes)
        self._senders[self.transport].connect(self._receivers)

    def stage(self, session: UpdateSession, tensors: Iterable[NamedTensor]) -> None:
        sender, base = self._senders[self.transport], self._base
        # A broadcast is the same for all, so one replica without the base means a full snapshot for all.
        as_delta = base is not None and all(each.snapshot_digest == base.digest for each in self._receivers.live)
        packer = Packer(self.layout, sender.buffers, base, as_delta)
        self._bytes_sent = 0

        def with_progress() -> Iterable[NamedTensor]:
            for named_tensor in tensors:
                session.note_progress()
                yield named_tensor

        in_flight: Future[None] = Future()
        in_flight.set_result(None)
        with ThreadPoolExecutor(1, "baton-send") as thread:
            for bucket, buffer in packer.pack(with_progress()):
                in_flight.result()
                session.note_progress()
                bucket.version = session.plan.version
                self._bytes_sent += bucket.size
                in_flight = thread.submit(sender.send, self._receivers, bucket, buffer)
            in_flight.result()
        self._digests = packer.digests
        if base is not None:
            base.digest = self.layout.snapshot_digest(self._digests)

    def share(self, capture: Callable[[SharedBuffer, str], list[int]]) -> None:
        """`capture` gets a slot and the ticket for it, fills the slot, and returns the digests."""
        with contextlib.ExitStack() as exits:
            with self._slots.writing(self.layout.nbytes) as slot:
                ticket = exits.enter_context(shared.offering(slot))
                self._digests = capture(slot, ticket)
            self._bytes_sent = sum(spec.nbytes for spec in self.layout.specs)
            request = weights_pb2.AttachRequest(version=self._receivers.version, ticket=ticket)
            self._receivers.call_each("Attach", lambda _: request, timeouts().transfer)

    def give_up(self, transport: str) -> None:
        """Makes `auto` skip a transport until the fleet changes, unless a lost replica explains its failures."""
        if not self._receivers.dropped:
            log.warning("transport %s keeps failing, and will not be tried again on these replicas", transport)
            self._given_up[transport] = {receiver.address for receiver in self._receivers.live}

    def commit(self, session: UpdateSession, global_steps: int | None, interrupt: str) -> common_pb2.UpdateReport:
        info = weights_pb2.SnapshotInfo(
            version=session.plan.version,
            global_steps=global_steps,
            digests=self._digests,
            layout_digest=self.layout.digest,
        )
        staged = [receiver.id for receiver in self._receivers.live]
        report = session.commit(coordinator_pb2.CommitRequest(snapshot=info, interrupt=interrupt, staged=staged))
        report.bytes_sent, report.transport = self._bytes_sent, self.transport
        for replica_id, cause in self._receivers.dropped.items():
            report.replicas.add(id=replica_id, outcome="failed", error=cause)
        return report

    def _resolve(self, transport: str) -> str:
        own_gpu = None
        if torch.cuda.is_available() and (torch.cuda.is_initialized() or transport == "nccl"):
            own_gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
        live = self._receivers.live
        if transport == "auto":
            fleet, candidates = {each.address for each in live}, auto_transports(own_gpu, shared.own_node(), live)
            return next(each for each in candidates if self._given_up.get(each) != fleet or each == "grpc")
        obstacle = None
        if transport == "nccl":
            obstacle = nccl_obstacle(own_gpu, live)
        elif transport == "shared":
            obstacle = shared.obstacle(shared.own_node(), live)
        if obstacle:
            raise BatonError(f"cannot use {transport}: {obstacle}; use transport 'auto' or 'grpc'", Code.REFUSED)
        return transport
