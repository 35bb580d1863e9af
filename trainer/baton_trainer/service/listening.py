"""The trainer's ranks and listeners, for as long as an `async with` block."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from baton import addresses, tasks
from baton.serving.http import service_app
from baton.serving.listeners import grpc_listener, http_listener
from baton_trainer.service.roles import Roles
from baton_trainer.service.server import TrainerService


@contextlib.asynccontextmanager
async def trainer_service(
    roles: Roles, coordinator: str, grpc: str, http: str, advertise: str | None
) -> AsyncIterator[dict[str, str]]:
    """Loads the model and serves. Yields the addresses to dial."""
    starting = asyncio.create_task(roles.start())
    try:
        service = await asyncio.to_thread(TrainerService, roles)
        await starting
        app = service_app("Baton trainer", service.gauges)
        async with grpc_listener(grpc, {"Trainer": service}) as grpc, http_listener(http, app) as http:
            address = addresses.advertised(grpc, advertise)
            async with tasks.background(service.republish_when_needed(coordinator, address)):
                yield {"grpc": address, "http": addresses.advertised(http, advertise)}
    finally:
        await tasks.cancel(starting)
        roles.kill()
