"""A backend's ranks and listeners, for as long as an `async with` block."""

import contextlib
from collections.abc import AsyncIterator

from baton import addresses, tasks
from baton.serving.http import service_app
from baton.serving.listeners import grpc_listener, http_listener
from baton_trainer.backend.ranks import RankBackend
from baton_trainer.backend.service.server import TrainerService


@contextlib.asynccontextmanager
async def trainer_service(
    backend: RankBackend, coordinator: str, grpc: str, http: str, advertise: str | None = None, claimed: bool = False
) -> AsyncIterator[dict[str, str]]:
    """Loads the models and serves. Yields the addresses to dial."""
    with contextlib.closing(backend):
        await backend.start()
        service = TrainerService(backend, claimed)
        app = service_app("Baton trainer", service.gauges)
        async with grpc_listener(grpc, {"Trainer": service}) as grpc, http_listener(http, app) as http:
            address = addresses.advertised(grpc, advertise)
            async with tasks.background(service.republish_when_needed(coordinator, address)):
                yield {"grpc": address, "http": addresses.advertised(http, advertise)}
