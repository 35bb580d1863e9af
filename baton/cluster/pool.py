"""Reserves GPUs and CPUs on Ray. Ray is imported lazily, so that `connect` can configure it first."""

import concurrent.futures
import copy
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from baton.runtime.limits import timeouts

# Five worker groups may share one GPU: replica, policy, reference, teacher and critic.
GROUPS_PER_PLACE = 5
# Each Ray bundle reserves only this much of a CPU, since a laptop has fewer CPUs than a run has processes.
_CPUS_PER_PLACE = 0.04


@dataclass(frozen=True)
class Bundle:
    """One place of a pool: a bundle of a Ray placement group."""

    group: Any
    bundle: int
    has_gpu: bool

    def actor_options(self) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        return {
            "num_cpus": _CPUS_PER_PLACE / GROUPS_PER_PLACE,
            "num_gpus": 1 / GROUPS_PER_PLACE if self.has_gpu else 0.0,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundle),
        }


class ResourcePool:
    """A list of reserved Ray bundles, each with at most one GPU.

    Up to five worker groups can share the pool, each with one rank per bundle.
    """

    def __init__(
        self, processes_per_node: Sequence[int], *, gpus: bool | None = None, seconds: float | None = None
    ) -> None:
        """Reserves one node's bundles for each count in `processes_per_node`.

        By default each bundle has a GPU if the cluster has any. Raises ValueError, saying what is missing, if Ray
        cannot reserve them within `seconds`.
        """
        import ray

        sizes = list(processes_per_node)
        if not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(f"processes_per_node must be whole numbers above 0, not {sizes}")
        if not ray.is_initialized():
            raise ValueError("there is no Ray to reserve on; make the pool inside `with baton.cluster.connect():`")
        gpus = any(per_node("GPU")) if gpus is None else gpus
        self._groups = _reserve(sizes, gpus, seconds or timeouts().placement)
        self.places = [Bundle(group, index, gpus) for group in self._groups for index in range(group.bundle_count)]

    def __len__(self) -> int:
        return len(self.places)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def split(self, sizes: int | Sequence[int]) -> list[Self]:
        """Splits the pool into parts of one size, or of a list of sizes. The parts share this pool's reservation."""
        listed = [sizes] * (len(self) // max(sizes, 1)) if isinstance(sizes, int) else list(sizes)
        if sum(listed) != len(self) or not all(type(size) is int and size > 0 for size in listed):
            raise ValueError(f"a pool of {len(self)} places cannot be split by {sizes}: the pieces must add up to it")
        return [self.part(range(*edges)) for edges in itertools.pairwise([0, *itertools.accumulate(listed)])]

    def part(self, places: Sequence[int]) -> Self:
        """Returns a sub-pool of the GPU or CPU slots at these indices. Two such sub-pools may overlap."""
        piece = copy.copy(self)
        piece.places = [self.places[index] for index in places]
        piece._groups = []
        return piece

    def release(self) -> None:
        """Frees the reservation and ends its workers. On a sub-pool, this does nothing."""
        _remove(self._groups)
        self._groups = []


def per_node(resource: str) -> list[int]:
    """Returns how many of a Ray resource, "GPU" or "CPU", each live node has."""
    import ray

    return [round(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]


def _reserve(sizes: list[int], gpus: bool, seconds: float) -> list[Any]:
    import ray

    bundle = {"CPU": _CPUS_PER_PLACE} | ({"GPU": 1.0} if gpus else {})
    groups: dict[int, Any] = {}
    deadline = time.monotonic() + seconds
    # The largest placement groups go first, since small ones would spread out and leave no node free.
    for entry in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = sizes[entry]
        groups[entry] = ray.util.placement_group([bundle] * size, "STRICT_PACK")
        if concurrent.futures.wait([groups[entry].ready().future()], deadline - time.monotonic()).not_done:
            kind = "GPU" if gpus else "CPU"
            free = ray.available_resources().get(kind, 0)
            nodes = per_node(kind)
            _remove(list(groups.values()))
            raise ValueError(
                f"Ray could not place the pool {sizes} within {seconds:g} s: no node had {size * bundle[kind]:g} "
                f"{kind}s free for entry {entry}; the nodes have {nodes}, of which {free:g} were left"
            )
    return [group for _, group in sorted(groups.items())]


def _remove(groups: list[Any]) -> None:
    import ray

    for group in groups:
        ray.util.remove_placement_group(group)
