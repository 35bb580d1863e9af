"""Connects `baton train` or `eval` to its services, and starts those that are not running yet."""

import contextlib
from collections.abc import AsyncIterator

from baton import BatonError, RolloutClient
from baton.clients.coordinator import ReplicaControl, fleet_status
from baton.errors import Code
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_launcher.config.run_config import RunConfig
from baton_launcher.deploy import run_files
from baton_launcher.deploy.stack import stack
from baton_trainer.backend.service.remote import RemoteBackend
from baton_trainer.train import Fleet, Watch
from baton_trainer.types import Backend


@contextlib.asynccontextmanager
async def attach(config: RunConfig, trainer: bool, longest_prompt: int) -> AsyncIterator[Fleet]:
    async with stack(config, longest_prompt) as services, contextlib.AsyncExitStack() as exits:
        trainers: list[str] = []
        if config.coordinator is None:
            addresses = await services.start(trainer, for_run=True)
            exits.enter_context(run_files.published(addresses, config.run_dir))
            coordinator = addresses.coordinator
            balancers = [addresses.balancer_grpc] if addresses.balancer_grpc else []
        else:
            coordinator = config.coordinator
            balancers, trainers = await _registered(config.coordinator, trainer and config.trainer.ranks == 0)
            if trainer and not trainers:
                await services.start(trainer=True, for_run=True)
        models = await services.start_models()
        watches: list[Watch] = [services.watch, *(model.serve for model in models.values())]
        backend: Backend | None = services.backend
        if trainer and trainers:
            backend = remote = await exits.enter_async_context(contextlib.aclosing(RemoteBackend(trainers[0])))
            lock = config.run_dir / run_files.LOCK_NAME
            watches.append(await exits.enter_async_context(remote.claimed(config.backend_spec(), lock)))
        client = await exits.enter_async_context(RolloutClient(balancers)) if config.generates else None
        yield Fleet(client, backend, models, watches, services.colocation, ReplicaControl(coordinator))


async def _registered(coordinator: str, needs_trainer: bool) -> tuple[list[str], list[str]]:
    async def ask() -> tuple[list[str], list[str]]:
        fleet = await fleet_status(coordinator)
        if not fleet.balancers or (needs_trainer and not fleet.trainers):
            lacking = "trainer, and trainer.ranks is 0" if fleet.balancers else "balancer"
            raise BatonError(f"the fleet at {coordinator} has no {lacking}", Code.UNREACHABLE)
        return list(fleet.balancers), list(fleet.trainers)

    return await tasks.retried(ask, timeouts().reconnect)
