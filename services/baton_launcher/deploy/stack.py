"""Starts a run's services, watches them, and ends them.

Replicas and trainer ranks are placed by Ray. The coordinator, the balancer and the trainer's listener need no
GPU, and stay on the launcher's node.
"""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence

from baton.cluster import ResourcePool, WorkerGroup, connect
from baton.cluster.pool import per_node
from baton.errors import BatonError
from baton.runtime import addresses, tasks
from baton.runtime.access import without_keys
from baton.runtime.allocator import rank_allocator_environment
from baton_launcher.config.run_config import RunConfig
from baton_launcher.deploy.lifetime import own_environment
from baton_launcher.deploy.placed_replica import PlacedReplica
from baton_launcher.deploy.readiness import show_progress, until_serving
from baton_launcher.deploy.run_files import Addresses, require_keys
from baton_launcher.deploy.supervisor import Supervisor, as_flags
from baton_launcher.machine import preflight
from baton_launcher.machine.hardware import FORWARDED, Machine
from baton_launcher.planning.placement import Placement, place
from baton_launcher.planning.plan import check_machines
from baton_rollout.config import LORA_RANKS
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import HelperModelConfig
from baton_trainer.rollouts.helper_models.pool import ModelPool
from baton_trainer.run.updates import Colocation
from baton_trainer.types import Backend

log = logging.getLogger(__name__)

_MAX_TOKENLESS_ENGINES = 3


class Stack:
    def __init__(self, config: RunConfig, longest_prompt: int, exits: contextlib.AsyncExitStack) -> None:
        self.backend: Backend | None = None
        self.colocation: Colocation | None = None
        self._config = config
        self._longest_prompt = longest_prompt
        self._exits = exits
        self._for_run = False
        self._services: list[Supervisor] = []
        self._replicas: list[PlacedReplica] = []
        self._host = ""

    async def start(self, trainer: bool, advertise: str | None = None, for_run: bool = False) -> Addresses:
        """Starts the services, or only a trainer if `coordinator` is set.

        `for_run` means that they serve only the run in this process.
        """
        config = self._config
        self._for_run = for_run
        preflight.check_configured_listeners(config.listen)
        if config.colocate and trainer and not for_run:
            raise ValueError("colocate: only `baton train` takes turns by itself; for your own loop, see `baton sleep`")
        self._join_ray()
        require_keys(config, self._host)
        self._exits.push_async_callback(self._stop)
        placement = place(config, per_node("GPU"), replicas=config.starts_replicas, trainer=trainer)
        self._pool = await tasks.in_daemon_thread(lambda: ResourcePool(placement.nodes, gpus=placement.gpus))
        machines = await read_machines(config, placement, self._pool)
        await tasks.in_daemon_thread(lambda: self._check(placement, machines))
        self._machines = machines
        self._env = worker_environment(config, placement, machines)
        bound = {"grpc": config.coordinator} if config.coordinator else await self._start_coordinator()
        coordinator = bound["grpc"]

        async def start_trainer() -> dict[str, str]:
            return await self._start_trainer(coordinator, placement, advertise, for_run) if trainer else {}

        if placement.colocated:
            balancer = await self._start_fleet(coordinator, placement)
            self.colocation = Colocation(coordinator)
            self._exits.callback(self.colocation.close)
            await self.colocation.to_trainer()
            own = await start_trainer()
        # The trainer starts after the replicas on shared GPUs, since vLLM measures free memory as it starts.
        elif placement.shared:
            balancer = await self._start_fleet(coordinator, placement)
            own = await start_trainer()
        else:
            balancer, own = await tasks.all_of([self._start_fleet(coordinator, placement), start_trainer()])
        return Addresses(
            coordinator, balancer.get("grpc"), balancer.get("http"), own.get("grpc"), bound.get("http"), own.get("http")
        )

    async def start_models(self) -> dict[str, ModelPool]:
        """Starts helper models, such as reward models. Call it after `start`, so that replicas get their GPUs first."""

        async def start_one(name: str, model: HelperModelConfig) -> ModelPool:
            self._join_ray()
            pool = await tasks.in_daemon_thread(lambda: ResourcePool([1] * model.replicas, gpus=model.gpu))
            env = without_keys(own_environment()) | ({} if model.gpu else {"CUDA_VISIBLE_DEVICES": ""})
            worker = "baton_trainer.rollouts.helper_models.pool:ModelWorker"
            pieces = pool.split(1)
            replicas = ModelPool(
                name,
                model,
                lambda at: WorkerGroup(pieces[at], worker, name=f"model {name}", distributed=False, env=env),
            )
            await replicas.ready()
            return replicas

        models = self._config.models
        return dict(zip(models, await tasks.all_of(start_one(*each) for each in models.items()), strict=True))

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
        for restart in itertools.chain(*of_replicas, *(each.restarts() for each in self._services)):
            if self._for_run and restart.tokenless_engines >= _MAX_TOKENLESS_ENGINES:
                raise BatonError(f"the engine keeps dying: {restart.message}")
            log.warning("%s", restart.message)

    def _check(self, placement: Placement, machines: Sequence[Machine]) -> None:
        warning = next((each.warning for each in machines if each.warning), None)
        if warning:
            log.warning("%s", warning)
        gpus = [count for count in per_node("GPU") if count]
        check_machines(self._config, placement, machines, gpus, self._longest_prompt)

    def _join_ray(self) -> None:
        """Ray is joined lazily, because a run that uses only existing services needs no Ray workers."""
        if not self._host:
            self._host = self._exits.enter_context(connect(self._config.ray.address, local_gpus=preflight.count_gpus()))

    async def _start_coordinator(self) -> dict[str, str]:
        listen = self._config.listen
        http = listen.coordinator_http or addresses.join(self._host, 0)
        return await self._start_service("coordinator", listen.coordinator, f"--http={http}")

    async def _start_fleet(self, coordinator: str, placement: Placement) -> dict[str, str]:
        config = self._config
        if not placement.replicas:
            for service in self._services:
                service.restart_from_now_on()
            return {}
        http = config.listen.balancer_http or addresses.join(self._host, 0)
        arguments = (f"--coordinator={coordinator}", f"--http={http}", f"--tool-parser={config.tool_parser}")
        balancer = await self._start_service("balancer", config.listen.balancer_grpc, *arguments)
        command = [*rollout_command(config, placement), f"--coordinator={coordinator}"]
        self._replicas = [
            PlacedReplica(f"r{index}", self._pool.part(places), command, self._env, config.run_dir / "logs")
            for index, places in enumerate(placement.replicas)
        ]
        count = len(self._replicas)
        async with show_progress(f"{count} replica{'s' if count > 1 else ''} (logs: {config.run_dir / 'logs'})"):
            await asyncio.gather(*(replica.start() for replica in self._replicas))
            await until_serving(balancer["grpc"], count, self._first_failure)
        for service in self._services:
            service.restart_from_now_on()
        await asyncio.gather(*(replica.restart_from_now_on() for replica in self._replicas))
        return balancer

    async def _start_service(self, role: str, grpc: str | None, *arguments: str) -> dict[str, str]:
        supervisor = Supervisor()
        self._services.append(supervisor)
        command = [role, f"--grpc={grpc or addresses.join(self._host, 0)}", *arguments]
        command += as_flags(insecure=self._config.listen.insecure)
        supervisor.start(role, command, {}, self._config.run_dir / "logs")
        listeners = await tasks.in_daemon_thread(supervisor.listeners)
        return {kind: addresses.advertised(address, None) for kind, address in listeners.items()}

    async def _start_trainer(
        self, coordinator: str, placement: Placement, advertise: str | None, claimed: bool
    ) -> dict[str, str]:
        # These imports load torch.distributed, which `baton up` without a trainer does not need.
        from baton_trainer.backend.ranks import RankBackend
        from baton_trainer.backend.role import on_ray
        from baton_trainer.backend.service.server import trainer_service

        pools = {role: self._pool.part(places) for role, places in placement.roles.items()}

        def launch(role: str, spec: BackendSpec) -> WorkerGroup:
            # A run that claims this trainer brings its own settings, so the variables are chosen at each start.
            env = rank_environment(self._env, self._machines, spec.roles[role].cpu_offload)
            return on_ray(pools, coordinator, env)(role, spec)

        self.backend = backend = RankBackend(self._config.backend_spec(), launch)
        listen = self._config.listen
        anywhere = addresses.join(self._host, 0)
        grpc = listen.trainer or anywhere
        http = listen.trainer_http or anywhere
        async with show_progress("the trainer"):
            service = trainer_service(backend, coordinator, grpc, http, advertise, claimed, listen.insecure)
            return await self._exits.enter_async_context(service)

    def _service_failures(self) -> list[str]:
        return [failure for each in self._services if (failure := each.failure())]

    async def _replica_failures(self) -> list[str]:
        return [failure for failure in await asyncio.gather(*(each.failure() for each in self._replicas)) if failure]

    async def _first_failure(self) -> str | None:
        return next(iter(self._service_failures() or await self._replica_failures()), None)

    async def _stop(self) -> None:
        await asyncio.gather(*(replica.stop() for replica in self._replicas), return_exceptions=True)
        await asyncio.gather(*(asyncio.to_thread(each.stop) for each in self._services), return_exceptions=True)


@contextlib.asynccontextmanager
async def stack(config: RunConfig, longest_prompt: int = 0) -> AsyncIterator[Stack]:
    async with contextlib.AsyncExitStack() as exits:
        yield Stack(config, longest_prompt, exits)


def rollout_command(config: RunConfig, placement: Placement) -> list[str]:
    rollout = config.rollout
    budget = {"gpu_memory_utilization": placement.vllm_budget} if placement.vllm_budget else {}
    changes: dict[str, object] = {"vllm": budget | rollout.vllm, "image_options": config.image_options}
    if placement.colocated and "sleep_mode" not in rollout.model_fields_set:
        changes["sleep_mode"] = True
    if "lora_rank" not in rollout.model_fields_set:
        changes["lora_rank"] = min(config.trainer.lora.rank, LORA_RANKS[-1])
    replica = rollout.model_copy(update=changes)
    revision = config.backend_spec().source_of("policy").revision
    if config.revision is None and "revision" in rollout.vllm:  # The flag would override that option.
        revision = None
    flags = as_flags(model=config.model, revision=revision, trust_remote_code=config.trust_remote_code)
    return ["rollout", *flags, *as_flags(insecure=config.listen.insecure), replica.as_flag()]


async def read_machines(config: RunConfig, placement: Placement, pool: ResourcePool) -> list[Machine]:
    """Returns the hardware of each Ray placement group's node. Several groups may share a node."""
    if config.ray.address is None:
        return [Machine.read()]
    firsts = [0, *itertools.accumulate(placement.nodes)][:-1]
    with WorkerGroup(pool.part(firsts), Machine, name="the check of a node", distributed=False) as group:
        await group.ready
        return await group.on_all("read")


def worker_environment(config: RunConfig, placement: Placement, machines: Sequence[Machine]) -> dict[str, str]:
    """Returns the launcher's variables to forward to Ray workers, except those that a node sets itself."""
    of_nodes = {name for each in machines for name in each.variables}
    env = {name: value for name, value in os.environ.items() if name.startswith(FORWARDED) and name not in of_nodes}
    return env | own_environment() | {"OMP_NUM_THREADS": _threads(config, placement)}


def rank_environment(env: Mapping[str, str], machines: Sequence[Machine], cpu_offload: bool) -> dict[str, str]:
    """Returns `env`, the variables of all workers, with those that only the trainer's ranks get."""
    already_set = set(env).union(*(machine.variables for machine in machines))
    return {**env, **rank_allocator_environment(already_set, cpu_offload)}


def _threads(config: RunConfig, placement: Placement) -> str:
    """Returns OMP_NUM_THREADS. Ray's default of 1 would slow an offloaded optimizer."""
    if config.ray.address is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return os.environ.get("OMP_NUM_THREADS", str(max(cores // placement.processes, 1)))
    cpus = per_node("CPU")
    per_gpu = [cores / gpus for cores, gpus in zip(cpus, per_node("GPU"), strict=False) if gpus]
    threads = min(per_gpu) if per_gpu else min(sum(cpus) / placement.processes, max(cpus))
    return str(max(int(threads), 1))
