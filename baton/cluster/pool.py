"""Places for processes, reserved on Ray."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.timeouts import timeouts

# Replica, policy, reference and critic may all be put on one GPU.
_ROLES_PER_PLACE = 4
# Ray only counts CPUs, and a laptop has fewer of them than a run has processes.
_CPUS_PER_PLACE = 0.04


@dataclass(frozen=True)
class Place:
    group: PlacementGroup
    bundle: int
    has_gpu: bool

    def actor_options(self) -> dict[str, Any]:
        return {
            "num_cpus": _CPUS_PER_PLACE / _ROLES_PER_PLACE,
            "num_gpus": self.has_gpu / _ROLES_PER_PLACE,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.bundle),
        }


class ResourcePool:
    """An ordered list of places, each with one GPU or none. Several worker groups can share one."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = list(places)

    def __len__(self) -> int:
        return len(self.places)

    @classmethod
    async def reserve(cls, processes_per_node: Sequence[int], gpus: bool) -> Self:
        """Each entry lies on one node. Raises ValueError, saying what is missing, at a deadline."""
        bundle = {"CPU": _CPUS_PER_PLACE} | ({"GPU": 1.0} if gpus else {})
        groups: dict[int, PlacementGroup] = {}
        try:
            async with asyncio.timeout(timeouts().placement):
                # Largest first, or small ones would spread out and leave no node whole.
                for entry, count in sorted(enumerate(processes_per_node), key=lambda each: -each[1]):
                    groups[entry] = placement_group([bundle] * count, "STRICT_PACK")
                    await groups[entry].ready()
        except TimeoutError:
            for group in groups.values():
                remove_placement_group(group)
            kind = "GPU" if gpus else "CPU"
            nodes = [node["Resources"].get(kind, 0) for node in ray.nodes() if node["Alive"]]
            raise ValueError(
                f"Ray could not place {list(processes_per_node)} processes per node within "
                f"{timeouts().placement:g} s; its nodes have {nodes} {kind}s, counting those in use"
            ) from None
        return cls(
            [Place(group, index, gpus) for _, group in sorted(groups.items()) for index in range(group.bundle_count)]
        )

    def part(self, places: range) -> "ResourcePool":
        """Some of its places. This reserves nothing new, and parts may overlap."""
        return ResourcePool([self.places[index] for index in places])


def gpus_per_node() -> list[int]:
    return [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
