"""The balancer as a service, with gRPC and HTTP listeners."""

import contextlib
import gc
from collections.abc import AsyncIterator

from fastapi import FastAPI

from baton.errors import BatonError, Code
from baton.runtime import addresses, tasks
from baton.runtime.events import announce
from baton.serving.grpc_server import RolloutService, grpc_listener
from baton.serving.http.app import create_app
from baton.serving.http.generation_routes import GENERATION_ROUTERS, monitor_of
from baton.serving.http.listener import http_listener
from baton.serving.http.service_routes import SERVICE_ROUTERS
from baton.serving.http.v1_routes import V1_ROUTER
from baton_balancer.balancer import Balancer
from baton_balancer.live import LIVE_ROUTERS, LiveData
from baton_balancer.responder import FleetResponder
from baton_balancer.workers import BalancerWorker


async def serve(
    coordinator: str,
    grpc: str,
    http: str,
    advertise: str | None,
    tool_parser: str,
    worker: BalancerWorker | None = None,
    insecure: bool = False,
) -> None:
    """`worker` is given when the balancer runs as several processes, which share the gRPC and HTTP ports."""
    balancer = Balancer(worker)
    siblings = balancer.siblings
    own_monitor = monitor_of(balancer)
    app = create_app(
        "Baton balancer",
        [*GENERATION_ROUTERS, V1_ROUTER, *SERVICE_ROUTERS, *LIVE_ROUTERS],
        any_host=insecure,
        lifespan=_lifespan,
        frontend=balancer,
        responder=FleetResponder(balancer, tool_parser),
        monitor=siblings.monitor_of_all(own_monitor) if siblings else own_monitor,
        live=LiveData(balancer, coordinator),
    )
    gc.freeze()  # A full garbage collection stalls every stream, so it should skip long-lived objects.
    async with contextlib.AsyncExitStack() as exits:
        if siblings:
            await exits.enter_async_context(siblings.answering(balancer.dispatcher, own_monitor))
        service = {"Rollout": RolloutService(balancer)}
        shared = worker is not None
        grpc = await exits.enter_async_context(grpc_listener(grpc, service, balancer.can_serve, shared))
        http = await exits.enter_async_context(http_listener(http, app, shared=shared))
        exits.callback(balancer.dispatcher.fail_all, BatonError("the balancer is shutting down", Code.UNREACHABLE))
        announce("worker" if worker else "balancer", grpc=grpc, http=http)
        await balancer.follow(coordinator, addresses.advertised(grpc, advertise))


@contextlib.asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with tasks.background(app.state.live.sample_throughput()):
        yield
