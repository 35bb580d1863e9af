"""The Rollout gRPC service, as callers see it on a balancer and on a replica alike."""

from collections.abc import AsyncIterator
from typing import Protocol

from baton import rpc, wire
from baton.errors import BatonError, Code
from baton.limits import limits
from baton.serving.dispatcher import Dispatcher
from baton.v1 import common_pb2, rollout_pb2


class Front(Protocol):
    """What stands behind the listeners."""

    @property
    def dispatcher(self) -> Dispatcher: ...

    def fleet_status(self) -> common_pb2.FleetStatus: ...

    def can_serve(self) -> bool: ...

    def explain_wait(self) -> str: ...


class RolloutService:
    def __init__(self, front: Front) -> None:
        self._front = front

    @rpc.unary
    async def Generate(self, request: rollout_pb2.GenerateRequest) -> rollout_pb2.GenerateResponse:
        limits().check_body(request.ByteSize())
        wire.decode_request(request)  # Refuses a malformed request without waiting for a replica.
        return await self._front.dispatcher.generate(request)

    @rpc.unary
    async def Abort(self, request: rollout_pb2.AbortRequest) -> rollout_pb2.AbortResponse:
        return rollout_pb2.AbortResponse(aborted=self._front.dispatcher.abort(request.request_id))

    @rpc.unary
    async def Status(self, _: common_pb2.Empty) -> common_pb2.FleetStatus:
        return self._front.fleet_status()

    async def Stream(self, frames: AsyncIterator[rollout_pb2.BalancerFrame], context: rpc.Context) -> None:
        async with rpc.answering(context):
            raise BatonError("only a replica offers Stream; call Generate", Code.INVALID_REQUEST)
