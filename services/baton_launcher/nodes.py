"""The machines that a run's workers land on, and the environment that the workers get there."""

import itertools
import os
from collections.abc import Sequence

from baton.cluster import ResourcePool, WorkerGroup
from baton_launcher.config import RunConfig
from baton_launcher.lifetime import own_environment
from baton_launcher.machine import PASSED_ON, Machine
from baton_launcher.placement import Placement


async def survey(config: RunConfig, placement: Placement, pool: ResourcePool) -> list[Machine]:
    """On a cluster, one for each piece of the pool, so a node may appear several times."""
    if config.ray.address is None:
        return [Machine.read()]
    firsts = [0, *itertools.accumulate(placement.nodes)][:-1]
    with WorkerGroup(pool.part(firsts), Machine, name="the check of a node", distributed=False) as group:
        await group.ready
        return await group.on_all("read")


def worker_environment(config: RunConfig, placement: Placement, machines: Sequence[Machine]) -> dict[str, str]:
    """A cluster's workers inherit their node's environment and not the launcher's. What a node sets stays."""
    of_nodes = {name for each in machines for name in each.variables}
    env = {name: value for name, value in os.environ.items() if name.startswith(PASSED_ON) and name not in of_nodes}
    return env | own_environment() | {"OMP_NUM_THREADS": _threads(config, placement)}


def _threads(config: RunConfig, placement: Placement) -> str:
    """Ray would give each process one, and an offloaded optimizer runs on them."""
    if config.ray.address is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return os.environ.get("OMP_NUM_THREADS", str(max(cores // placement.processes, 1)))
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    per_gpu = [each.get("CPU", 0) / each["GPU"] for each in nodes if each.get("GPU")]
    per_process = sum(each.get("CPU", 0) for each in nodes) / placement.processes
    return str(max(int(min(per_gpu, default=min(per_process, max(each.get("CPU", 0) for each in nodes)))), 1))
