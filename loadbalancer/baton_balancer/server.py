"""The balancer as a service."""

import gc

from baton import addresses, tasks
from baton.chat.tool_calls import PARSERS
from baton.errors import BatonError, Code
from baton.serving.announce import announce
from baton.serving.front import RolloutService
from baton.serving.http import generation_app
from baton.serving.listeners import grpc_listener, http_listener
from baton_balancer.api_routes import add_api_routes
from baton_balancer.balancer import Balancer
from baton_balancer.live import LivePage


async def serve(coordinator: str, grpc: str, http: str, advertise: str | None, tool_parser: str) -> None:
    """Serves until cancelled."""
    addresses.split(coordinator)
    if tool_parser not in ("auto", *PARSERS):
        raise ValueError(f"--tool-parser must be auto or one of {', '.join(PARSERS)}, not {tool_parser!r}")
    balancer = Balancer()
    app, live = generation_app(balancer, "Baton balancer"), LivePage(balancer, coordinator)
    add_api_routes(app, balancer, tool_parser)
    live.add_routes(app)
    gc.freeze()  # A full collection holds up every stream, so it should not look at what is here to stay.
    async with (
        grpc_listener(grpc, {"Rollout": RolloutService(balancer)}, balancer.can_serve) as grpc,
        http_listener(http, app) as http,
        tasks.background(live.sample_throughput()),
    ):
        announce("balancer", grpc=grpc, http=http)
        try:
            await balancer.follow(coordinator, addresses.advertised(grpc, advertise))
        finally:
            balancer.dispatcher.fail_all(BatonError("the balancer is shutting down", Code.UNREACHABLE))
