"""Assigns GPUs to the replicas and the trainer. They share GPUs only if there are too few, or `colocate` is set."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from baton_launcher.config.run_config import RunConfig

_BUDGET_SHARED = 0.35
# A colocated vLLM leaves the rest of the GPU to the idle trainer's CUDA context and NCCL buffers.
_BUDGET_COLOCATED = 0.8


@dataclass(frozen=True)
class Placement:
    """The GPU indices of each replica and of each trainer model (`roles`). `nodes` has the placement groups' sizes."""

    nodes: list[int]
    gpus: bool
    replicas: list[range]
    roles: dict[str, range]
    colocated: bool = False

    @property
    def sharers(self) -> list[int]:
        """The indices of the replicas that have a place in common with a rank of any role."""
        of_trainer = {place for places in self.roles.values() for place in places}
        return [index for index, places in enumerate(self.replicas) if not of_trainer.isdisjoint(places)]

    @property
    def sleepers(self) -> list[int]:
        """The indices of the replicas that sleep in the trainer's turn. The others never stop."""
        return self.sharers if self.colocated else []

    @property
    def shared(self) -> bool:
        return self.gpus and bool(self.sharers)

    @property
    def vllm_budget(self) -> float | None:
        """The default `gpu_memory_utilization` of a replica that shares its GPU with the trainer."""
        if not self.shared:
            return None
        return _BUDGET_COLOCATED if self.colocated else _BUDGET_SHARED

    def vllm_budget_of(self, replica: int) -> float | None:
        """A replica that has its GPUs to itself gets None, which stands for vLLM's own default."""
        return self.vllm_budget if replica in self.sharers else None

    @property
    def processes(self) -> int:
        """Returns how many replica and trainer processes compute at once. The trainer's models take turns."""
        sides = sum(map(len, self.replicas)), max(map(len, self.roles.values()), default=0)
        return max(sides) if self.colocated else sum(sides)

    def places(self) -> dict[str, str]:
        """Says where each replica and each of the trainer's models runs, by its id or its role."""
        named = {replica_id(index): places for index, places in enumerate(self.replicas)} | self.roles
        return {name: self._where(places) for name, places in named.items()}

    def _where(self, places: range) -> str:
        if not self.gpus:
            return f"{len(places)} CPU process{'es' if len(places) > 1 else ''}"
        return f"GPU {places[0]}" if len(places) == 1 else f"GPUs {places[0]}-{places[-1]}"

    def describe(self) -> list[str]:
        lines = [f"{'' if name in self.roles else 'replica '}{name}: {where}" for name, where in self.places().items()]
        sleepers = [replica_id(index) for index in self.sleepers]
        if sleepers and len(sleepers) < len(self.replicas):
            lines.append(f"the trainer takes turns with {', '.join(sleepers)}, and the other replicas never stop")
        elif self.colocated:
            lines.append("replicas and trainer take turns")
        elif self.shared:
            lines.append("replicas and trainer share GPUs; with colocate: true they would take turns")
        return lines


def replica_id(index: int) -> str:
    return f"r{index}"


def place(config: RunConfig, gpus_per_node: Sequence[int], replicas: bool, trainer: bool) -> Placement:
    """An empty `gpus_per_node` stands for unknown machines, on which each process gets a place of its own."""
    if not (replicas or trainer):
        return Placement([], False, [], {})
    gpus_per_node = _without_models(config, gpus_per_node) if gpus_per_node else []
    width = config.rollout.gpus
    count = config.rollout.replicas if replicas else 0
    own = {role: settings.ranks for role, settings in config.backend_spec().roles.items()} if trainer else {}
    sizes = [size for size in own.values() if size]
    for_replicas = count * width
    for_trainer = sum(sizes)
    available = sum(gpus_per_node)
    colocated = config.colocate and bool(for_replicas and for_trainer)
    could_share = max(for_replicas, for_trainer) <= available
    of_replicas = _in_a_row(0, count, width)
    if colocated and (could_share or not available):
        start = 0
        free = list(gpus_per_node) or [max(for_replicas, for_trainer)]
        nodes, of_replicas = _colocated_pieces(free, count, width, for_trainer)
    elif not available or for_replicas + for_trainer <= available:
        start = for_replicas
        nodes = _pieces(list(gpus_per_node) or [for_replicas + for_trainer], count, width, sizes)
    elif len(gpus_per_node) == 1 and could_share:
        start = available - for_trainer
        nodes = [available]
    else:
        raise ValueError(
            f"the replicas need {for_replicas} GPUs and the trainer {for_trainer}, but there are {available}; "
            + ("set colocate: true to let them take turns, or " if could_share else "")
            + "lower rollout.replicas, rollout.tensor_parallel_size or trainer.ranks"
        )
    roles: dict[str, range] = {}
    for role, size in own.items():
        roles[role] = range(start, start + size) if size else roles["policy"]
        start += size or 0
    return Placement(nodes, bool(available), of_replicas, roles, colocated)


def _without_models(config: RunConfig, gpus_per_node: Sequence[int]) -> list[int]:
    left = sorted(gpus_per_node)
    wanted = sum(model.replicas for model in config.models.values() if model.gpu)
    if wanted and wanted >= sum(left):
        raise ValueError(f"models: they need {wanted} GPUs of their own, but there are {sum(left)} for everything")
    for _ in range(wanted):
        left[next(index for index, count in enumerate(left) if count)] -= 1
    return [count for count in left if count]


def _colocated_pieces(free: list[int], replicas: int, width: int, ranks: int) -> tuple[list[int], list[range]]:
    """Returns placement group sizes, and each replica's places. The trainer has the first `ranks` places.

    It gets as few nodes as it can, and shares GPUs with as few replicas. Each of its nodes is one group, since Ray
    would scatter smaller ones, and the ranks with them.
    """
    largest = max(free)
    pieces: list[int] = []
    of_replicas: list[range] = []
    while sum(pieces) < ranks:
        node = free.index(max(free))
        start = sum(pieces)
        ranks_here = min(ranks - start, free[node])
        replicas_here = min(math.ceil(ranks_here / width), free[node] // width, replicas - len(of_replicas))
        of_replicas += _in_a_row(start, replicas_here, width)
        pieces.append(max(ranks_here, replicas_here * width))
        free[node] -= pieces[-1]
    others = replicas - len(of_replicas)
    of_replicas += _in_a_row(sum(pieces), others, width)
    return pieces + _replica_pieces(free, others, width, largest), of_replicas


def _in_a_row(start: int, replicas: int, width: int) -> list[range]:
    return [range(start + index * width, start + (index + 1) * width) for index in range(replicas)]


def _replica_pieces(free: list[int], replicas: int, width: int, largest: int) -> list[int]:
    """Takes each replica's GPUs out of `free`, from the fullest node that has room."""
    for _ in range(replicas):
        fitting = [count for count in free if count >= width]
        if not fitting:
            raise ValueError(
                f"a replica needs {width} GPUs on one node, but the largest node has {largest}, with {max(free)} left"
            )
        free[free.index(min(fitting))] -= width
    return [width] * replicas


def _pieces(free: list[int], replicas: int, width: int, role_sizes: list[int]) -> list[int]:
    """Returns placement group sizes: one group for each replica, and one for each node that a trainer model uses."""
    pieces = _replica_pieces(free, replicas, width, max(free))
    for size in role_sizes:
        while size:
            pieces.append(min(size, max(free)))
            free[free.index(max(free))] -= pieces[-1]
            size -= pieces[-1]
    return pieces
