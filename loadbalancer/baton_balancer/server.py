"""The balancer as a service."""

from baton import addresses
from baton.errors import BatonError, Code
from baton.serving.announce import announce
from baton.serving.front import RolloutService
from baton.serving.http import create_app
from baton.serving.listeners import grpc_listener, http_listener
from baton_balancer.balancer import Balancer


async def serve(coordinator: str, grpc: str, http: str, advertise: str | None) -> None:
    """Serves until cancelled."""
    addresses.split(coordinator)
    balancer = Balancer()
    async with (
        grpc_listener(grpc, {"Rollout": RolloutService(balancer)}, balancer.can_serve) as grpc,
        http_listener(http, create_app(balancer, "Baton balancer")) as http,
    ):
        announce("balancer", grpc=grpc, http=http)
        try:
            await balancer.follow(coordinator, addresses.advertised(grpc, advertise))
        finally:
            balancer.dispatcher.fail_all(BatonError("the balancer is shutting down", Code.UNREACHABLE))
