"""One attempt at an update: begin, send a snapshot, commit. Every rank makes the same calls and gets the same result.

Rank 0 talks to the coordinator. The transport decides which ranks send what.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from baton.errors import BatonError, Code
from baton.runtime import phases, rpc
from baton.runtime.access import Keys
from baton.runtime.limits import timeouts
from baton.v1 import common_pb2, coordinator_pb2, weights_pb2
from baton.weights import ranks
from baton.weights.capturing.capture import Capture
from baton.weights.sending.delta_plan import DeltaChoice, delta_buckets
from baton.weights.sending.routes import DeliveryPlan, choose_route
from baton.weights.sending.session import Renewals, UpdateSession
from baton.weights.snapshot import sharing
from baton.weights.snapshot.layout import Digests, Extent, Layout
from baton.weights.transports import TRANSPORTS, in_messages
from baton.weights.transports.base import Transfer
from baton.weights.transports.current import CurrentTransport
from baton.weights.transports.receivers import Receivers

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Message)


class UpdateSender:
    """A rank's connections to the coordinator and the replicas, and the state of the attempt under way."""

    def __init__(self, coordinator: str, transport: str, bucket_bytes: int, keys: Keys) -> None:
        self.served = Layout([])
        self.transport = ""
        self._address = coordinator
        self._asked = transport
        self._bucket_bytes = bucket_bytes
        self._channel = rpc.blocking_channel(coordinator)
        self._keyed = rpc.keyed(self._channel, keys)
        self._receivers = Receivers(keys)
        self._current = CurrentTransport()
        self._delta_choice = DeltaChoice()
        self._given_up: dict[str, set[str]] = {}  # For each failed transport, the replica addresses that it failed on.
        # The attributes below are reset at each attempt.
        self._group: ranks.Group = None
        self._session: UpdateSession | None = None  # Only rank 0 has one.
        self._lease: UpdateSession | Renewals | None = None  # Every rank has one while an update is open.
        self._bytes_sent = 0

    def close(self) -> None:
        self._current.close()
        self._receivers.close()
        self._channel.close()

    def open(self, group: ranks.Group, is_first: bool, is_last: bool) -> None:
        """Goes on with the update that is open, or else begins one without the replicas that failed earlier tries."""
        self._group = group
        self.transport = ""
        if self._lease is None:
            self._begin(is_first, is_last)
        else:
            self._receivers.is_last_try = is_last
            self._on_each(self.note_progress)  # This raises if the update has ended meanwhile.

    def end(self) -> None:
        """Ends the open update, if any. Before its commit, that cancels it."""
        session = self._session
        self._session = None
        self._lease = None
        if session is not None:
            session.close()

    @contextlib.contextmanager
    def ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.end()
            raise

    def note_progress(self) -> None:
        """Keeps the coordinator from cancelling the open update as idle. On rank 0, it raises if that is too late."""
        if self._lease is not None:
            self._lease.note_progress()

    def keep_open(self) -> None:
        """Notes the progress of work that is worth finishing even if the update has ended, since a retry uses it."""
        with contextlib.suppress(BatonError):
            self.note_progress()

    def expect(self, layout: Layout) -> dict[str, str]:
        """Tells the replicas which tensors will come. Returns, by replica id, why any cannot apply a LoRA adapter."""
        receivers = self._receivers
        adapter = layout.to_manifest() if layout.base_checksum else None
        request = weights_pb2.ExpectRequest(version=receivers.version, adapter=adapter)

        def ask() -> dict[str, str]:
            calls = [(receiver, request) for receiver in receivers.live]
            answers = receivers.call_each("Expect", calls, timeouts().load)
            return {name: answer.refusal for name, answer in answers.items() if answer.refusal}

        return dict(self._on_each(lambda: ask() if ranks.is_leader() else None)[0])

    def leave_out(self, causes: dict[str, str]) -> None:
        self._receivers.dropped.update(causes)
        if not self._receivers.live:
            raise BatonError(f"no replica can take the update: {causes.popitem()[1]}", Code.REFUSED)

    def stage(self, capture: Capture, base: Capture | None) -> None:
        """Sends the snapshot, or only its changes since the snapshot `base`. The replicas do not load it yet."""
        route = self._route(capture)
        self.transport = route.transport
        if route.heads:
            self._bytes_sent = self._transfer(capture, base, route)
        else:
            phases.reach("attach")
            self._bytes_sent = sum(spec.nbytes for spec in capture.layout.specs)
        self._on_each(lambda: self._attach(capture, route) if ranks.is_leader() else None)

    def commit(self, capture: Capture, global_steps: int | None, interrupt: str) -> common_pb2.UpdateReport:
        phases.reach("commit", (capture, global_steps))
        by_rank = ranks.on_each(lambda: list(capture.own_digests.values()), self._group)
        unordered: Digests = {}
        for rank_extents, rank_digests in zip(capture.extents, by_rank, strict=True):
            unordered.update(zip(rank_extents, rank_digests, strict=True))
        digests = dict(sorted(unordered.items()))
        capture.digest = capture.layout.snapshot_digest(digests)

        def commit() -> common_pb2.UpdateReport:
            assert self._session is not None
            info = capture.layout.info(self._receivers.version, global_steps, digests)
            staged = [receiver.id for receiver in self._receivers.live]
            request = coordinator_pb2.CommitRequest(snapshot=info, interrupt=interrupt, staged=staged)
            report = self._session.commit(request)
            report.bytes_sent = self._bytes_sent
            report.transport = self.transport
            for replica_id, cause in self._receivers.dropped.items():
                report.replicas.add(id=replica_id, outcome="failed", error=cause)
            return report

        return self._from_leader(common_pb2.UpdateReport, commit)

    def give_up(self, transport: str) -> None:
        """Stops using a failing transport, unless a replica was dropped and may have caused the failures."""
        if not self._receivers.dropped:
            log.warning("transport %s keeps failing, and will not be tried again on these replicas", transport)
            self._given_up[transport] = {receiver.address for receiver in self._receivers.live}

    def _begin(self, is_first: bool, is_last: bool) -> None:
        receivers = self._receivers
        if is_first:
            receivers.dropped.clear()

        def begin() -> coordinator_pb2.UpdatePlan:
            self._session = UpdateSession(self._keyed, self._address, receivers.dropped)
            return self._session.plan

        plan = self._from_leader(coordinator_pb2.UpdatePlan, begin)
        self._lease = self._session or Renewals(self._keyed, plan.version)
        receivers.dropped.update({replica.id: replica.error for replica in plan.absent})
        receivers.start(plan.version, plan.receivers, is_last)
        if self.served.digest != plan.layout_digest:
            describe = functools.partial(receivers.ask_any, "Describe", common_pb2.Empty(), timeouts().control)
            self.served = Layout.from_manifest(self._from_leader(weights_pb2.Manifest, describe))
        phases.reach("begun", plan.version)

    def _route(self, capture: Capture) -> DeliveryPlan:
        live = self._receivers.live
        addresses = {receiver.address for receiver in live}
        avoided = {name for name, fleet in self._given_up.items() if fleet == addresses}
        *others, last_resort = TRANSPORTS
        if self._receivers.is_last_try and self._asked in ("auto", last_resort):
            avoided = {"shared", *others}  # The transport, or the sharing, may have been at fault.
        return choose_route(self._asked, [capture.locations[rank] for rank in capture.senders], live, avoided)

    def _transfer(self, capture: Capture, base: Capture | None, route: DeliveryPlan) -> int:
        """Brings the snapshot to the heads, and returns how many bytes all ranks sent."""
        phases.reach("transfer", capture)
        transfer = Transfer(
            capture, self._receivers, route.heads, route.neighbours, self._bucket_bytes, self.note_progress
        )
        base = self._base_for_deltas(capture, base, route)
        began = time.monotonic()
        whole = self._send_deltas(transfer, base) if base else capture.extents
        seconds = time.monotonic() - began
        if any(whole):
            transport = self._current.named(route.transport)
            own = transport.share_of(capture, whole)
            phases.reach("connect", transport)
            self._on_each(lambda: transport.connect(transfer) if own else None)
            began = time.monotonic()
            self._on_each(lambda: transport.send(transfer, own) if own else None)
            seconds += time.monotonic() - began
        self._delta_choice.record(base is not None, seconds)
        return sum(ranks.all_gather(transfer.bytes_sent, self._group))

    def _base_for_deltas(self, capture: Capture, base: Capture | None, route: DeliveryPlan) -> Capture | None:
        """All heads get the same bytes, so deltas are sent only if they all hold the base."""
        held = {head.snapshot_digest for head in route.heads}
        if not (base and base.digest and held == {base.digest} and base.layout.digest == capture.layout.digest):
            return None
        if self._asked == "auto" and not ranks.on_leader(lambda: self._delta_choice.wants_delta, self._group):
            return None
        return base

    def _send_deltas(self, transfer: Transfer, base: Capture) -> list[list[Extent]]:
        """Returns, by rank, the byte ranges that must still be sent in full."""
        phases.reach("deltas")

        def send() -> list[Extent]:
            whole: list[Extent] = []
            in_messages.put_all(transfer, delta_buckets(transfer.capture, base, whole))
            return whole

        return [[Extent(*extent) for extent in of_rank] for of_rank in self._on_each(send)]

    def _attach(self, capture: Capture, route: DeliveryPlan) -> None:
        receivers = self._receivers
        seconds = timeouts().transfer
        offer = weights_pb2.OfferRequest(version=receivers.version)
        sharing_heads = [head for head in route.heads if head.id in route.neighbours]
        offers = receivers.call_each("Offer", [(head, offer) for head in sharing_heads], seconds)
        receivers.require(route.neighbours)
        calls = []
        for head_id, neighbours in route.neighbours.items():
            calls += [(neighbour, offers[head_id]) for neighbour in neighbours]
        with contextlib.ExitStack() as exits:
            if route.local:
                assert capture.slot is not None
                ticket = exits.enter_context(sharing.offering(capture.slot))
                request = weights_pb2.AttachRequest(version=receivers.version, ticket=ticket)
                calls += [(receiver, request) for receiver in route.local]
            receivers.call_each("Attach", calls, seconds)

    def _on_each(self, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` on every rank. If one rank's call to a replica fails, all ranks stop sending to that replica."""
        try:
            return ranks.on_each(work, self._group)
        finally:
            for dropped in ranks.all_gather(self._receivers.dropped, self._group):
                self._receivers.dropped.update(dropped)

    def _from_leader(self, kind: type[M], ask: Callable[[], M]) -> M:
        texts = self._on_each(lambda: ask().SerializeToString().hex() if ranks.is_leader() else None)
        return kind.FromString(bytes.fromhex(texts[0]))
