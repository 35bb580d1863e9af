"""Decides what a command starts, and where. A dry run prints the plan, and `deploy.stack.start` carries it out.

Planning asks nothing of this machine or of Ray, so it works for machines that are only described.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from baton.weights.transports import needs_gpu
from baton_launcher.config.run_config import RunConfig
from baton_launcher.machine.hardware import Machine
from baton_launcher.planning.choice import choose
from baton_launcher.planning.fit import Fit, Hardware
from baton_launcher.planning.layouts import GpuLayout, OpenKeys
from baton_launcher.planning.lora import why_experts_stay_frozen, with_lora_targets
from baton_launcher.planning.placement import Placement, place
from baton_launcher.planning.remedies import Remedies, Remedy, as_arguments
from baton_launcher.planning.workload import Workload
from baton_rollout.config import LORA_RANKS, NO_SPECULATION_ON_CPU, ReplicaConfig
from baton_rollout.engines import engine_for, vllm_routes
from baton_rollout.engines.vllm_kept_sets import why_no_kept_sets
from baton_rollout.memory import DEFAULT_SHARE
from baton_trainer.config import EXPERTS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """What to start on which GPUs, and with which settings. It holds no key and no address."""

    config: RunConfig  # With the layout and LoRA's layers filled in.
    machines: tuple[Machine, ...]  # Empty if they are unknown, or if nothing is placed on them.
    work: Workload
    placement: Placement
    replica: ReplicaConfig  # The `rollout` section, with the defaults that follow from the run for every replica.
    engine: str | None  # None without replicas, or if the machines are unknown.
    threads: int  # For each rank, and each replica that has no GPU.
    asked: RunConfig  # As the user gave it.
    open_keys: OpenKeys  # Those of the layout that were chosen.
    left_to_others: tuple[int, ...]  # The visible GPUs that other programs use. `machines` does not count them.
    why_frozen_experts: str | None = None  # Why LoRA leaves out the experts by default, should the model have any.

    @property
    def hardware(self) -> Hardware | None:
        return Hardware.of(self.machines)

    def replica_at(self, index: int) -> ReplicaConfig:
        """Returns one replica's settings. One on the trainer's GPUs has other defaults."""
        budget = self.placement.vllm_budget_of(index)
        share = {"gpu_memory_utilization": budget} if budget else {}
        changes: dict[str, object] = {"vllm": share | self.replica.vllm}
        if index in self.placement.sleepers and "sleep_mode" not in self.replica.model_fields_set:
            changes["sleep_mode"] = True
        return self.replica.model_copy(update=changes)

    def describe(self) -> Iterator[str]:
        config = self.config
        if config.coordinator is not None:
            yield f"fleet: {config.coordinator}"
        if self.machines and self.work.needs_machines:
            yield f"placement: {'; '.join(self.placement.describe())}"
        elif config.ray.address is not None and self.work.needs_machines:
            yield f"placement: by the Ray cluster at {config.ray.address}"
        if self.engine is not None:
            yield f"engine: {self.engine}{self._describe_share()}"

    def _describe_share(self) -> str:
        chosen = self.replica.vllm.get("gpu_memory_utilization")
        share = chosen or self.placement.vllm_budget
        if self.engine != "vllm" or not share:
            return ""
        if chosen or len(self.placement.sharers) == len(self.placement.replicas):
            return f", with {share:.0%} of a GPU"
        return f", with {share:.0%} of a GPU that the trainer uses too, and {DEFAULT_SHARE:.0%} of any other"

    def describe_memory(self) -> Iterator[str]:
        """Yields the estimate and its verdict. Raises ValueError, after the estimate, if the run does not fit."""
        if not self.work.needs_machines:
            return
        hardware = self.hardware
        fit = Fit(self.config, self.work, hardware)
        yield from fit.describe()
        if hardware is None:
            yield "to see whether that fits a machine, add --gpus N --gpu-memory GB"
        elif fit.shortages:
            remedies = list(self._remedies(hardware))
            if remedies:
                yield "what would fit:"
            yield from (f"  {remedy}" for remedy in remedies)
            raise ValueError(_explained(fit, hardware, next(iter(remedies), None)))
        else:
            yield f"it fits {hardware}"

    def check_memory(self) -> bool:
        """Returns whether the plan fits. It raises ValueError for a certain shortage, and warns of an estimated one."""
        hardware = self.hardware
        if hardware is None or not self.work.needs_machines:
            return True
        fit = Fit(self.config, self.work, hardware)
        shortages = fit.shortages
        if not shortages:
            return True
        explanation = _explained(fit, hardware, next(iter(self._remedies(hardware)), None))
        if any(shortage.is_certain for shortage in shortages):
            raise ValueError(explanation)
        log.warning("with samples of full length, %s", explanation)
        return False

    def _remedies(self, hardware: Hardware) -> Remedies:
        config = with_lora_targets(self.asked, leave_out_experts=self.why_frozen_experts is not None)
        return Remedies(config, self.work, hardware, self.open_keys)


def _explained(fit: Fit, hardware: Hardware, remedy: Remedy | None) -> str:
    problem = f"this does not fit {hardware}: {'; '.join(shortage.finding for shortage in fit.shortages)}"
    if remedy is None:
        return f"{problem}. No setting helps enough; take more GPUs or a smaller model"
    return f"{problem}. It would with {as_arguments(remedy.settings)}"


def plan(config: RunConfig, machines: Sequence[Machine], work: Workload | None = None) -> Plan:
    """Plans `work`, by default a training run. Raises ValueError if these machines cannot run it.

    A lack of memory is left to the plan's methods, so that a dry run can show the estimate first.
    """
    asked = config
    work = work or Workload.of(config)
    if config.colocate and work.trainer and not work.is_run:
        raise ValueError("colocate: only `baton train` takes turns by itself; for your own loop, see `baton sleep`")

    open_keys = OpenKeys()
    left_to_others: tuple[int, ...] = ()
    if work.trains and config.ray.address is None and Hardware.of(machines):
        open_keys = OpenKeys.unset_in(config, work)
    if open_keys.has_a_count:
        [machine] = machines
        left_to_others = machine.busy_gpus
        machines = [machine.without_busy_gpus()]
        config = _chosen_layout(config, machine, work, open_keys).applied_to(config)
    try:
        config.trainer.require_divisible()
    except ValueError as error:
        raise ValueError(f"trainer: {error}") from None

    placement = place(config, [machine.gpus for machine in machines], work.replicas, work.trainer)
    engine = None
    if machines:
        _check_machines(config, machines, placement)
        _check_transport(config, placement)
        if work.replicas:
            engine = _engine(config, machines, placement.gpus)
    if engine == "vllm" and work.trainer and work.is_run:
        _check_sampling_on_vllm(config)
    why_frozen = why_experts_stay_frozen(config, engine, on_gpu=engine is None or bool(placement.gpus))
    config = with_lora_targets(config, leave_out_experts=why_frozen is not None)
    return Plan(
        config=config,
        machines=tuple(machines),
        work=work,
        placement=placement,
        replica=_replica_settings(config, work),
        engine=engine,
        threads=_threads(config, machines, placement),
        asked=asked,
        open_keys=open_keys,
        left_to_others=left_to_others,
        why_frozen_experts=why_frozen,
    )


def _chosen_layout(config: RunConfig, machine: Machine, work: Workload, keys: OpenKeys) -> GpuLayout:
    """If no layout can be placed, returns the config's own, whose error then says what is missing."""
    idle = machine.without_busy_gpus()
    hardware = Hardware.of([idle])
    chosen = None
    if hardware is not None:
        engine = _engine(config, [idle], on_gpu=True) if work.replicas else None
        why_frozen = why_experts_stay_frozen(config, engine, on_gpu=True)
        chosen = choose(with_lora_targets(config, leave_out_experts=why_frozen is not None), work, hardware, keys)
    if chosen is None and machine.busy_gpus:
        raise ValueError(
            f"other programs use {len(machine.busy_gpus)} of the {machine.gpus} visible GPUs, and too few are idle; "
            "to use them all the same, set both rollout.replicas and trainer.ranks"
        )
    return chosen.layout if chosen else GpuLayout.of(config)


def _check_machines(config: RunConfig, machines: Sequence[Machine], placement: Placement) -> None:
    wants_vllm = bool(placement.replicas) and config.rollout.engine != "transformers"
    has_several_gpus = placement.gpus and sum(placement.nodes) > 1
    has_wide_replica = any(len(places) > 1 for places in placement.replicas)
    for machine in machines:
        try:
            machine.check(wants_vllm)
            if has_several_gpus or has_wide_replica:
                machine.check_shared_memory()
        except ValueError as error:
            raise ValueError(f"node {machine.name}: {error}" if config.ray.address else str(error)) from None


def _check_transport(config: RunConfig, placement: Placement) -> None:
    transport = config.update.transport
    if not (needs_gpu(transport) and placement.roles):
        return
    if not placement.gpus:
        raise ValueError(f"update.transport is {transport}, but there is no GPU; use auto")
    if placement.shared:
        raise ValueError(
            f"update.transport is {transport}, but the trainer shares a GPU with a replica, and each end needs "
            "its own; use auto, or lower rollout.replicas or trainer.ranks"
        )


def _engine(config: RunConfig, machines: Sequence[Machine], on_gpu: bool) -> str:
    """Each replica chooses its engine on its own node, so nodes that differ give both names."""
    hosts = [machine for machine in machines if machine.gpus] or machines
    engines = {engine_for(config.rollout, host.why_no_vllm, host.why_no_fp8) for host in hosts}
    if "vllm" in engines and config.rollout.speculates and not on_gpu:
        raise ValueError(f"rollout.vllm: {NO_SPECULATION_ON_CPU}")
    return " and ".join(sorted(engines))


def _check_sampling_on_vllm(config: RunConfig) -> None:
    """A replica would refuse the first request, after the model has loaded."""
    sampling = config.sampling
    if sampling.top_p < 1 or sampling.top_k > 0:
        reason = why_no_kept_sets(sampling.top_k)
        if reason:
            raise ValueError(f"sampling.{reason}")


def _replica_settings(config: RunConfig, work: Workload) -> ReplicaConfig:
    rollout = config.rollout
    routes = {vllm_routes.OPTION: False} if config.trainer.routing_replay is False else {}
    changes: dict[str, object] = {"vllm": routes | rollout.vllm, "image_options": config.image_options}
    if "lora_rank" not in rollout.model_fields_set:
        changes["lora_rank"] = min(config.trainer.lora.rank, LORA_RANKS[-1])
    if "lora_experts" not in rollout.model_fields_set and config.trainer.lora.rank and work.is_run:
        changes["lora_experts"] = config.trainer.lora.adapts(EXPERTS)
    return rollout.model_copy(update=changes)


def _threads(config: RunConfig, machines: Sequence[Machine], placement: Placement) -> int:
    """Ray's default of one thread would slow an offloaded optimizer."""
    if not (machines and placement.processes):
        return 1
    cpus = [machine.cpus for machine in machines]
    if placement.gpus and config.ray.address is not None:  # Other jobs may have the rest of a cluster's node.
        share = min(machine.cpus / machine.gpus for machine in machines if machine.gpus)
    else:
        share = min(sum(cpus) / placement.processes, max(cpus))
    return max(int(share), 1)
