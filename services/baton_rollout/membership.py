"""A replica's heartbeats to the coordinator. Once it serves, it goes on with the coordinator down."""

import contextlib
import logging
import time

import grpc

from baton.runtime import rpc
from baton.runtime.limits import LEAVE_SECONDS, timeouts
from baton.v1 import common_pb2, coordinator_pb2, coordinator_pb2_grpc
from baton_rollout.replica import Replica
from baton_rollout.weights_service import WeightsService

log = logging.getLogger(__name__)


async def stay_member(coordinator: str, replica: Replica, weights: WeightsService) -> None:
    fleet_size = 0
    was_cut_off = False
    heard_at = time.monotonic()
    reachable = True

    def is_overdue() -> bool:
        """Whether the coordinator has stopped answering without refusing connections, as in a network split."""
        return reachable and time.monotonic() - heard_at > timeouts().heartbeat

    def heartbeat(leaving: bool = False) -> coordinator_pb2.HeartbeatRequest:
        return coordinator_pb2.HeartbeatRequest(
            status=replica.status(),
            highest_version=weights.highest_version,
            floor=replica.demands.floor or 0,
            leaving=leaving,
            sleep=replica.sleep_orders.latest,
            fleet_size=fleet_size,
            was_cut_off=was_cut_off,
        )

    async def next_beat(sent: common_pb2.ReplicaStatus) -> None:
        def has_changed() -> bool:
            return _urgent_fields(replica.status()) != _urgent_fields(sent)

        await replica.changed.until(has_changed, timeouts().heartbeat_interval)

    async with rpc.channel(coordinator) as channel:
        stub = coordinator_pb2_grpc.CoordinatorStub(rpc.keyed(channel))
        try:
            while True:
                was_cut_off |= is_overdue()
                request = heartbeat()
                sent_at = time.monotonic()
                try:
                    directive = await stub.Heartbeat(request, timeout=timeouts().control)
                    weights.follow(directive)
                    fleet_size = directive.fleet_size
                    was_cut_off = False
                    heard_at = sent_at
                    reachable = True
                except grpc.RpcError as error:
                    was_cut_off |= is_overdue()
                    if reachable:
                        log.warning(
                            "waiting for the coordinator at %s: %s", coordinator, rpc.to_baton_error(error, "it")
                        )
                    reachable = False
                await next_beat(request.status)
        finally:
            with contextlib.suppress(grpc.RpcError):
                await stub.Heartbeat(heartbeat(leaving=True), timeout=LEAVE_SECONDS)


def _urgent_fields(status: common_pb2.ReplicaStatus) -> tuple[object, ...]:
    """A change in one of these is reported at once, not at the next heartbeat."""
    return status.state, status.asleep, status.sleep_order, status.base_digest
