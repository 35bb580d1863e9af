"""One attempt at an update: begin, send a snapshot, commit. Every rank makes the same calls and gets the same result.

Rank 0 talks to the coordinator. Over gRPC, which all deltas use, each rank sends its own shards. For NCCL and gloo,
one rank on each trainer node broadcasts that node's part of the snapshot.
"""

import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from google.protobuf.message import Message

from baton.errors import BatonError, Code
from baton.runtime import rpc
from baton.runtime.access import Keys
from baton.runtime.limits import timeouts
from baton.v1 import common_pb2, coordinator_pb2, weights_pb2
from baton.weights import ranks
from baton.weights.capturing.capture import Capture
from baton.weights.sending.delta_plan import DeltaChoice, delta_buckets
from baton.weights.sending.receivers import Receivers
from baton.weights.sending.routes import Route, choose_route
from baton.weights.sending.session import Renewals, UpdateSession
from baton.weights.snapshot import packing
from baton.weights.snapshot.layout import Extent, Layout
from baton.weights.transports import shared
from baton.weights.transports.collective import CollectiveSender

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Message)

# Several gRPC messages are in flight, so the network stays busy while others are packed and unpacked.
_PUTS_IN_FLIGHT = 3


class UpdateSender:
    def __init__(self, coordinator: str, transport: str, bucket_bytes: int, keys: Keys) -> None:
        self.served = Layout([])
        self.transport = ""
        self._address, self._asked, self._bucket_bytes = coordinator, transport, bucket_bytes
        self._channel = rpc.blocking_channel(coordinator)
        self._keyed = rpc.keyed(self._channel, keys)
        self._receivers = Receivers(keys)
        self._collective = CollectiveSender(bucket_bytes)
        self._delta_choice = DeltaChoice()
        self._given_up: dict[str, set[str]] = {}  # For each failed transport, the replica addresses that it failed on.
        # The attributes below are reset at each attempt.
        self.note_progress: Callable[[], None] = lambda: None
        self._group: ranks.Group = None
        self._session: UpdateSession | None = None
        self._bytes_sent = 0

    def close(self) -> None:
        self._collective.close()
        self._receivers.close()
        self._channel.close()

    @contextlib.contextmanager
    def begun(self, group: ranks.Group, is_first: bool, is_last: bool) -> Iterator[None]:
        """Begins a weight update, skipping replicas that failed earlier attempts.

        Leaving the block before the commit cancels the update.
        """
        self._group, self.transport, receivers = group, "", self._receivers
        if is_first:
            receivers.dropped.clear()

        def begin() -> coordinator_pb2.UpdatePlan:
            self._session = exits.enter_context(UpdateSession(self._keyed, self._address, receivers.dropped))
            return self._session.plan

        with contextlib.ExitStack() as exits:
            plan = self._from_leader(coordinator_pb2.UpdatePlan, begin)
            self.note_progress = (self._session or Renewals(self._keyed, plan.version)).note_progress
            receivers.dropped.update({each.id: each.error for each in plan.absent})
            receivers.start(plan.version, plan.receivers, is_last)
            if self.served.digest != plan.layout_digest:
                describe = functools.partial(receivers.ask_any, "Describe", common_pb2.Empty(), timeouts().control)
                self.served = Layout.from_manifest(self._from_leader(weights_pb2.Manifest, describe))
            yield

    def expect(self, layout: Layout) -> dict[str, str]:
        """Tells the replicas which tensors will come. Returns, by replica id, why any cannot apply a LoRA adapter."""
        receivers, adapter = self._receivers, layout.to_manifest() if layout.base_checksum else None
        request = weights_pb2.ExpectRequest(version=receivers.version, adapter=adapter)

        def ask() -> dict[str, str]:
            answers = receivers.call_each("Expect", [(each, request) for each in receivers.live], timeouts().load)
            return {name: answer.obstacle for name, answer in answers.items() if answer.obstacle}

        return dict(self._on_each(lambda: ask() if ranks.is_leader() else None)[0])

    def leave_out(self, causes: dict[str, str]) -> None:
        self._receivers.dropped.update(causes)
        if not self._receivers.live:
            raise BatonError(f"no replica can take the update: {causes.popitem()[1]}", Code.REFUSED)

    def stage(self, capture: Capture, base: Capture | None) -> None:
        """Sends the snapshot, or only its changes since the snapshot `base`. The replicas do not load it yet."""
        route = self._route(capture)
        self.transport, self._bytes_sent = route.transport, 0
        if route.heads:
            self._transfer(capture, base, route)
        else:
            self._bytes_sent = sum(spec.nbytes for spec in capture.layout.specs)
        self._on_each(lambda: self._attach(capture, route) if ranks.is_leader() else None)

    def commit(self, capture: Capture, global_steps: int | None, interrupt: str) -> common_pb2.UpdateReport:
        by_rank = ranks.on_each(lambda: list(capture.own_digests.values()), self._group)
        digests = dict(sorted(pair for each in zip(capture.extents, by_rank, strict=True) for pair in zip(*each)))  # noqa: B905
        capture.digest = capture.layout.snapshot_digest(digests)

        def commit() -> common_pb2.UpdateReport:
            assert self._session is not None
            info = capture.layout.info(self._receivers.version, global_steps, digests)
            staged = [receiver.id for receiver in self._receivers.live]
            request = coordinator_pb2.CommitRequest(snapshot=info, interrupt=interrupt, staged=staged)
            report = self._session.commit(request)
            report.bytes_sent, report.transport = self._bytes_sent, self.transport
            for replica_id, cause in self._receivers.dropped.items():
                report.replicas.add(id=replica_id, outcome="failed", error=cause)
            return report

        return self._from_leader(common_pb2.UpdateReport, commit)

    def give_up(self, transport: str) -> None:
        """Stops using a failing transport, unless a replica was dropped and may have caused the failures."""
        if not self._receivers.dropped:
            log.warning("transport %s keeps failing, and will not be tried again on these replicas", transport)
            self._given_up[transport] = {receiver.address for receiver in self._receivers.live}

    def _route(self, capture: Capture) -> Route:
        live = self._receivers.live
        avoided = {name for name, fleet in self._given_up.items() if fleet == {each.address for each in live}}
        if self._receivers.is_last_try and self._asked in ("auto", "grpc"):
            avoided = {"shared", "nccl", "gloo"}  # The last attempt uses gRPC, in case the transport is at fault.
        return choose_route(self._asked, [capture.locations[rank] for rank in capture.senders], live, avoided)

    def _transfer(self, capture: Capture, base: Capture | None, route: Route) -> None:
        # All receivers get the same bytes, so a delta is sent only if they all hold its base snapshot.
        held = {each.snapshot_digest for each in route.heads}
        if not (base and base.digest and held == {base.digest} and base.layout.digest == capture.layout.digest):
            base = None
        elif self._asked == "auto":
            base = base if ranks.on_leader(lambda: self._delta_choice.wants_delta, self._group) else None
        start = time.monotonic()
        whole = self._send_deltas(capture, base, route) if base else capture.extents
        if route.transport == "grpc":
            buckets = packing.inline_buckets(capture.layout, capture.array, whole[ranks.rank()], self._bucket_bytes)
            self._bytes_sent += sum(self._on_each(lambda: self._put(route, buckets)))
        elif any(whole):
            own = sorted(
                extent for rank, each in enumerate(whole) if capture.owners[rank] == ranks.rank() for extent in each
            )
            joining = time.monotonic()
            self._on_each(lambda: self._connect(capture, route) if own else None)
            start += time.monotonic() - joining
            self._bytes_sent += sum(self._on_each(lambda: self._broadcast(capture, route, own)))
        self._delta_choice.record(base is not None, time.monotonic() - start)

    def _send_deltas(self, capture: Capture, base: Capture, route: Route) -> list[list[Extent]]:
        """Returns, by rank, the byte ranges that must still be sent in full."""
        whole: list[Extent] = []
        results = self._on_each(lambda: (self._put(route, delta_buckets(capture, base, whole)), whole))
        self._bytes_sent += sum(sent for sent, _ in results)
        return [[Extent(*extent) for extent in each] for _, each in results]

    def _put(self, route: Route, buckets: Iterable[weights_pb2.Bucket]) -> int:
        """Sends buckets over gRPC. Raises on the failure of a replica that receives for others on its node."""

        def put(bucket: weights_pb2.Bucket) -> None:
            self._receivers.call_each("Put", [(head, bucket) for head in route.heads], timeouts().transfer)
            self._receivers.require(route.neighbours)

        sent, in_flight = 0, deque[Future[None]]()
        with ThreadPoolExecutor(_PUTS_IN_FLIGHT, "baton-put") as threads:
            for bucket in buckets:
                if len(in_flight) == _PUTS_IN_FLIGHT:
                    in_flight.popleft().result()
                self.note_progress()
                bucket.version, sent = self._receivers.version, sent + packing.bytes_in(bucket)
                in_flight.append(threads.submit(put, bucket))
            for call in in_flight:
                call.result()
        return sent

    def _connect(self, capture: Capture, route: Route) -> None:
        device = capture.locations[ranks.rank()].device
        self._collective.connect(self._receivers, self._receivers.still_live(route.heads), route.transport, device)

    def _broadcast(self, capture: Capture, route: Route, extents: list[Extent]) -> int:
        sent, heads = 0, self._receivers.still_live(route.heads)
        for bucket in packing.buckets(capture.layout, extents, self._bucket_bytes):
            assert capture.slot is not None
            self.note_progress()
            bucket.version, sent = self._receivers.version, sent + packing.bytes_in(bucket)
            self._collective.send(self._receivers, heads, bucket, capture.slot, packing.runs_of(capture.layout, bucket))
        return sent

    def _attach(self, capture: Capture, route: Route) -> None:
        receivers, seconds = self._receivers, timeouts().transfer
        offer = weights_pb2.OfferRequest(version=receivers.version)
        offers = receivers.call_each("Offer", [(h, offer) for h in route.heads if h.id in route.neighbours], seconds)
        receivers.require(route.neighbours)
        calls = [(each, offers[head]) for head, others in route.neighbours.items() for each in others]
        with contextlib.ExitStack() as exits:
            if route.local:
                assert capture.slot is not None
                ticket = exits.enter_context(shared.offering(capture.slot))
                request = weights_pb2.AttachRequest(version=receivers.version, ticket=ticket)
                calls += [(each, request) for each in route.local]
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
