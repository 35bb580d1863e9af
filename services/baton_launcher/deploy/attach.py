"""Connects `baton train` or `eval` to its services, and starts those that are not running yet."""

import contextlib
import shlex
from collections.abc import AsyncIterator

from baton import BatonError, RolloutClient
from baton.clients.coordinator import ReplicaControl, fleet_status
from baton.errors import Code
from baton.runtime import access, tasks
from baton.runtime.limits import timeouts
from baton_launcher.config.run_config import RunConfig
from baton_launcher.deploy import run_files
from baton_launcher.deploy.stack import start
from baton_launcher.machine.survey import read_machines
from baton_launcher.planning.plan import Plan, plan
from baton_launcher.planning.workload import Workload
from baton_trainer.backend.service.remote import RemoteBackend
from baton_trainer.train import Fleet, Watch
from baton_trainer.types import Backend


async def plan_here(config: RunConfig, longest_prompt: int, trainer: bool, is_run: bool = True) -> Plan:
    """Plans for this machine, or for the cluster at `ray.address`."""
    work = Workload.of(config, longest_prompt, trainer, is_run)
    machines = await read_machines(config.ray.address) if work.needs_machines else []
    return plan(config, machines, work)


async def needs_own_trainer(config: RunConfig) -> bool:
    """Whether a training run must start a trainer, because it joins no fleet that has one."""
    if config.coordinator is None:
        return True
    _, trainers = await _registered(config.coordinator, needs_trainer=config.trainer.ranks == 0)
    return not trainers


async def adapt_to_fleet(config: RunConfig) -> None:
    """Changes `config` in place, if the run joins a fleet in which a replica quantizes."""
    coordinator = config.coordinator
    if coordinator is None or not config.generates:
        return
    fleet = await tasks.retried(lambda: fleet_status(coordinator), timeouts().reconnect)
    for replica in fleet.replicas:
        if replica.quantization:
            config.expect_quantized_rollouts(replica.quantization)


@contextlib.asynccontextmanager
async def attach(planned: Plan, trains: bool) -> AsyncIterator[Fleet]:
    """If the run `trains` and the plan starts no trainer, the fleet's own is claimed."""
    config = planned.config
    claims_trainer = trains and not planned.work.trainer
    balancers: list[str] = []
    trainers: list[str] = []
    if config.coordinator is not None:
        balancers, trainers = await _registered(config.coordinator, claims_trainer)

    async with start(planned) as services, contextlib.AsyncExitStack() as exits:
        coordinator = config.coordinator or services.addresses.coordinator
        if config.coordinator is None:
            exits.enter_context(run_files.published(services.addresses, config.run_dir))
            if services.addresses.balancer_grpc:
                balancers = [services.addresses.balancer_grpc]
            if trains and services.addresses.balancer_http:
                scheme = "https" if access.server_files() else "http"
                print(f"the live page: {scheme}://{services.addresses.balancer_http}/", flush=True)
        if trains:
            print(f"to follow the run: baton view {shlex.quote(str(config.run_dir))}", flush=True)
        watches: list[Watch] = [services.watch, *(model.serve for model in services.models.values())]
        backend: Backend | None = services.backend
        if claims_trainer:
            remote = await exits.enter_async_context(contextlib.aclosing(RemoteBackend(trainers[0])))
            lock = config.run_dir / run_files.LOCK_NAME
            watches.append(await exits.enter_async_context(remote.claimed(config.backend_spec(), lock)))
            backend = remote
        client = await exits.enter_async_context(RolloutClient(balancers)) if config.generates else None
        yield Fleet(client, backend, services.models, watches, services.colocation, ReplicaControl(coordinator))


async def _registered(coordinator: str, needs_trainer: bool) -> tuple[list[str], list[str]]:
    async def ask() -> tuple[list[str], list[str]]:
        fleet = await fleet_status(coordinator)
        if not fleet.balancers or (needs_trainer and not fleet.trainers):
            lacking = "trainer, and trainer.ranks is 0" if fleet.balancers else "balancer"
            raise BatonError(f"the fleet at {coordinator} has no {lacking}", Code.UNREACHABLE)
        return list(fleet.balancers), list(fleet.trainers)

    return await tasks.retried(ask, timeouts().reconnect)
