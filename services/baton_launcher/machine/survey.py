"""Finds the machines that a run is planned for: this one, a Ray cluster's, or ones that are only described."""

import dataclasses

from baton.cluster import connect
from baton.cluster.nodes import call_on_nodes, live_nodes
from baton.runtime import tasks
from baton.types import GB
from baton_launcher.machine.hardware import Machine

_GPUS_OF_A_NODE = 8


async def read_machines(ray_address: str | None) -> list[Machine]:
    """Returns this machine, or each node of the cluster on which Ray may place a replica or a rank."""
    if ray_address is None:
        return [await tasks.in_daemon_thread(Machine.read)]
    with connect(ray_address):
        with_cpus = [node for node in live_nodes() if node.cpus]
        with_gpus = [node for node in with_cpus if node.gpus]
        by_node = await tasks.in_daemon_thread(lambda: call_on_nodes(with_gpus or with_cpus, Machine.read))
    if not by_node:
        raise ValueError(f"ray.address: no node of the cluster at {ray_address} offers a CPU; start its workers")
    # A node may offer Ray less than it has.
    return [dataclasses.replace(machine, cpus=node.cpus, gpus=node.gpus) for node, machine in by_node.items()]


def described_machines(gpus: int, gigabytes: float, is_cluster: bool = False) -> list[Machine]:
    """Returns one sound machine with all of these GPUs, or for a cluster, nodes of eight."""
    per_node = _GPUS_OF_A_NODE if is_cluster else gpus
    counts = [min(gpus - first, per_node) for first in range(0, gpus, per_node)]
    return [Machine(torch_has_gpus=True, gpus=count, gpu_memory=int(gigabytes * GB)) for count in counts]
