"""A service's gRPC listener, and the Rollout service that balancers and replicas both offer on it."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton import wire
from baton.errors import BatonError, invalid
from baton.runtime import access, addresses, rpc, tasks
from baton.runtime.access import Keys, scope_of_rpc
from baton.runtime.limits import limits
from baton.serving.dispatcher import Dispatcher
from baton.v1 import common_pb2, rollout_pb2

_GRACE_SECONDS = 2
_HEALTH_REFRESH_SECONDS = 0.2


@contextlib.asynccontextmanager
async def grpc_listener(
    address: str, servicers: Mapping[str, object], healthy: Callable[[], bool] = lambda: True, shared: bool = False
) -> AsyncIterator[str]:
    """Serves `baton.v1` services, given by name, with health and reflection. Yields the bound address."""
    # The port is bound once as a test, because gRPC does not say why a bind failed.
    addresses.listen(address, shared).close()
    keys = Keys.from_environment()
    credentials = access.server_credentials()
    server = grpc.aio.server(options=rpc.options(shared), interceptors=[_KeyCheck(keys)] if keys != Keys() else [])
    for name, servicer in servicers.items():
        stubs = importlib.import_module(f"baton.v1.{name.lower()}_pb2_grpc")
        getattr(stubs, f"add_{name}Servicer_to_server")(servicer, server)
    names = [f"baton.v1.{name}" for name in servicers]
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    async with tasks.background(_report_health(checks, ["", *names], healthy)):
        await server.start()
        try:
            yield addresses.join(addresses.split(address)[0], port)
        finally:
            await server.stop(_GRACE_SECONDS)


class _KeyCheck(grpc.aio.ServerInterceptor):
    """Refuses an RPC that lacks the key which its method needs."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
        try:
            self._keys.check(scope_of_rpc(handler_call_details.method), authorization.encode(errors="replace"))
        except BatonError as error:
            refusal = error

            async def refuse(_: object, context: Any) -> Any:
                await rpc.refuse(context, refusal)

            # A stream-stream handler can refuse any kind of RPC without reading its request.
            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(handler_call_details)


async def _report_health(checks: Any, names: list[str], healthy: Callable[[], bool]) -> None:
    statuses = health_pb2.HealthCheckResponse
    while True:
        for name in names:
            await checks.set(name, statuses.SERVING if healthy() else statuses.NOT_SERVING)
        reported = healthy()
        while healthy() == reported:  # noqa: ASYNC110
            await asyncio.sleep(_HEALTH_REFRESH_SECONDS)


class Frontend(Protocol):
    """What the HTTP and gRPC servers need from the balancer or replica whose requests they accept."""

    @property
    def dispatcher(self) -> Dispatcher: ...

    async def abort(self, request_id: str) -> bool: ...

    def fleet_status(self) -> common_pb2.FleetStatus: ...

    def can_serve(self) -> bool: ...

    def explain_wait(self) -> str: ...


class RolloutService:
    """The RPCs for generation, as a balancer and a replica both serve them."""

    def __init__(self, front: Frontend) -> None:
        self._front = front

    @rpc.unary
    async def Generate(self, request: rollout_pb2.GenerateRequest) -> rollout_pb2.GenerateResponse:
        limits().check_body(request.ByteSize())
        # Decoding validates the request, so a malformed one is refused without waiting for a replica.
        wire.decode_request(request)
        return await self._front.dispatcher.generate(request)

    @rpc.unary
    async def Abort(self, request: rollout_pb2.AbortRequest) -> rollout_pb2.AbortResponse:
        return rollout_pb2.AbortResponse(aborted=await self._front.abort(request.request_id))

    @rpc.unary
    async def Status(self, _: common_pb2.Empty) -> common_pb2.FleetStatus:
        return self._front.fleet_status()

    async def Stream(self, frames: AsyncIterator[rollout_pb2.BalancerFrame], context: rpc.Context) -> None:
        async with rpc.answering(context):
            raise invalid("only a replica offers Stream; call Generate")
