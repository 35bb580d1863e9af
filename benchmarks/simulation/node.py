"""The simulated machine, 8 H100s with Qwen3-8B, and the ways to split it. All times come from `planning.costs`."""

import functools
import tempfile
from dataclasses import dataclass
from pathlib import Path

from baton.model import pretrained
from baton.types import GB, ModelSource
from baton_launcher.planning.costs import CardRates, ServingCosts, TrainingCosts
from baton_rollout.config import ReplicaConfig
from baton_rollout.memory import DEFAULT_SHARE, Card, ReplicaMemory, ServedSizes
from baton_trainer.backend.headroom import RESERVE
from baton_trainer.backend.memory import PassMemory, Samples
from baton_trainer.backend.sizes import ModelSize
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import TrainerConfig
from benchmarks.simulation.workloads import BLOCK, GROUP_SIZE, MAX_RESPONSE_TOKENS
from tests.support import real_sizes

GPUS = 8
MODEL = "Qwen/Qwen3-8B"
CARD = Card(80 * GB, "NVIDIA H100 80GB HBM3")
# What a rank's process keeps of its GPU, and what a sleeping replica does.
_RANK_PROCESS = 1 * GB
_SLEEPING_REPLICA = 2 * GB


@dataclass(frozen=True)
class Split:
    """The ranks take the first GPUs and the replicas the last. A replica on a rank's GPU takes turns with it."""

    ranks: int
    replicas: int
    tensor_parallel: int = 1

    def __post_init__(self) -> None:
        if not (1 <= self.ranks <= GPUS and 1 <= self.replicas * self.tensor_parallel <= GPUS):
            raise ValueError(f"{self.ranks} ranks or {self.replicas} replicas do not fit {GPUS} GPUs")

    @property
    def sleepers(self) -> int:
        """How many replicas share a GPU with the trainer."""
        shared = max(self.ranks + self.replicas * self.tensor_parallel - GPUS, 0)
        return -(-shared // self.tensor_parallel)

    @property
    def kind(self) -> str:
        if not self.sleepers:
            return "apart"
        return "colocated" if self.sleepers == self.replicas else "lent"

    def __str__(self) -> str:
        return f"{self.kind}, {self.ranks} ranks, {self.replicas} x {self.tensor_parallel}"


def all_splits() -> list[Split]:
    """Returns those that use every GPU. The trainer's state needs two, and tensor parallelism must divide the heads."""
    splits = []
    for width in (1, 2, 4, 8):
        for ranks in range(2, GPUS + 1):
            if ranks % width:
                continue
            if ranks < GPUS:
                splits.append(Split(ranks, (GPUS - ranks) // width, width))
            splits.append(Split(ranks, GPUS // width, width))
    return splits


@dataclass(frozen=True)
class NodeCosts:
    """What the two sides take under one split."""

    serving: ServingCosts
    training: TrainingCosts
    cache_blocks: int  # Of one replica.
    batch_size: int
    hidden: int


@functools.cache
def costs_of(split: Split) -> NodeCosts:
    size, served = _sizes()
    rates = CardRates.of(CARD)
    memory = ReplicaMemory.of(served, ReplicaConfig(tensor_parallel_size=split.tensor_parallel))
    cache = DEFAULT_SHARE * CARD.memory - memory.weights - memory.working(CARD)

    spec = BackendSpec(MODEL, TrainerConfig(dtype="bfloat16", ranks=split.ranks))
    passes = PassMemory.of_samples(size, "policy", spec, Samples(256, MAX_RESPONSE_TOKENS, GROUP_SIZE, 64), itemsize=2)
    room = (1 - RESERVE) * CARD.memory - passes.least().state - _RANK_PROCESS
    if split.sleepers:
        room -= _SLEEPING_REPLICA
    recomputed = passes.fastest_within(room).layers / len(size.blocks)
    return NodeCosts(
        serving=ServingCosts(size, memory, split.tensor_parallel, rates),
        training=TrainingCosts(size, split.ranks, rates, recomputed),
        cache_blocks=int(cache / memory.cache_for(BLOCK)),
        batch_size=memory.batch_size(CARD),
        hidden=size.hidden,
    )


@functools.cache
def _sizes() -> tuple[ModelSize, ServedSizes]:
    with tempfile.TemporaryDirectory() as folder:
        config = pretrained.load_config(ModelSource(real_sizes.save_config(MODEL, Path(folder))))
    return ModelSize.of(config), ServedSizes.of(config)
