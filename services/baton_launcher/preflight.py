"""What can be known to fail before anything loads. Each check raises ValueError, with the fix."""

import contextlib
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from baton import addresses, tls
from baton.access import Keys, Scope
from baton_launcher.machine import Machine

if TYPE_CHECKING:
    from baton_launcher.config import ListenConfig, RunConfig
    from baton_launcher.placement import Placement
    from baton_rollout.config import ReplicaConfig

SHARED_MEMORY = Path("/dev/shm")
# NCCL's buffers and vLLM's queues between workers live there. Docker's default is 64 MB.
SHARED_MEMORY_NEEDED = 1 << 30


def check_listeners(listeners: list[tuple[str, set[Scope]]], insecure: bool) -> None:
    """Each address with what it would offer. All are bound at once, so two on one port are found too."""
    keys = Keys.from_environment()
    tls.server_files()
    tls.channel_credentials()
    for address, scopes in listeners:
        keys.require_for(address, scopes, insecure)
    with contextlib.ExitStack() as bound:
        for address, _ in listeners:
            bound.enter_context(addresses.listen(address))


def check_configured_listeners(listen: "ListenConfig") -> None:
    chosen = {name: address for name, address in listen.model_dump(exclude={"insecure"}).items() if address}
    scopes = {name: Scope.GENERATION if name.startswith("balancer") else Scope.CONTROL for name in chosen}
    check_listeners([(address, {scopes[name]}) for name, address in chosen.items()], listen.insecure)


def free_shared_memory() -> int | None:
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else None


def check_shared_memory() -> None:
    free = free_shared_memory()
    if free is not None and free < SHARED_MEMORY_NEEDED:
        raise ValueError(
            f"{SHARED_MEMORY} has {free / 2**20:.0f} MB free, but NCCL and vLLM's workers need 1 GB; "
            "give the container --ipc=host or --shm-size=2g, or in Kubernetes an emptyDir of medium Memory"
        )


def listed_gpus() -> list[str] | None:
    """Those that `CUDA_VISIBLE_DEVICES` names, if it is set."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    gpus = [each.strip() for each in listed.split(",") if each.strip()]
    if twice := [gpu for gpu, count in Counter(gpus).items() if count > 1]:
        raise ValueError(
            f"CUDA_VISIBLE_DEVICES names GPU {twice[0]} twice, and NCCL cannot have two ranks on one GPU; "
            "name each once, and lower the number of ranks to match"
        )
    return gpus


def count_gpus() -> int:
    listed_gpus()
    import torch

    return torch.cuda.device_count()


def check_machine(replica: "ReplicaConfig") -> None:
    from baton_rollout.engines import vllm_obstacle

    machine = Machine.read()
    machine.check(runs_vllm=machine.torch_has_gpus and replica.engine != "transformers" and not vllm_obstacle())


def check_replicas(count: int, width: int, gpus: int) -> None:
    """`count` replicas on this machine, of `width` GPUs each."""
    if 0 < gpus < count * width:
        raise ValueError(
            f"{count} x {width} GPUs are needed, but {gpus} are visible; "
            "lower --replicas or --tensor-parallel-size, or name more in CUDA_VISIBLE_DEVICES"
        )
    if width > 1:
        check_shared_memory()


def check_placement(config: "RunConfig", placement: "Placement") -> None:
    if config.ray.address is None:
        check_machine(config.rollout)
    if config.update.transport == "nccl" and placement.roles:
        if not placement.gpus:
            raise ValueError("update.transport is nccl, but there is no GPU; use auto")
        if placement.shared:
            raise ValueError(
                "update.transport is nccl, but the trainer shares a GPU with a replica, and NCCL cannot have "
                "two ranks on one GPU; use auto, or lower rollout.replicas or trainer.ranks"
            )
    several_gpus = placement.gpus and sum(placement.nodes) > 1
    if config.ray.address is None and (several_gpus or any(len(each) > 1 for each in placement.replicas)):
        check_shared_memory()
