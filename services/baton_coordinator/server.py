"""The coordinator as a service."""

import asyncio
from collections.abc import Iterable

from prometheus_client import Metric

from baton.errors import BatonError, Code, invalid
from baton.runtime import addresses, rpc, tasks
from baton.runtime.events import announce
from baton.runtime.limits import timeouts
from baton.serving.grpc_server import grpc_listener
from baton.serving.http.app import create_app
from baton.serving.http.listener import http_listener
from baton.serving.http.service_routes import SERVICE_ROUTERS, Monitor
from baton.serving.metrics import fleet_gauges
from baton.types import Interrupt
from baton.v1 import common_pb2, coordinator_pb2, weights_pb2
from baton_coordinator.ledger import Ledger
from baton_coordinator.roster import ReplicaRecord, Roster, watcher_name
from baton_coordinator.sleep import FleetSleep
from baton_coordinator.updates import Updates


class CoordinatorService:
    """Answers the coordinator's RPCs. After a start, most wait until the replicas have had time to report."""

    def __init__(self) -> None:
        self._ledger = Ledger()
        self._roster = Roster(self._ledger)
        self._updates = Updates(self._ledger, self._roster)
        self._sleep = FleetSleep(self._roster)
        # This event is set once replicas have had time to report their weight versions to a new coordinator.
        self._settled = asyncio.Event()

    async def run(self) -> None:
        asyncio.get_running_loop().call_later(timeouts().settle, self._settled.set)
        await self._roster.count_silence()

    def gauges(self) -> Iterable[Metric]:
        return fleet_gauges(self._roster.status())

    @rpc.unary
    async def Heartbeat(self, request: coordinator_pb2.HeartbeatRequest) -> coordinator_pb2.Directive:
        try:
            addresses.split(request.status.address)
        except ValueError as error:
            raise invalid(str(error)) from None
        self._ledger.learn(request.floor, request.highest_version)
        self._sleep.orders.adopt(request.sleep)
        if request.leaving:
            self._roster.remove_replica(request.status.id)
            self._roster.vacancies.on_left(request.status.id)
        else:
            self._roster.unheard.on_replica_heartbeat(request)
            self._roster.on_replica_heartbeat(request.status)
        await self._settled.wait()
        return coordinator_pb2.Directive(
            floor=self._ledger.floor,
            holders=self._roster.holders(request.status.layout_digest)
            if request.status.version < self._ledger.floor
            else (),
            settled_version=self._ledger.settled,
            sleep=self._sleep.orders.latest,
            fleet_size=sum(replica.alive for replica in self._roster.replicas.values()),
            base_digest=self._roster.base_digest(),
        )

    @rpc.unary
    async def Watch(self, request: coordinator_pb2.WatchRequest) -> common_pb2.FleetStatus:
        roster = self._roster
        watcher = roster.on_watcher_heartbeat(request)
        if request.leaving:
            del roster.watchers[watcher_name(request)]
            roster.note_change()
            return common_pb2.FleetStatus()
        try:
            await self._settled.wait()
            await roster.changed.until(lambda: roster.revision != request.revision, timeouts().heartbeat_interval)
        # The calling balancer or trainer is gone, so weight updates must not wait for it.
        except asyncio.CancelledError:
            watcher.lose()
            roster.note_change()
            raise
        return roster.status()

    @rpc.unary
    async def Status(self, _: common_pb2.Empty) -> common_pb2.FleetStatus:
        await self._settled.wait()
        return self._roster.status()

    @rpc.unary
    async def History(self, _: common_pb2.Empty) -> coordinator_pb2.UpdateHistory:
        lost = self._roster.vacancies.ids
        return coordinator_pb2.UpdateHistory(updates=self._updates.history.latest(), lost_replicas=lost)

    async def Begin(self, request: coordinator_pb2.BeginRequest, context: rpc.Context) -> None:
        async with rpc.answering(context):
            await self._settled.wait()
            await self._updates.wait_for_replica()
            update = self._ledger.begin()
            try:
                await context.write(await self._updates.prepare(update.version, request.exclude))
                while self._ledger.update is update:  # noqa: ASYNC110  The publisher ends the call.
                    await asyncio.sleep(timeouts().heartbeat_interval)
            finally:
                self._ledger.cancel(update.version)
                if not update.committing:
                    self._updates.history.add(update, None, [])

    @rpc.unary
    async def Renew(self, request: coordinator_pb2.UpdateId) -> common_pb2.Empty:
        self._ledger.renew(request.version)
        return common_pb2.Empty()

    @rpc.unary
    async def Cancel(self, request: coordinator_pb2.UpdateId) -> common_pb2.Empty:
        self._ledger.cancel(request.version)
        return common_pb2.Empty()

    @rpc.unary
    async def Commit(self, request: coordinator_pb2.CommitRequest) -> common_pb2.UpdateReport:
        Interrupt.parse(request.interrupt)
        return await tasks.uninterrupted(self._updates.commit(request))

    @rpc.unary
    async def Sleep(self, request: coordinator_pb2.SleepRequest) -> common_pb2.Empty:
        if request.renewal:  # It does not wait, so a new coordinator has the order before it answers any heartbeat.
            self._sleep.renew(request.seconds, request.replicas)
        else:
            await self._settled.wait()
            await self._sleep.sleep(request.seconds, request.replicas)
        return common_pb2.Empty()

    @rpc.unary
    async def Wake(self, _: common_pb2.Empty) -> common_pb2.Empty:
        await self._settled.wait()
        await self._sleep.wake()
        return common_pb2.Empty()

    @rpc.unary
    async def Score(self, request: weights_pb2.ScoreRequest) -> coordinator_pb2.FleetScores:
        async def ask(replica: ReplicaRecord) -> weights_pb2.Scores:
            try:
                return await self._roster.ask(replica, replica.weights.Score(request, timeout=timeouts().score))
            except BatonError as error:
                return weights_pb2.Scores(status=replica.status, error=str(error))

        await self._settled.wait()
        asked = [replica for replica in self._roster.replicas.values() if replica.can_score]
        return coordinator_pb2.FleetScores(replicas=await asyncio.gather(*map(ask, asked)))

    @rpc.unary
    async def Quarantine(self, request: weights_pb2.QuarantineRequest) -> common_pb2.Empty:
        replica = self._roster.replicas.get(request.replica)
        if replica is None:
            raise BatonError(f"the fleet has no replica {request.replica!r}", Code.NO_REPLICA)
        return await self._roster.ask(replica, replica.weights.Quarantine(request, timeout=timeouts().control))


async def serve(grpc: str, http: str, insecure: bool = False) -> None:
    service = CoordinatorService()
    app = create_app("Baton coordinator", SERVICE_ROUTERS, any_host=insecure, monitor=Monitor(service.gauges))
    async with grpc_listener(grpc, {"Coordinator": service}) as grpc, http_listener(http, app) as http:
        announce("coordinator", grpc=grpc, http=http)
        await service.run()
