"""The Weights service: receives new weights into a replica's spare buffer, from the trainer or from a peer.

One transfer runs at a time. An update from the trainer cancels a fetch from a peer, and any older update.
"""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Sequence

import numpy as np

from baton.errors import BatonError, Code, one_line
from baton.runtime import phases, rpc, tasks
from baton.runtime.limits import timeouts
from baton.types import Interrupt, ReplicaState
from baton.v1 import common_pb2, coordinator_pb2, weights_pb2, weights_pb2_grpc
from baton.weights.snapshot import sharing
from baton.weights.snapshot.buffers import Bytes
from baton.weights.snapshot.layout import Layout
from baton.weights.transports.current import CurrentTransport
from baton_rollout import scoring
from baton_rollout.replica import Replica
from baton_rollout.snapshot import Snapshot
from baton_rollout.staging import Staging

log = logging.getLogger(__name__)


class WeightsService:
    """Answers the calls of an update, and fetches from a peer when the replica has missed one."""

    def __init__(self, replica: Replica, gpus: Sequence[str], node: str) -> None:
        self.highest_version = 0
        self._replica = replica
        self._store = replica.store
        self._gpus = gpus
        self._node = node
        self._transport = CurrentTransport()
        self._catch_up: asyncio.Task[None] | None = None

    async def close(self) -> None:
        await self._stop_catch_up()
        self._transport.close()
        await self._store.in_thread(self._store.abandon_staging)

    @rpc.unary
    async def Describe(self, _: common_pb2.Empty) -> weights_pb2.Manifest:
        return self._store.layout.to_manifest()

    @rpc.unary
    async def Prepare(self, request: weights_pb2.PrepareRequest) -> weights_pb2.Receiver:
        if request.layout_digest != self._store.layout.digest:
            raise BatonError("it serves another architecture or dtype than the rest of the fleet", Code.REFUSED)
        if request.version <= self.highest_version:
            raise BatonError(f"update {self.highest_version} supersedes {request.version}", Code.SUPERSEDED)
        self.highest_version = request.version
        await self._stop_catch_up()
        await self._open(request.version)
        return weights_pb2.Receiver(
            id=self._replica.identity.id,
            address=self._replica.identity.address,
            gpus=self._gpus,
            snapshot_digest=self._store.served.digest if self._store.served else "",
            groups=self._transport.groups,
            node=self._node,
        )

    @rpc.unary
    async def Expect(self, request: weights_pb2.ExpectRequest) -> weights_pb2.ExpectResponse:
        staging = self._store.staging(request.version)
        layout = self._layout_of(request)
        reason = await self._replica.why_adapter_is_refused(layout)
        if reason:
            return weights_pb2.ExpectResponse(refusal=reason)
        await self._store.in_thread(staging.expect, layout)
        return weights_pb2.ExpectResponse()

    @rpc.unary
    async def Join(self, request: weights_pb2.JoinRequest) -> common_pb2.Empty:
        self._store.staging(request.version)
        await self._transport.named(request.transport).join(request)
        return common_pb2.Empty()

    @rpc.unary
    async def Offer(self, request: weights_pb2.OfferRequest) -> weights_pb2.AttachRequest:
        staging = self._store.staging(request.version)
        await staging.finish_writing()
        ticket = await self._store.in_thread(staging.offer)
        return weights_pb2.AttachRequest(version=request.version, ticket=ticket)

    @rpc.unary
    async def Attach(self, request: weights_pb2.AttachRequest) -> common_pb2.Empty:
        staging = self._store.staging(request.version)
        self._transport.close()  # The idle NCCL receiver process would keep old weight buffers mapped.
        await self._store.in_thread(lambda: staging.adopt(sharing.fetch_slot(request.ticket)))
        return common_pb2.Empty()

    @rpc.unary
    async def Put(self, bucket: weights_pb2.Bucket) -> common_pb2.Empty:
        staging = self._store.staging(bucket.version)
        if bucket.transport:
            transport = self._transport.named(bucket.transport)
            slot, runs = await self._store.in_thread(staging.begin_write, bucket)
            await transport.receive(bucket, slot, runs)
            write = self._store.in_thread(staging.finish_write, bucket)
        else:
            write = self._store.in_thread(staging.write, bucket, _inline_bytes(bucket))
        await staging.write_behind(write)
        return common_pb2.Empty()

    @rpc.unary
    async def Verify(self, info: weights_pb2.SnapshotInfo) -> common_pb2.Empty:
        await self._replica.prepare_engine(await self._seal(info))
        return common_pb2.Empty()

    @rpc.unary
    async def Load(self, request: weights_pb2.LoadRequest) -> weights_pb2.LoadResponse:
        pause = await tasks.uninterrupted(self._replica.commit(request.version, Interrupt.parse(request.interrupt)))
        return weights_pb2.LoadResponse(pause_seconds=pause, status=self._replica.status())

    @rpc.unary
    async def OrderSleep(self, order: common_pb2.SleepOrder) -> common_pb2.Empty:
        self._replica.on_sleep_order(order)
        return common_pb2.Empty()

    @rpc.unary
    async def Score(self, request: weights_pb2.ScoreRequest) -> weights_pb2.Scores:
        return await scoring.score(self._replica, request)

    @rpc.unary
    async def Quarantine(self, request: weights_pb2.QuarantineRequest) -> common_pb2.Empty:
        self._replica.set_quarantine(request.cause)
        return common_pb2.Empty()

    async def Fetch(self, _: common_pb2.Empty, context: rpc.Context) -> AsyncIterator[weights_pb2.SnapshotPart]:
        async with rpc.answering(context):
            snapshot = self._store.served
            if snapshot is None:
                raise BatonError("it holds no published snapshot", Code.STALE_REPLICA)
            adapter = snapshot.layout.to_manifest() if snapshot.layout.base_checksum else None
            yield weights_pb2.SnapshotPart(info=snapshot.info, adapter=adapter)
            for bucket in self._store.buckets(snapshot):
                yield weights_pb2.SnapshotPart(bucket=bucket)

    def follow(self, directive: coordinator_pb2.Directive) -> None:
        """Applies the coordinator's heartbeat reply. Between updates, an outdated replica fetches from a peer."""
        self._replica.on_sleep_order(directive.sleep)
        self._replica.expect_base(directive.base_digest)
        self._replica.raise_floor(phases.altered("floor", directive.floor))
        in_update = self.highest_version > directive.settled_version
        busy = in_update or (self._catch_up is not None and not self._catch_up.done())
        if self._replica.reported_state is ReplicaState.CATCHING_UP and directive.holders and not busy:
            self._catch_up = asyncio.create_task(self._catch_up_to(directive.floor, random.choice(directive.holders)))

    async def _catch_up_to(self, floor: int, holder: str) -> None:
        try:
            snapshot = await self._already_staged(floor) or await self._fetch(holder)
            await self._replica.prepare_engine(snapshot)
            await tasks.uninterrupted(self._replica.commit(snapshot.info.version, Interrupt.ABORT))
            log.info("caught up to version %d", snapshot.info.version)
        except (BatonError, TimeoutError) as error:
            log.warning("could not catch up from %s, and will try again: %s", holder, one_line(error))

    async def _already_staged(self, version: int) -> Snapshot | None:
        """A replica that missed only the commit still has the snapshot."""
        sealed = self._store.sealed
        if sealed is None or sealed.info.version != version:
            return None
        damage = await self._store.in_thread(sealed.damage)
        return None if damage else sealed

    async def _fetch(self, holder: str) -> Snapshot:
        async with rpc.channel(holder) as channel, asyncio.timeout(timeouts().transfer) as deadline:
            info = weights_pb2.SnapshotInfo()
            with rpc.calling(f"peer {holder}"):
                async for part in weights_pb2_grpc.WeightsStub(rpc.keyed(channel)).Fetch(common_pb2.Empty()):
                    if part.HasField("info"):
                        info = part.info
                        layout = self._layout_of(part)
                        await self._replica.require_servable(layout)
                        staging = await self._open(info.version)
                        await self._store.in_thread(staging.expect, layout)
                    else:
                        staging = self._store.staging(part.bucket.version)
                        await self._store.in_thread(staging.write, part.bucket, _inline_bytes(part.bucket))
                    deadline.reschedule(asyncio.get_running_loop().time() + timeouts().transfer)
        return await self._seal(info)

    def _layout_of(self, message: weights_pb2.ExpectRequest | weights_pb2.SnapshotPart) -> Layout:
        return Layout.from_manifest(message.adapter) if message.adapter.base_checksum else self._store.layout

    async def _open(self, version: int) -> Staging:
        async with self._replica.engine_lock:
            return await self._store.in_thread(self._store.open, version)

    async def _seal(self, info: weights_pb2.SnapshotInfo) -> Snapshot:
        staging = self._store.staging(info.version)
        await staging.finish_writing()
        return await self._store.in_thread(staging.seal, info)

    async def _stop_catch_up(self) -> None:
        if self._catch_up is not None:
            await tasks.cancel(self._catch_up)


def _inline_bytes(bucket: weights_pb2.Bucket) -> Bytes:
    return np.frombuffer(bucket.payload, np.uint8)
