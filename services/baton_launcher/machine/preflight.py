"""Checks that run before anything loads. Each raises a ValueError that says how to fix the problem."""

import contextlib
import logging
from typing import TYPE_CHECKING

from baton.runtime import access, addresses
from baton.runtime.access import Keys, Scope
from baton.types import GB, ModelSource
from baton_launcher.machine.hardware import Machine

if TYPE_CHECKING:
    from baton_launcher.config.run_config import ListenConfig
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


def check_replica(source: ModelSource, replica: "ReplicaConfig", machine: Machine) -> None:
    """Fails early if the KV cache cannot hold one full context, which vLLM reports only after loading the model."""
    from baton.model import pretrained
    from baton_rollout.memory import DEFAULT_SHARE, ReplicaMemory, ServedSizes
    from baton_rollout.served_model import served_length

    wants_vllm = replica.engine != "transformers"
    machine.check(wants_vllm)
    if replica.gpus > 1:
        machine.check_shared_memory()
    if machine.warning:
        log.warning("%s", machine.warning)
    if not (machine.gpu_memory and machine.has_vllm and wants_vllm):
        return
    config = pretrained.load_config(replica.model_source(source))
    memory = ReplicaMemory.of(ServedSizes.of(config), replica)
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
