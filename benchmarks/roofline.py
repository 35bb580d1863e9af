"""An estimate of one micro-batch's time on an H100, from counts and assumed rates. No GPU is used.

The real rank runs on the fake card of `tests.support.fake_cuda`, which lists its kernels. Each kernel takes as long as
its FLOPs or its bytes need, whichever is longer, and kernels run one after another. Launches and host synchronisations
cost nothing, so the estimate is too low for a small model or a short micro-batch.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.worker import RankWorker
from baton_trainer.types import Loss, TokenBatch
from tests.support.backend import NO_COORDINATOR
from tests.support.fake_cuda.kernels import Kernel, Kind
from tests.support.fake_cuda.machine import fake_rank, skip_weight_files
from tests.support.fake_cuda.process import CardProcess

PEAK_FLOPS = 989e12  # An H100 SXM's, for dense bfloat16.
# What kernels are taken to reach. Flash attention is version 2.
FLOPS_A_SECOND = {
    Kind.MATRIX: 650e12,
    Kind.MATRIX_FLOAT32: 45e12,
    Kind.GROUPED: 520e12,
    Kind.FLASH_FORWARD: 340e12,
    Kind.FLASH_BACKWARD: 300e12,
    Kind.SDPA: 150e12,
    Kind.DELTA_RULE: 150e12,
}
MEMORY_BYTES_A_SECOND = 2.7e12
# Nothing computes during an all-to-all. FSDP's gathers and reductions overlap the computation, and take no time.
LINK_BYTES_A_SECOND = {Kind.ALL_TO_ALL: 310e9, Kind.HOST_COPY: 50e9, Kind.COLLECTIVE: float("inf")}


@dataclass
class Total:
    """The summed counts and estimated time of some kernels."""

    kernels: int = 0
    flops: int = 0
    bytes: int = 0
    seconds: float = 0.0

    def add(self, kernel: Kernel) -> None:
        self.kernels += 1
        self.flops += kernel.flops
        self.bytes += kernel.bytes
        self.seconds += seconds_of(kernel)


@dataclass(frozen=True)
class Estimate:
    """Of one rank's forward and backward pass."""

    kernels: list[Kernel]
    model_flops: float  # This rank's share of what the model needs, with nothing computed twice.
    peak_bytes: int = 0
    syncs: int = 0
    recomputed_layers: int = 0
    remarks: tuple[str, ...] = ()  # Why the model is slower than it could be.

    @property
    def seconds(self) -> float:
        return sum(seconds_of(kernel) for kernel in self.kernels)

    @property
    def mfu(self) -> float:
        return self.model_flops / self.seconds / PEAK_FLOPS

    def by_kind(self) -> dict[Kind, Total]:
        totals = {kind: Total() for kind in Kind}
        for kernel in self.kernels:
            totals[kernel.kind].add(kernel)
        return {kind: total for kind, total in totals.items() if total.kernels}

    def by_name(self, kinds: Iterable[Kind]) -> dict[tuple[Kind, str], Total]:
        """The longest come first."""
        totals = defaultdict(Total)
        for kernel in self.kernels:
            if kernel.kind in kinds:
                totals[kernel.kind, kernel.name].add(kernel)
        return dict(sorted(totals.items(), key=lambda item: -item[1].seconds))


def seconds_of(kernel: Kernel) -> float:
    moving = kernel.bytes / LINK_BYTES_A_SECOND.get(kernel.kind, MEMORY_BYTES_A_SECOND)
    computing = kernel.flops / FLOPS_A_SECOND[kernel.kind] if kernel.flops else 0.0
    return max(moving, computing)


def estimate(spec: BackendSpec, batch: TokenBatch) -> Estimate:
    """Takes `batch` as one micro-batch of the policy. It starts a process, and reads no weights."""
    with CardProcess() as process:
        return process.call(count, spec, batch)


def count(spec: BackendSpec, batch: TokenBatch) -> Estimate:
    """Counts the second micro-batch of the second step, when the gradients and the optimizer's moments exist."""
    card = fake_rank(spec.trainer.ranks or 1)
    skip_weight_files()
    rank = RankWorker("policy", spec, NO_COORDINATOR)
    capabilities = rank.capabilities(images=False)
    remarks = capabilities.remarks
    if any(segment.images for segment in batch.segments):
        capabilities = rank.capabilities(images=True)
    if capabilities.why_not_packed:
        remarks += (f"takes the plain path, because {capabilities.why_not_packed}",)
    packs = capabilities.packs
    loss = Loss(spec.loss, "policy", 1.0)
    rank.forward_backward([batch], packs, loss)
    rank.optim_step(1e-6, True)
    rank.forward_backward([batch], packs, loss)
    card.start_recording()
    metrics = rank.forward_backward([batch], packs, loss)
    model_flops = metrics["seconds_at_peak"] * PEAK_FLOPS / capabilities.context_ranks
    recomputed = rank.model.blocks.recomputation.layers
    return Estimate(card.kernels, model_flops, card.allocator.peak, card.syncs.total(), recomputed, remarks)
