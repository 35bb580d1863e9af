"""Starts the services of a plan, watches them, and ends them.

Replicas and trainer ranks are placed by Ray. The coordinator, the balancer and the trainer's listener need no
GPU, and stay on the launcher's node.
"""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import replace

from baton.cluster import ResourcePool, WorkerGroup, connect
from baton.errors import BatonError
from baton.runtime import addresses, tasks
from baton.runtime.access import without_keys
from baton_launcher.deploy.lifetime import own_environment
from baton_launcher.deploy.placed_replica import PlacedReplica
from baton_launcher.deploy.readiness import show_progress, until_serving
from baton_launcher.deploy.run_files import Addresses, require_keys
from baton_launcher.deploy.supervisor import Supervisor, as_flags
from baton_launcher.deploy.workers import rank_environment, rollout_command, worker_environment
from baton_launcher.machine import preflight
from baton_launcher.planning.placement import replica_id
from baton_launcher.planning.plan import Plan
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import HelperModelConfig
from baton_trainer.rollouts.helper_models.pool import ModelPool
from baton_trainer.run.updates import Colocation
from baton_trainer.types import Backend

log = logging.getLogger(__name__)

_MAX_TOKENLESS_ENGINES = 3

Listeners = dict[str, str]  # A service's addresses, under "grpc" and "http".


@contextlib.asynccontextmanager
async def start(plan: Plan, advertise: str | None = None) -> AsyncIterator["Stack"]:
    """Yields the plan's services once they serve, and ends them afterwards. Peers dial the trainer at `advertise`."""
    for warning in {machine.warning for machine in plan.machines if machine.warning}:
        log.warning("%s", warning)
    fits = await tasks.in_daemon_thread(plan.check_memory)
    async with contextlib.AsyncExitStack() as exits:
        stack = Stack(plan, exits, fits)
        if plan.config.coordinator is None or plan.work.trainer:
            await stack.start_services(advertise)
        if plan.work.is_run:  # Helper models come last, so that the replicas and the trainer get whole nodes.
            await stack.start_models()
        yield stack


class Stack:
    """The running services of one plan. Each part that it starts puts its own end on `exits`."""

    addresses: Addresses  # A plan that only uses a running fleet has none.

    def __init__(self, plan: Plan, exits: contextlib.AsyncExitStack, fits: bool) -> None:
        self.backend: Backend | None = None
        self.colocation: Colocation | None = None
        self.models: dict[str, ModelPool] = {}
        self._plan = plan
        self._config = plan.config
        self._exits = exits
        self._fits = fits
        self._services: list[Supervisor] = []
        self._replicas: list[PlacedReplica] = []
        self._host = ""

    async def start_services(self, advertise: str | None) -> None:
        config = self._config
        placement = self._plan.placement
        preflight.check_configured_listeners(config.listen)
        self._join_ray()
        require_keys(config, self._host)
        self._exits.push_async_callback(self._stop)
        self._pool = await tasks.in_daemon_thread(lambda: ResourcePool(placement.nodes, gpus=placement.gpus))
        coordinator = {"grpc": config.coordinator} if config.coordinator else await self._start_coordinator()
        address = coordinator["grpc"]

        if placement.colocated or placement.shared:
            # The trainer starts after the replicas on shared GPUs, since vLLM measures free memory as it starts.
            balancer = await self._start_fleet(address)
            if placement.colocated:
                sleepers = [replica_id(index) for index in placement.sleepers]
                self.colocation = Colocation(address, sleepers if len(sleepers) < len(placement.replicas) else None)
                self._exits.callback(self.colocation.close)
                await self.colocation.to_trainer()
            trainer = await self._start_trainer(address, advertise)
        else:
            starts = [self._start_fleet(address), self._start_trainer(address, advertise)]
            balancer, trainer = await tasks.all_of(starts)

        self.addresses = Addresses(
            coordinator=address,
            coordinator_http=coordinator.get("http"),
            balancer_grpc=balancer.get("grpc"),
            balancer_http=balancer.get("http"),
            trainer=trainer.get("grpc"),
            trainer_http=trainer.get("http"),
        )

    async def start_models(self) -> None:
        """Starts helper models, such as reward models."""
        models = self._config.models
        pools = await tasks.all_of(self._start_model(name, model) for name, model in models.items())
        self.models = dict(zip(models, pools, strict=True))

    async def watch(self) -> None:
        """Raises when the coordinator, the balancer or the last replica is gone for good."""
        reported = 0
        while True:
            await asyncio.sleep(1)
            await self._log_restarts()
            failures = await self._replica_failures()
            fatal = self._service_failures() or (failures if len(failures) == len(self._replicas) else [])
            if fatal:
                raise BatonError(fatal[0])
            if len(failures) > reported:
                log.warning("going on without %d of the replicas: %s", len(failures), "; ".join(failures))
            reported = len(failures)

    async def _log_restarts(self) -> None:
        """Logs service restarts. In a training run, raises if an engine keeps dying before its first token."""
        of_replicas = await asyncio.gather(*(replica.restarts() for replica in self._replicas))
        of_services = [service.restarts() for service in self._services]
        for restart in itertools.chain(*of_replicas, *of_services):
            if self._plan.work.is_run and restart.tokenless_engines >= _MAX_TOKENLESS_ENGINES:
                raise BatonError(f"the engine keeps dying: {restart.message}")
            log.warning("%s", restart.message)

    def _join_ray(self) -> None:
        """Ray is joined lazily, because a run that uses only existing services needs no Ray workers."""
        if not self._host:
            machines = self._plan.machines
            if self._plan.left_to_others:  # Ray gives its workers the GPUs that it inherits.
                os.environ["CUDA_VISIBLE_DEVICES"] = machines[0].visible or ""
            local_gpus = machines[0].gpus if machines else None  # A cluster ignores this.
            self._host = self._exits.enter_context(connect(self._config.ray.address, local_gpus=local_gpus))

    async def _start_coordinator(self) -> Listeners:
        listen = self._config.listen
        http = listen.coordinator_http or addresses.join(self._host, 0)
        return await self._start_service("coordinator", listen.coordinator, f"--http={http}")

    async def _start_fleet(self, coordinator: str) -> Listeners:
        config = self._config
        placement = self._plan.placement
        if not placement.replicas:
            for service in self._services:
                service.restart_from_now_on()
            return {}
        http = config.listen.balancer_http or addresses.join(self._host, 0)
        arguments = (f"--coordinator={coordinator}", f"--http={http}", f"--tool-parser={config.tool_parser}")
        balancer = await self._start_service("balancer", config.listen.balancer_grpc, *arguments)
        env = worker_environment(self._plan)
        for index, places in enumerate(placement.replicas):
            command = [*rollout_command(self._plan, index), f"--coordinator={coordinator}"]
            pool = self._pool.part(places)
            self._replicas.append(PlacedReplica(replica_id(index), pool, command, env, config.run_dir / "logs"))
        count = len(self._replicas)
        async with show_progress(f"{count} replica{'s' if count > 1 else ''} (logs: {config.run_dir / 'logs'})"):
            await asyncio.gather(*(replica.start() for replica in self._replicas))
            await until_serving(balancer["grpc"], count, self._first_failure)
        for service in self._services:
            service.restart_from_now_on()
        await asyncio.gather(*(replica.restart_from_now_on() for replica in self._replicas))
        return balancer

    async def _start_service(self, role: str, grpc: str | None, *arguments: str) -> Listeners:
        supervisor = Supervisor()
        self._services.append(supervisor)
        command = [role, f"--grpc={grpc or addresses.join(self._host, 0)}", *arguments]
        command += as_flags(insecure=self._config.listen.insecure)
        supervisor.start(role, command, {}, self._config.run_dir / "logs")
        listeners = await tasks.in_daemon_thread(supervisor.listeners)
        return {kind: addresses.advertised(address, None) for kind, address in listeners.items()}

    async def _start_trainer(self, coordinator: str, advertise: str | None) -> Listeners:
        plan = self._plan
        if not plan.work.trainer:
            return {}
        # These imports load torch.distributed, which `baton up` without a trainer does not need.
        from baton_trainer.backend.ranks import RankBackend
        from baton_trainer.backend.role import on_ray
        from baton_trainer.backend.service.server import trainer_service

        pools = {role: self._pool.part(places) for role, places in plan.placement.roles.items()}
        of_workers = worker_environment(plan)

        def launch(role: str, spec: BackendSpec) -> WorkerGroup:
            # A run that claims this trainer brings its own settings, so the variables are chosen at each start.
            env = rank_environment(of_workers, plan.machines, spec.roles[role].cpu_offload)
            return on_ray(pools, coordinator, env)(role, spec)

        holds_whole_context = self._fits and self._config.has_episodes
        backend = RankBackend(replace(self._config.backend_spec(), holds_whole_context=holds_whole_context), launch)
        self.backend = backend
        listen = self._config.listen
        anywhere = addresses.join(self._host, 0)
        grpc = listen.trainer or anywhere
        http = listen.trainer_http or anywhere
        async with show_progress("the trainer"):
            service = trainer_service(backend, coordinator, grpc, http, advertise, plan.work.is_run, listen.insecure)
            return await self._exits.enter_async_context(service)

    async def _start_model(self, name: str, model: HelperModelConfig) -> ModelPool:
        self._join_ray()
        pool = await tasks.in_daemon_thread(lambda: ResourcePool([1] * model.replicas, gpus=model.gpu))
        pieces = pool.split(1)
        env = without_keys(own_environment()) | ({} if model.gpu else {"CUDA_VISIBLE_DEVICES": ""})

        def launch(index: int) -> WorkerGroup:
            worker = "baton_trainer.rollouts.helper_models.pool:ModelWorker"
            return WorkerGroup(pieces[index], worker, name=f"model {name}", distributed=False, env=env)

        replicas = ModelPool(name, model, launch)
        await replicas.ready()
        return replicas

    def _service_failures(self) -> list[str]:
        failures = [service.failure() for service in self._services]
        return [failure for failure in failures if failure]

    async def _replica_failures(self) -> list[str]:
        failures = await asyncio.gather(*(replica.failure() for replica in self._replicas))
        return [failure for failure in failures if failure]

    async def _first_failure(self) -> str | None:
        return next(iter(self._service_failures() or await self._replica_failures()), None)

    async def _stop(self) -> None:
        await asyncio.gather(*(replica.stop() for replica in self._replicas), return_exceptions=True)
        stops = [asyncio.to_thread(service.stop) for service in self._services]
        await asyncio.gather(*stops, return_exceptions=True)
