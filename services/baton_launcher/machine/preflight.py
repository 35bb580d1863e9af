"""Checks that run before anything loads. Each raises a ValueError that says how to fix the problem."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from baton.runtime import access, addresses
from baton.runtime.access import Keys, Scope
from baton.types import GB, ModelSource
from baton.weights.transports import needs_gpu
from baton_launcher.machine.hardware import Machine

if TYPE_CHECKING:
    from baton_launcher.config.run_config import ListenConfig, RunConfig
    from baton_launcher.planning.placement import Placement
    from baton_rollout.config import ReplicaConfig

log = logging.getLogger(__name__)


def check_listeners(listeners: list[tuple[str, set[Scope]]], insecure: bool) -> None:
    """All addresses are bound at once, so that two listeners on the same port are detected."""
    keys = Keys.from_environment()
    access.server_files()
    access.channel_credentials()
    for address, scopes in listeners:
        keys.require_for(address, scopes, insecure)
    with contextlib.ExitStack() as bound:
        for address, _ in listeners:
            bound.enter_context(addresses.listen(address))


def check_configured_listeners(listen: "ListenConfig") -> None:
    chosen = {name: address for name, address in listen.model_dump(exclude={"insecure"}).items() if address}
    scopes = {name: Scope.GENERATION if name.startswith("balancer") else Scope.CONTROL for name in chosen}
    check_listeners([(address, {scopes[name]}) for name, address in chosen.items()], listen.insecure)


def listed_gpus() -> list[str] | None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return None
    gpus = [each.strip() for each in listed.split(",") if each.strip()]
    twice = [gpu for gpu, count in Counter(gpus).items() if count > 1]
    if twice:
        raise ValueError(
            f"CUDA_VISIBLE_DEVICES names GPU {twice[0]} twice, and NCCL cannot have two ranks on one GPU; "
            "name each once, and lower the number of ranks to match"
        )
    return gpus


def count_gpus() -> int:
    listed_gpus()  # This call rejects a GPU that is listed twice.
    import torch

    return torch.cuda.device_count()


def check_replica(source: ModelSource, replica: "ReplicaConfig", machine: Machine) -> None:
    """Fails early if the KV cache cannot hold one full context, which vLLM reports only after loading the model."""
    from baton.model import pretrained
    from baton_rollout.memory import DEFAULT_SHARE, ReplicaMemory
    from baton_rollout.served_model import served_length

    machine.check(wants_vllm := replica.engine != "transformers")
    if replica.gpus > 1:
        machine.check_shared_memory()
    if machine.warning:
        log.warning("%s", machine.warning)
    if not (machine.gpu_memory and machine.has_vllm and wants_vllm):
        return
    config = pretrained.load_config(replica.model_source(source))
    memory = ReplicaMemory.of(config, replica)
    context = served_length(source.name, config, replica)
    share = replica.vllm.get("gpu_memory_utilization") or DEFAULT_SHARE
    if memory.minimum(context) > share * machine.gpu_memory and not memory.is_manual:
        raise ValueError(
            f"vLLM gets {share * machine.gpu_memory / GB:.1f} GB of a GPU, but the weights take "
            f"{memory.weights / GB:.1f} and the KV cache for one context of {context} tokens "
            f"{memory.cache_for(context) / GB:.1f}; lower --max-model-len, or raise --tensor-parallel-size or "
            "--vllm gpu_memory_utilization"
        )


def check_replicas(count: int, gpus_each: int, gpus: int) -> None:
    if 0 < gpus < count * gpus_each:
        raise ValueError(
            f"{count} x {gpus_each} GPUs are needed, but {gpus} are visible; "
            "lower --replicas or --tensor-parallel-size, or name more in CUDA_VISIBLE_DEVICES"
        )


def _refuse_speculation(replica: "ReplicaConfig", machines: Sequence[Machine]) -> None:
    """Raises if replicas that have no GPU would run on vLLM."""
    from baton_rollout.config import NO_SPECULATION_ON_CPU

    if replica.engine == "vllm" or (replica.engine == "auto" and any(machine.has_vllm for machine in machines)):
        raise ValueError(f"rollout.vllm: {NO_SPECULATION_ON_CPU}")


def check_placement(config: "RunConfig", placement: "Placement", machines: Sequence[Machine]) -> None:
    several_gpus = placement.gpus and sum(placement.nodes) > 1
    for machine in machines:
        try:
            machine.check(wants_vllm=bool(placement.replicas) and config.rollout.engine != "transformers")
            if several_gpus or any(len(each) > 1 for each in placement.replicas):
                machine.check_shared_memory()
        except ValueError as error:
            raise ValueError(f"node {machine.name}: {error}" if config.ray.address else str(error)) from None
    if config.rollout.speculates and placement.replicas and not placement.gpus:
        _refuse_speculation(config.rollout, machines)
    transport = config.update.transport
    if needs_gpu(transport) and placement.roles:
        if not placement.gpus:
            raise ValueError(f"update.transport is {transport}, but there is no GPU; use auto")
        if placement.shared:
            raise ValueError(
                f"update.transport is {transport}, but the trainer shares a GPU with a replica, and each end needs "
                "its own; use auto, or lower rollout.replicas or trainer.ranks"
            )
