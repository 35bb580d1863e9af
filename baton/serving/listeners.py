"""gRPC and HTTP listeners that live as long as an `async with` block."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from starlette.types import ASGIApp

from baton import addresses, rpc, tasks

_GRACE_SECONDS = 2
_HEALTH_REFRESH_SECONDS = 0.2


@contextlib.asynccontextmanager
async def grpc_listener(
    address: str, servicers: Mapping[str, object], healthy: Callable[[], bool] = lambda: True
) -> AsyncIterator[str]:
    """Serves `baton.v1` services, given by name, with health and reflection. Yields the bound address."""
    addresses.listen(address).close()  # gRPC does not say why a bind failed.
    server = grpc.aio.server(options=rpc.options())
    for name, servicer in servicers.items():
        stubs = importlib.import_module(f"baton.v1.{name.lower()}_pb2_grpc")
        getattr(stubs, f"add_{name}Servicer_to_server")(servicer, server)
    names = [f"baton.v1.{name}" for name in servicers]
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    port = server.add_insecure_port(address)
    async with tasks.background(_report_health(checks, ["", *names], healthy)):
        await server.start()
        try:
            yield addresses.join(addresses.split(address)[0], port)
        finally:
            await server.stop(_GRACE_SECONDS)


async def _report_health(checks: Any, names: list[str], healthy: Callable[[], bool]) -> None:
    statuses = health_pb2.HealthCheckResponse
    while True:
        for name in names:
            await checks.set(name, statuses.SERVING if healthy() else statuses.NOT_SERVING)
        reported = healthy()
        while healthy() == reported:  # noqa: ASYNC110
            await asyncio.sleep(_HEALTH_REFRESH_SECONDS)


@contextlib.asynccontextmanager
async def http_listener(address: str, app: ASGIApp) -> AsyncIterator[str]:
    """Yields the bound address."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=75,  # Longer than clients keep idle connections, so they close first.
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = _Server(config)
    with addresses.listen(address) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield addresses.join(addresses.split(address)[0], listener.getsockname()[1])
        finally:
            server.should_exit = True
            await serving


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Signals belong to the process, which has more to stop than this server.
