"""The nodes of a Ray cluster, and calls that run on chosen ones without reserving anything."""

import concurrent.futures
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from baton.errors import BatonError, one_line
from baton.runtime.limits import timeouts

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    """A live node, with the CPUs and GPUs that it offers to Ray."""

    id: str
    host: str
    cpus: float
    gpus: int


def live_nodes() -> list[Node]:
    import ray

    nodes = []
    for record in ray.nodes():
        if record["Alive"]:
            offered = record["Resources"]
            gpus = round(offered.get("GPU", 0))
            nodes.append(Node(record["NodeID"], record["NodeManagerAddress"], offered.get("CPU", 0), gpus))
    return nodes


def call_on_nodes(nodes: Sequence[Node], function: Callable[[], T]) -> dict[Node, T]:
    """Calls `function` once on each node, in a process that then ends. A node that has died meanwhile is left out."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    remote: Any = ray.remote
    task = remote(num_cpus=0, max_calls=1, max_retries=0)(lambda: function())
    calls = {}
    for node in nodes:
        on_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
        calls[node] = task.options(scheduling_strategy=on_node).remote().future()
    seconds = timeouts().startup
    concurrent.futures.wait(calls.values(), seconds)

    alive = live_nodes()
    results = {}
    for node, call in calls.items():
        if node not in alive:
            continue
        if not call.done():
            raise BatonError(f"node {node.host} did not answer within {seconds:g} s")
        error = call.exception()
        if error is not None:
            raise BatonError(f"node {node.host}: {one_line(getattr(error, 'cause', error))}") from error
        results[node] = call.result()
    return results
