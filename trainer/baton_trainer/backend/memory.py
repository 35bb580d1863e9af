"""An estimate of a rank's peak memory, from the model's config alone.

It counts the tensors that exist at the peaks of a pass over one micro-batch. The factors for temporary
tensors come from torch's memory tracker, and a test compares the total with that tracker.
"""

import functools
from dataclasses import dataclass

from baton_trainer.backend.cutting import GROWTH
from baton_trainer.backend.head import slice_width
from baton_trainer.backend.recomputation import Kept, Recomputation, plans
from baton_trainer.backend.sizes import BlockSize, ModelSize
from baton_trainer.backend.spec import FROZEN_ROLES, BackendSpec
from baton_trainer.config import EXPERTS

_FLOAT32 = 4
# A trained weight has a float32 value, a gradient and two moments. A checkpoint leaves the gradient out.
_TRAINED_BYTES = 4 * _FLOAT32
SAVED_BYTES = 3 * _FLOAT32


@dataclass(frozen=True)
class Samples:
    """The longest prompt and response of a training step, in tokens, and its group size and group count."""

    prompt: int
    response: int
    group_size: int
    groups: int

    def micro_batch(self, budget: int, keys_per_token: int) -> tuple[float, float]:
        """Estimates the largest micro-batch's token and key counts.

        A shared prompt counts once as tokens, but once per sample as attention keys.
        """
        longest = self.prompt + self.response
        shared = self.prompt + self.group_size * self.response
        if longest > budget:
            # A sample over the token budget gets an oversized micro-batch, to which samples of the same prompt may add
            # `GROWTH` times its length.
            grown = longest * (1 + GROWTH) if self.group_size > 1 else longest
            return grown, grown
        tokens = min(budget, self.groups * shared)
        together = min((tokens - self.prompt) / self.response, self.group_size)
        return tokens, tokens * min(together * longest / (self.prompt + together * self.response), keys_per_token)


@dataclass(frozen=True)
class RankMemory:
    """Sizes in bytes. With `cpu_offload`, weights and optimizer are in host memory; the rest is on the device."""

    trained_weights: int  # This is a count of parameters for the whole model, not a size in bytes.
    weights: float
    optimizer: float
    # FSDP needs these bytes for its buffers, and for the running layers' unsharded weights and gradients.
    gathered: float
    activations: float
    logits: float

    @property
    def state(self) -> float:
        return self.weights + self.optimizer

    @property
    def working(self) -> float:
        return self.gathered + self.activations + self.logits


@dataclass(frozen=True)
class PassMemory:
    """The memory of one rank that computes `tokens` tokens, whose sequences hold `keys` with their shared prefixes."""

    size: ModelSize
    role: str
    spec: BackendSpec
    tokens: float
    keys: float
    itemsize: int
    compiles: bool
    # The bytes that each block was seen to save for one token. Where this is known, it replaces the formula.
    measured: tuple[float, ...] | None = None

    @classmethod
    def of_samples(
        cls, size: ModelSize, role: str, spec: BackendSpec, samples: Samples, itemsize: int, on_gpu: bool = True
    ) -> "PassMemory":
        config = spec.trainer
        context = config.mesh_sizes(spec.ranks_of(role))[1]
        tokens, keys = samples.micro_batch(config.micro_batch_tokens * context, size.keys_per_token)
        compiles = config.compiles(on_gpu) and config.packing is not False
        return cls(size, role, spec, tokens / context, keys / context, itemsize, compiles)

    def choices(self) -> list[Recomputation]:
        """Returns the plans that `trainer.gradient_checkpointing` allows, the fastest first."""
        layers = len(self.size.blocks)
        setting = self.spec.trainer.gradient_checkpointing
        if setting is False or self.role in FROZEN_ROLES:
            return [Recomputation(0)]
        return [plan for plan in plans(layers) if setting == "auto" or plan.layers == layers]

    def fastest_within(self, room: float) -> Recomputation:
        """Returns the fastest plan whose working memory fits `room`, or else the smallest."""
        choices = self.choices()
        return next((plan for plan in choices if self.under(plan).working <= room), choices[-1])

    def least(self) -> RankMemory:
        return self.under(self.choices()[-1])

    def under(self, plan: Recomputation) -> RankMemory:
        size = self.size
        itemsize = self.itemsize
        tokens = self.tokens
        ranks = self.spec.ranks_of(self.role)
        shard, _, expert = self.spec.trainer.mesh_sizes(ranks)
        head = size.vocabulary * size.hidden
        dropped = head if self.role == "critic" and not size.is_tied else 0
        root = size.outside_blocks - dropped
        in_adapter = self._adapter_of_a_stack / expert
        block = max(layer.weights - layer.in_experts * (1 - 1 / expert) for layer in size.blocks) + in_adapter
        # Under LoRA a block has few gradients, unless its experts are adapted.
        block_gradients = block if self._trains_all else in_adapter
        frozen_vision = size.vision if self.spec.trainer.freeze_vision else 0
        trains_all = self._trains_all
        trained = size.weights - dropped - frozen_vision if trains_all else self._adapter
        weights = (_FLOAT32 * trained + itemsize * (frozen_vision if trains_all else size.weights)) / shard
        optimizer = (_TRAINED_BYTES - _FLOAT32) * trained / shard

        logits = 0 if self.role == "critic" else tokens * min(slice_width(int(tokens), self.compiles), size.vocabulary)
        # A slice exists raw and as a gradient. Uncompiled, it also has two copies in float32.
        logits *= 2 * itemsize if self.compiles else itemsize + 2 * _FLOAT32
        # FSDP keeps the weights outside the blocks gathered, plus the running block and a prefetched one.
        resident = itemsize * (root + 2 * block)
        fetching = itemsize * max(root, block) if shard > 1 else 0
        if self.role in FROZEN_ROLES:
            forward = [(resident + fetching, 0, 0), (resident, max(self._saved) / 2, 0), (resident, 0, logits)]
            return RankMemory(0, weights, 0, *max(forward, key=sum))

        kept = [self._kept(layer, plan.keeps, expert) for layer in size.blocks[: plan.layers]]
        held = sum(kept) + sum(self._saved[plan.layers :])
        # The last recomputed block runs again only when the blocks after it have given up their activations.
        in_backward = max(held, sum(kept[:-1]) + max(self._saved[: plan.layers], default=0))
        temporary = max(self._temporary(layer, expert) for layer in size.blocks)
        # The LM head's gradient stays in memory until the backward pass reaches the embeddings.
        lm_grad = itemsize * head if trains_all and self.role == "policy" else 0
        reducing = _FLOAT32 if ranks > 1 else itemsize

        def reduction(count: float) -> float:
            """Returns the bytes needed to reduce-scatter `count` gradients: the originals, a buffer and the result."""
            return count * (itemsize + reducing + _FLOAT32 / shard)

        at_head = held + tokens * size.hidden * (2 * _FLOAT32 + 4 * itemsize)
        peaks = [
            (resident + fetching, 0, 0),
            # The remaining entries are the backward pass's peaks: at the LM head, in a block, and while gradients are
            # reduced.
            (resident - itemsize * block + lm_grad, at_head, logits),
            (resident + lm_grad + reducing * block_gradients, in_backward + temporary, 0),
            (resident + lm_grad + reduction(block_gradients), held, 0),
            (reduction(root if trains_all else 0), 0, 0),
        ]
        return RankMemory(trained, weights, optimizer, *max(peaks, key=sum))

    @functools.cached_property
    def _adapter(self) -> int:
        return self.size.adapter(self.spec.trainer.lora) if self.role == "policy" else 0

    @functools.cached_property
    def _adapter_of_a_stack(self) -> float:
        """The number of LoRA weights on the experts of one layer."""
        lora = self.spec.trainer.lora
        stacks = sum(block.in_experts > 0 for block in self.size.blocks)
        if not (stacks and self._adapter and lora.adapts(EXPERTS)):
            return 0
        return lora.rank * self.size.lora_widths[EXPERTS] / stacks

    @property
    def _trains_all(self) -> bool:
        return self.role not in FROZEN_ROLES and not self._adapter

    @functools.cached_property
    def _saved(self) -> list[float]:
        """The bytes that each block holds for the backward pass, unless it is recomputed."""
        saved = []
        for index, block in enumerate(self.size.blocks):
            expected = self._saved_per_token(block)
            per_token = self.measured[index] if self.measured else expected
            # What the formula misses may belong to the copies of shared prefixes, so it counts for those too.
            per_key = self._saved_per_key(block) + max(per_token - expected, 0)
            saved.append(self.tokens * per_token + (self.keys - self.tokens) * per_key)
        return saved

    def _saved_per_key(self, block: BlockSize) -> float:
        """Counts what a block saves for each token of each sequence, shared or not."""
        # Without flash attention, which takes no float32, each query head gets its own copy of its keys and values.
        copied = block.queries if self.itemsize == _FLOAT32 and self.compiles else block.keys
        # The convolution saves its inputs, and the delta rule its outputs and a 64-wide table for each head.
        recurrent = self.itemsize * (2 * block.recurrent_inputs + block.recurrent_values / 2)
        if not self.compiles:
            recurrent += 3 * _FLOAT32 * block.recurrent_inputs
        return 2 * self.itemsize * copied + recurrent

    def _saved_per_token(self, block: BlockSize) -> float:
        hidden = self.size.hidden
        has_context = self.spec.trainer.mesh_sizes(self.spec.ranks_of(self.role))[1] > 1
        # Linear layers save their inputs, attention its queries and output, and a gate both of its factors.
        elements = 2 * hidden + (3 if has_context else 2) * block.queries + 2 * block.gates + 2 * block.recurrent_values
        elements += block.routed if self._trains_all or self._adapter_of_a_stack else 0
        if self.compiles:
            # Fused kernels save only their inputs, and in the compute dtype.
            elements += block.normalized + hidden + 3 * block.inner
            return self.itemsize * elements + self._saved_per_key(block)
        elements += (5 if block.routed else 4) * block.inner + (block.normalized if self._trains_all else 0)
        return self.itemsize * elements + _FLOAT32 * block.normalized + self._saved_per_key(block)

    def _kept(self, block: BlockSize, keeps: frozenset[Kept], expert: int) -> float:
        """Returns the bytes that a recomputed block holds: its input, and the results that it keeps."""
        elements = self.size.hidden
        if Kept.ATTENTION in keeps:
            elements += block.queries
        if Kept.EXCHANGE in keeps and expert > 1 and block.routed:
            elements += block.routed + self.size.hidden
        return self.tokens * self.itemsize * elements

    def _temporary(self, block: BlockSize, expert: int) -> float:
        """Returns the bytes of the gradients that exist at once within a block."""
        in_mlp = self.tokens * max(2 * block.inner, (3 if expert > 1 else 2) * block.routed)
        in_mixer = self.keys * (2 * block.keys + 4 * block.recurrent_inputs)
        if self.itemsize != _FLOAT32:
            # Flash attention sums the queries' gradient in float32, and has the keys' and values' for each query head.
            in_mixer += (4 * self.tokens + 2 * self.keys) * block.queries
        return self.itemsize * (2 * self.tokens * self.size.hidden + max(in_mlp, in_mixer))
