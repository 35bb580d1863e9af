"""A job's clients. It starts whatever the fleet at `coordinator` lacks; without one, everything."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from baton import BatonError, RolloutClient, TrainerClient, tasks
from baton.clients.coordinator import fleet_status
from baton.timeouts import timeouts
from baton_launcher import run_addresses
from baton_launcher.claim import claim
from baton_launcher.config import RunConfig
from baton_launcher.stack import stack
from baton_trainer.flows.pool import ModelPool

Watch = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Attached:
    rollouts: RolloutClient
    trainer: TrainerClient | None
    models: dict[str, ModelPool]
    watches: list[Watch]

    async def watching(self, work: Awaitable[None]) -> None:
        """Runs the work, and raises if a service is gone for good meanwhile."""
        await tasks.race(work, *(watch() for watch in self.watches))


@contextlib.asynccontextmanager
async def attach(config: RunConfig, trainer: bool) -> AsyncIterator[Attached]:
    async with stack(config) as services, contextlib.AsyncExitStack() as exits:
        if config.coordinator is None:
            addresses = await services.start(trainer)
            exits.enter_context(run_addresses.published(addresses, config.run_dir))
            balancers, trainers = [addresses.balancer_grpc or ""], [addresses.trainer or ""]
        else:
            balancers, trainers = await _registered(config.coordinator, trainer and config.trainer.ranks == 0)
            if trainer and not trainers:
                trainers = [(await services.start(trainer=True)).trainer or ""]
        models = await services.start_models()
        watches: list[Watch] = [services.watch, *(model.serve for model in models.values())]
        rollouts, client = await exits.enter_async_context(RolloutClient(balancers)), None
        if trainer:
            client = await exits.enter_async_context(TrainerClient(trainers[0]))
            watches.append(
                await exits.enter_async_context(
                    claim(trainers[0], config.service_spec(), config.run_dir / run_addresses.LOCK_NAME)
                )
            )
        yield Attached(rollouts, client, models, watches)


async def _registered(coordinator: str, needs_trainer: bool) -> tuple[list[str], list[str]]:
    """The fleet's balancers and trainers, once it has those that are needed."""
    problem = f"the coordinator at {coordinator} did not answer"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeouts().reconnect):
            while True:
                try:
                    fleet = await fleet_status(coordinator)
                    if fleet.balancers and (fleet.trainers or not needs_trainer):
                        return list(fleet.balancers), list(fleet.trainers)
                    lacking = "trainer, and trainer.ranks is 0" if fleet.balancers else "balancer"
                    problem = f"the fleet at {coordinator} has no {lacking}"
                except BatonError as error:
                    if not error.retryable:
                        raise
                    problem = str(error)
                await asyncio.sleep(timeouts().heartbeat_interval)
    raise BatonError(problem)
