"""Assigns GPUs to the replicas and the trainer. They share GPUs only if there are too few, or `colocate` is set."""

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
    def vllm_budget(self) -> float | None:
        """The default `gpu_memory_utilization` of a replica that shares its GPU with the trainer."""
        if not self.shared:
            return None
        return _BUDGET_COLOCATED if self.colocated else _BUDGET_SHARED

    @property
    def shared(self) -> bool:
        return self.gpus and bool(self.replicas and self.roles) and self.roles["policy"][0] <= self.replicas[-1][-1]

    @property
    def processes(self) -> int:
        """Returns how many replica and trainer processes compute at once. The trainer's models take turns."""
        sides = sum(map(len, self.replicas)), max(map(len, self.roles.values()), default=0)
        return max(sides) if self.colocated else sum(sides)

    def describe(self) -> list[str]:
        def where(places: range) -> str:
            if not self.gpus:
                return f"{len(places)} CPU process{'es' if len(places) > 1 else ''}"
            return f"GPU {places[0]}" if len(places) == 1 else f"GPUs {places[0]}-{places[-1]}"

        lines = [f"replica r{index}: {where(places)}" for index, places in enumerate(self.replicas)]
        lines += [f"{role}: {where(places)}" for role, places in self.roles.items()]
        if self.colocated:
            lines.append("replicas and trainer take turns")
        elif self.shared:
            lines.append("replicas and trainer share GPUs; with colocate: true they would take turns")
        return lines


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
    if colocated and (could_share or not available):
        start = 0
        more = max(for_trainer - for_replicas, 0)
        nodes = _pieces(list(gpus_per_node) or [for_replicas + more], count, width, [more])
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
    of_replicas = [range(index * width, (index + 1) * width) for index in range(count)]
    return Placement(nodes, bool(available), of_replicas, roles, colocated)


def _without_models(config: RunConfig, gpus_per_node: Sequence[int]) -> list[int]:
    left = sorted(gpus_per_node)
    wanted = sum(model.replicas for model in config.models.values() if model.gpu)
    if wanted and wanted >= sum(left):
        raise ValueError(f"models: they need {wanted} GPUs of their own, but there are {sum(left)} for everything")
    for _ in range(wanted):
        left[next(index for index, count in enumerate(left) if count)] -= 1
    return [count for count in left if count]


def _pieces(free: list[int], replicas: int, width: int, role_sizes: list[int]) -> list[int]:
    """Returns placement group sizes: one group for each replica, and one for each node that a trainer model uses."""
    largest = max(free)
    pieces = [width] * replicas
    for _ in range(replicas):
        fitting = [count for count in free if count >= width]
        if not fitting:
            raise ValueError(
                f"a replica needs {width} GPUs on one node, but the largest node has {largest}, with {max(free)} left"
            )
        free[free.index(min(fitting))] -= width
    for size in role_sizes:
        while size:
            pieces.append(min(size, max(free)))
            free[free.index(max(free))] -= pieces[-1]
            size -= pieces[-1]
    return pieces
