"""How long generation, training, an update and a hand-over take on a GPU: an estimate from counts and assumed rates.

The automatic layout and the simulation of a run both rest on it. No rate here was measured. Work takes as long as its
FLOPs or its bytes need, as in `benchmarks/roofline.py`, and all of it is taken to be in bfloat16.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from baton.types import GB
from baton_rollout.memory import Card, ReplicaMemory
from baton_trainer.backend.flops import peak_flops_of
from baton_trainer.backend.sizes import ModelSize

# The shares of a card's peak that kernels reach. On an H100 they give the rates in docs/performance.md.
_MATRIX_SHARE = 0.66
_GROUPED_SHARE = 0.53
_ATTENTION_SHARE = 0.315
_MEMORY_SHARE = 0.8
# Between page-locked host memory and all of a node's GPUs together, the host's memory is the limit.
_HOST_BYTES_A_SECOND = 200e9
# A layer of a decode step is about ten kernels in a CUDA graph, and none is shorter than a few microseconds.
_LAYER_SECONDS = 35e-6
# A small all-reduce takes its latency. Under tensor parallelism a layer has two.
_ALL_REDUCE_SECONDS = 10e-6
# For each request of a decode step, the sampler makes a few passes over the logits, and the scheduler keeps its books.
_REQUEST_SECONDS = 5e-6
# vLLM's loader spends 0.45 ms of Python on a tensor, and a layer has about a dozen.
_LAYER_LOAD_SECONDS = 5e-3
# Whoever gives up a GPU or takes it over unmaps or maps most of its memory, and waits for a round of calls.
_REMAP_SECONDS = 0.5
# In training, the kernels between the products move so many bytes for each element of a layer's activations. It is
# fitted to the counts of the `mfu` benchmark.
_BYTES_AN_ACTIVATION = 50
# For each weight of a micro-batch, FSDP gathers 2 bytes twice and reduces 4.
_FSDP_BYTES = 8
# A trained weight's value and two moments, in float32.
_STATE_BYTES = 12
# Adam reads those and the gradient and writes them back, and clipping makes three more passes over the gradient.
_OPTIMIZER_BYTES = 40


@dataclass(frozen=True)
class CardRates:
    """What one GPU does in a second."""

    peak_flops: float
    peak_memory_bytes: float
    link_bytes: float  # What a collective sends to the node's other GPUs.
    host_bytes: float  # To or from page-locked host memory.

    @classmethod
    def of(cls, card: Card) -> Self:
        """A card that is not listed counts as an H100 if it is as large, and otherwise as an RTX 4090."""
        name = card.name
        if not any(listed in name for listed in _BYTE_RATES):
            name = "H100" if card.memory >= 70 * GB else "RTX 4090"
        rates = next(rates for listed, rates in _BYTE_RATES.items() if listed in name)
        peak_flops = peak_flops_of(name)
        assert peak_flops is not None, f"{name} has no peak"
        return cls(peak_flops, *rates)

    @property
    def memory_bytes(self) -> float:
        return _MEMORY_SHARE * self.peak_memory_bytes

    def host_copy_seconds(self, size: float, gpus: int) -> float:
        """Returns how long `gpus` GPUs of a node take to copy `size` bytes each, to or from the host."""
        return size / min(self.host_bytes, _HOST_BYTES_A_SECOND / gpus)


# The makers' memory bandwidth; about 0.7 of NVLink in one direction, or of PCIe without it; about 0.8 of PCIe.
# The first entry that the card's name contains applies.
_BYTE_RATES = {
    "H100 PCIe": (2.0e12, 45e9, 50e9),
    "H100 NVL": (3.9e12, 45e9, 50e9),
    "H100": (3.35e12, 310e9, 50e9),
    "H200 NVL": (4.8e12, 45e9, 50e9),
    "H200": (4.8e12, 310e9, 50e9),
    "H800 PCIe": (2.0e12, 45e9, 50e9),
    "H800": (3.35e12, 140e9, 50e9),
    "H20": (4.0e12, 310e9, 50e9),
    "B200": (8.0e12, 620e9, 50e9),
    "A100": (2.0e12, 210e9, 25e9),
    "A800": (2.0e12, 140e9, 25e9),
    "L40S": (0.86e12, 22e9, 25e9),
    "RTX 4090": (1.0e12, 22e9, 25e9),
    "RTX 3090": (0.94e12, 22e9, 25e9),
}


class ServingCosts:
    """The seconds that one replica takes. `memory` is that of each of its `tensor_parallel` GPUs."""

    def __init__(self, size: ModelSize, memory: ReplicaMemory, tensor_parallel: int, rates: CardRates) -> None:
        self._size = size
        self._memory = memory
        self._gpus = tensor_parallel
        self._rates = rates
        self._counts = _Counts.of(size)
        self._cache_bytes = Counter[int | None]()  # For one token, in the layers of each window.
        for cache in memory.caches:
            self._cache_bytes[cache.window] += int(cache.bytes_per_token)
        # A request's recurrent states are read and written once. It holds two copies of them.
        self._state_bytes = memory.states.per_request * memory.states.size if memory.states else 0

    def decode_seconds(self, batch: float, context_tokens: float) -> float:
        """Returns the time of one step for `batch` requests, whose lengths add up to `context_tokens`."""
        if batch <= 0:
            return 0.0
        read = batch * self._state_bytes
        for window, size in self._cache_bytes.items():
            read += size * (context_tokens if window is None else min(context_tokens, batch * window))
        fixed = len(self._size.blocks) * _LAYER_SECONDS + batch * _REQUEST_SECONDS
        if self._gpus > 1:
            fixed += 2 * len(self._size.blocks) * _ALL_REDUCE_SECONDS
        products = max(self._weights_read(batch) / self._rates.memory_bytes, self._product_seconds(batch, batch))
        return fixed + products + self._exchange_seconds(batch) + read / self._rates.memory_bytes

    def prefill_seconds(self, tokens: float, cached: float = 0) -> float:
        """Returns the time that `tokens` new tokens after `cached` ones add to the steps that they ride in."""
        pairs = self._counts.attended(cached + tokens) - self._counts.attended(cached)
        attention = 4 * pairs / (_ATTENTION_SHARE * self._rates.peak_flops * self._gpus)
        return self._product_seconds(tokens, 1) + attention + self._exchange_seconds(tokens)

    def update_seconds(self, gpus_at_once: int = 1) -> float:
        """Returns the pause in which it loads a snapshot, while so many of the node's GPUs do the same.

        Under `abort`, each running request is then prefilled again.
        """
        copying = self._rates.host_copy_seconds(self._memory.weights, max(gpus_at_once, self._gpus))
        return copying + len(self._size.blocks) * _LAYER_LOAD_SECONDS

    def sleep_seconds(self) -> float:
        return _REMAP_SECONDS

    def wake_seconds(self, gpus_at_once: int = 1) -> float:
        """It wakes with the latest snapshot and an empty cache."""
        return _REMAP_SECONDS + self.update_seconds(gpus_at_once)

    def _weights_read(self, batch: float) -> float:
        """Returns the bytes on each GPU. A mixture reads the experts that any token chose, and routing is even."""
        counts = self._counts
        touched = 1 - (1 - counts.chosen / counts.experts) ** batch if counts.experts else 0
        return self._memory.weights * (counts.dense + counts.head + touched * counts.experts) / self._size.weights

    def _product_seconds(self, tokens: float, predicting: float) -> float:
        counts = self._counts
        plain = (tokens * counts.dense + predicting * counts.head) / _MATRIX_SHARE
        grouped = tokens * counts.chosen / _GROUPED_SHARE
        return 2 * (plain + grouped) / (self._rates.peak_flops * self._gpus)

    def _exchange_seconds(self, tokens: float) -> float:
        """A ring sends each byte of an all-reduce nearly twice."""
        reduced = 2 * len(self._size.blocks) * 2 * tokens * self._size.hidden
        return reduced * 2 * (1 - 1 / self._gpus) / self._rates.link_bytes


class TrainingCosts:
    """The seconds that the ranks of one role take, if their work is even.

    `recomputed` is the share of the layers that run twice. `adapter` is the number of LoRA's weights, if it is on.
    """

    def __init__(
        self,
        size: ModelSize,
        ranks: int,
        rates: CardRates,
        recomputed: float = 0.0,
        adapter: int = 0,
        expert_parallel: int = 1,
        micro_batch_tokens: int = 16_384,
    ) -> None:
        self._size = size
        self._ranks = ranks
        self._rates = rates
        self._recomputed = recomputed
        self._adapter = adapter
        self._trained = adapter or size.weights
        self._expert_parallel = expert_parallel
        self._micro_batch_tokens = micro_batch_tokens
        self._counts = _Counts.of(size)

    def training_seconds(self, tokens: float, length: float) -> float:
        """Returns the time of the forward and backward passes over `tokens` tokens, in samples of `length` tokens.

        For mixed lengths, give the mean length of a token's sample: the sum of their squares over their sum.
        """
        # Under LoRA the model's weights need no gradient. Flash attention's backward pass computes the scores again.
        passes = 2 if self._adapter else 3
        return self._seconds(tokens, length, passes, self._recomputed, attention_passes=3.5)

    def forward_seconds(self, tokens: float, length: float) -> float:
        """Returns the time of a pass without a gradient, such as a reference model's."""
        return self._seconds(tokens, length, passes=1, recomputed=0, attention_passes=1)

    def optimizer_seconds(self) -> float:
        return _OPTIMIZER_BYTES * self._trained / self._ranks / self._rates.memory_bytes

    def capture_seconds(self) -> float:
        """Returns how long an update stops the trainer."""
        return self._rates.host_copy_seconds(2 * self._trained / self._ranks, self._ranks)

    def staging_seconds(self, replicas: int) -> float:
        """Returns the time from the capture to the commit, in which the ranks and each replica hash the snapshot."""
        return (1 + replicas) * 2 * self._trained / _HOST_BYTES_A_SECOND

    def handover_seconds(self, with_gradients: bool = False) -> float:
        """Returns how long the ranks take to leave their GPUs, and as long again to come back."""
        state = (_STATE_BYTES + (4 if with_gradients else 0)) * self._trained
        frozen = 2 * self._size.weights if self._adapter else 0
        return _REMAP_SECONDS + self._rates.host_copy_seconds((state + frozen) / self._ranks, self._ranks)

    def _seconds(self, tokens: float, length: float, passes: int, recomputed: float, attention_passes: float) -> float:
        counts = self._counts
        rates = self._rates
        in_blocks = counts.dense / _MATRIX_SHARE + counts.chosen / _GROUPED_SHARE
        products = 2 * ((passes + recomputed) * in_blocks + passes * counts.head / _MATRIX_SHARE)
        attention = 4 * attention_passes * counts.attended(length) / length / _ATTENTION_SHARE
        computing = (products + attention) / rates.peak_flops
        computing += _BYTES_AN_ACTIVATION * passes / 3 * counts.activations / rates.memory_bytes
        # Tokens go to their experts and back, in each direction of the pass. Nothing computes meanwhile.
        exchanges = 2 if passes == 1 else 4
        computing += exchanges * 2 * counts.routed * (1 - 1 / self._expert_parallel) / rates.link_bytes
        # FSDP's collectives overlap the computation, so they count only where they are slower.
        gathered = self._size.weights - counts.experts * (1 - 1 / self._expert_parallel)
        moved = _FSDP_BYTES * 2 ** (passes - 3) * gathered * (1 - 1 / self._ranks)
        collectives = moved / rates.link_bytes / self._micro_batch_tokens
        return tokens * max(computing, collectives) / self._ranks


@dataclass(frozen=True)
class _Counts:
    """A model's sizes in elements, summed over its layers."""

    dense: int  # The layers' weights outside the experts.
    experts: int
    chosen: int  # The weights of the experts that one token meets.
    head: int
    activations: int
    routed: int
    queries: Counter[int | None]  # In the layers of each window.

    @classmethod
    def of(cls, size: ModelSize) -> Self:
        dense = sum(block.weights - block.in_experts for block in size.blocks)
        queries = Counter[int | None]()
        activations = 0
        for block in size.blocks:
            queries[block.window] += block.queries
            activations += size.hidden + block.queries + block.gates + block.inner + block.routed
            activations += 2 * (block.recurrent_inputs + block.recurrent_values)
        return cls(
            dense=dense,
            experts=sum(block.in_experts for block in size.blocks),
            chosen=sum(block.in_use for block in size.blocks) - dense,
            head=size.hidden * size.vocabulary,
            activations=activations,
            routed=sum(block.routed for block in size.blocks),
            queries=queries,
        )

    def attended(self, length: float) -> float:
        """Returns the pairs of a query's element and a key that it sees, in a sample of `length` tokens."""
        pairs = 0.0
        for window, queries in self.queries.items():
            growing = length if window is None else min(length, window)
            pairs += queries * (growing * growing / 2 + (length - growing) * growing)
        return pairs
