"""Asks the coordinator about the replicas, once or for as long as a service runs."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable

import grpc

from baton.runtime import rpc
from baton.runtime.limits import LEAVE_SECONDS, timeouts
from baton.v1 import common_pb2, coordinator_pb2, coordinator_pb2_grpc, weights_pb2

log = logging.getLogger(__name__)


async def fleet_status(coordinator: str) -> common_pb2.FleetStatus:
    async with _connected(coordinator) as stub:
        return await stub.Status(common_pb2.Empty(), timeout=timeouts().control)


async def update_history(coordinator: str, seconds: float) -> coordinator_pb2.UpdateHistory:
    async with _connected(coordinator) as stub:
        return await stub.History(common_pb2.Empty(), timeout=seconds)


class ReplicaControl:
    """What a run needs in order to compare the replicas with its trainer."""

    def __init__(self, coordinator: str) -> None:
        self._coordinator = coordinator

    async def score(self, request: weights_pb2.ScoreRequest) -> list[weights_pb2.Scores]:
        async with _connected(self._coordinator) as stub:
            return list((await stub.Score(request, timeout=timeouts().score + timeouts().control)).replicas)

    async def quarantine(self, replica: str, cause: str) -> None:
        """Takes a replica out of service and restarts its engine. An empty `cause` lets it serve again."""
        request = weights_pb2.QuarantineRequest(replica=replica, cause=cause)
        async with _connected(self._coordinator) as stub:
            await stub.Quarantine(request, timeout=2 * timeouts().control)


@contextlib.asynccontextmanager
async def _connected(coordinator: str) -> AsyncIterator["coordinator_pb2_grpc.CoordinatorAsyncStub"]:
    async with rpc.channel(coordinator) as channel:
        with rpc.calling(f"coordinator {coordinator}"):
            yield coordinator_pb2_grpc.CoordinatorStub(rpc.keyed(channel))


async def watch_fleet(
    coordinator: str,
    role: "coordinator_pb2.WatchRequest.Role.ValueType",
    address: str,
    floor: Callable[[], int] = lambda: 0,
    worker: int = 0,
) -> AsyncIterator[common_pb2.FleetStatus]:
    """Joins the fleet, and yields the replicas' status at each change and heartbeat, across coordinator restarts.

    Each heartbeat tells the coordinator `floor()`: the oldest weight version that the caller still serves.
    """
    revision = 0
    reachable = True
    watch = functools.partial(coordinator_pb2.WatchRequest, role=role, address=address, worker=worker)
    async with rpc.channel(coordinator) as channel:
        stub = coordinator_pb2_grpc.CoordinatorStub(rpc.keyed(channel))
        try:
            while True:
                request = watch(floor=floor(), revision=revision)
                try:
                    fleet = await stub.Watch(request, timeout=timeouts().control)
                except grpc.RpcError as error:
                    if reachable:
                        cause = rpc.to_baton_error(error, "it")
                        log.warning("waiting for the coordinator at %s: %s", coordinator, cause)
                    reachable = False
                    await asyncio.sleep(timeouts().heartbeat_interval / 2)
                    continue
                revision = fleet.revision
                reachable = True
                yield fleet
        except asyncio.CancelledError:
            with contextlib.suppress(grpc.RpcError):
                await stub.Watch(watch(floor=floor(), leaving=True), timeout=LEAVE_SECONDS)
            raise
