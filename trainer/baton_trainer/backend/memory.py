"""An estimate of a rank's peak memory, from the model's config alone.

It counts the tensors that exist at the peaks of a pass over one micro-batch. The factors for temporary
tensors come from torch's memory tracker, and a test compares the total with that tracker.
"""

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from baton.model import pretrained
from baton_trainer.backend.model import LOGITS_PER_CHUNK, blocks_of
from baton_trainer.backend.packing import GROWTH, KEYS_PER_TOKEN
from baton_trainer.backend.parallelism import experts_of
from baton_trainer.backend.spec import FROZEN_ROLES, BackendSpec
from baton_trainer.config import LoraConfig

_FLOAT32 = 4
# A trained weight has a float32 value, a gradient and two moments. A checkpoint leaves the gradient out.
_TRAINED_BYTES, SAVED_BYTES = 4 * _FLOAT32, 3 * _FLOAT32


@dataclass(frozen=True)
class ModelSize:
    """A model's sizes, counted in tensor elements. A "block" is its largest transformer layer."""

    weights: int
    layers: int
    hidden: int
    vocabulary: int
    outside_blocks: int  # This counts the parameters of the embeddings, the LM head and any vision tower.
    vision: int
    is_tied: bool
    block: int
    block_experts: int
    experts: int
    # For each linear layer's name, in_features + out_features summed over all blocks, which sizes a LoRA adapter.
    linear_layers: dict[str, int]
    # The fields below count one block's activations per token: queries, keys, norm inputs, the MLP's intermediate
    # layer, and the copies of the hidden state that go to experts.
    queries: int
    keys: int
    normalized: int
    inner: int
    routed: int

    @classmethod
    def of(cls, config: Any) -> Self:
        with torch.device("meta"):
            model = pretrained.model_class(config)._from_config(copy.deepcopy(config))
        text, blocks = config.get_text_config(), blocks_of(model) or [model]
        hidden, block = text.hidden_size, max(blocks, key=_count)
        heads = getattr(text, "num_attention_heads", None) or 1
        head_size = getattr(text, "head_dim", None) or hidden // heads
        queries, keys = heads * head_size, (getattr(text, "num_key_value_heads", None) or heads) * head_size
        linear_layers: dict[str, int] = {}
        for name, module in (named for each in blocks for named in each.named_modules()):
            if isinstance(module, nn.Linear):
                linear_layers[name] = linear_layers.get(name, 0) + module.in_features + module.out_features
        stacks = experts_of(block)
        in_experts = sum(map(_count, stacks))
        chosen = (getattr(text, "num_experts_per_tok", None) or 1) if stacks else 0
        # A token uses only its chosen experts, so the other experts' weights add no activations.
        in_use = _count(block) - in_experts + sum(chosen * _count(each) // each.num_experts for each in stacks)
        norms = [name for name, module in block.named_modules() if "Norm" in type(module).__name__]
        return cls(
            weights=_count(model),
            layers=len(blocks),
            hidden=hidden,
            vocabulary=text.vocab_size,
            outside_blocks=_count(model) - sum(map(_count, blocks)),
            vision=_count(model.base_model) - _count(model.get_decoder()) if hasattr(config, "vision_config") else 0,
            is_tied=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
            block=_count(block),
            block_experts=in_experts,
            experts=stacks[0].num_experts if stacks else 0,
            linear_layers=linear_layers,
            queries=queries,
            keys=keys,
            normalized=sum(queries if "q_norm" in name else keys if "k_norm" in name else hidden for name in norms),
            inner=max(in_use - 2 * hidden * (queries + keys), 0) // (3 * hidden),
            routed=chosen * hidden,
        )

    def adapter(self, lora: LoraConfig) -> int:
        return lora.rank * sum(width for name, width in self.linear_layers.items() if lora.adapts(name))


@dataclass(frozen=True)
class Samples:
    """The longest prompt and response of a training step, in tokens, and its group size and group count."""

    prompt: int
    response: int
    group_size: int
    groups: int

    def micro_batch(self, budget: int) -> tuple[float, float]:
        """Estimates the largest micro-batch's token and key counts.

        A shared prompt counts once as tokens, but once per sample as attention keys.
        """
        longest, shared = self.prompt + self.response, self.prompt + self.group_size * self.response
        if longest > budget:
            # A sample over the token budget gets an oversized micro-batch, to which samples of the same prompt may add
            # `GROWTH` times its length.
            grown = longest * (1 + GROWTH) if self.group_size > 1 else longest
            return grown, grown
        tokens = min(budget, self.groups * shared)
        together = min((tokens - self.prompt) / self.response, self.group_size)
        return tokens, tokens * min(together * longest / (self.prompt + together * self.response), KEYS_PER_TOKEN)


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


def rank_memory(size: ModelSize, role: str, spec: BackendSpec, samples: Samples, itemsize: int) -> RankMemory:
    config, ranks = spec.trainer, spec.roles[role].ranks or spec.trainer.ranks
    shard, context, expert = config.mesh_sizes(ranks)
    head = size.vocabulary * size.hidden
    dropped = head if role == "critic" and not size.is_tied else 0
    root, block = size.outside_blocks - dropped, size.block - size.block_experts * (1 - 1 / expert)
    adapter = size.adapter(config.lora) if role == "policy" else 0
    trains_all = role not in FROZEN_ROLES and not adapter
    frozen_vision = size.vision if config.freeze_vision else 0
    trained = size.weights - dropped - frozen_vision if trains_all else adapter
    weights = (_FLOAT32 * trained + itemsize * (frozen_vision if trains_all else size.weights)) / shard
    optimizer = (_TRAINED_BYTES - _FLOAT32) * trained / shard

    tokens, keys = (each / context for each in samples.micro_batch(config.micro_batch_tokens * context))
    # The backward pass needs each norm's float32 input, attention's queries and output, and four MLP activations.
    elements = 2 * size.hidden + (3 if context > 1 else 2) * size.queries + 4 * size.inner + size.routed
    if trains_all:
        elements += size.normalized + size.routed
    per_layer = tokens * (_FLOAT32 * size.normalized + itemsize * elements) + keys * itemsize * 2 * size.keys
    temporary = tokens * itemsize * (2 * size.hidden + max(2 * size.inner, (3 if expert > 1 else 2) * size.routed))
    chunk = 0 if role == "critic" else min(LOGITS_PER_CHUNK, tokens * size.vocabulary) * _FLOAT32
    # FSDP keeps the weights outside the blocks gathered, plus the running block and a prefetched one.
    resident = itemsize * (root + 2 * block)
    fetching = itemsize * max(root, block) if shard > 1 else 0
    if role in FROZEN_ROLES:
        forward = [(resident + fetching, 0, 0), (resident, per_layer / 2, 0), (resident, 0, 3 * chunk)]
        return RankMemory(0, weights, 0, *max(forward, key=sum))

    recomputed = per_layer if config.gradient_checkpointing else 0
    kept = size.layers * (tokens * itemsize * size.hidden if recomputed else per_layer)
    # The LM head's gradient stays in memory until the backward pass reaches the embeddings.
    lm_grad = itemsize * head if trains_all and role == "policy" else 0
    reducing = _FLOAT32 if ranks > 1 else itemsize

    def reduction(count: float) -> float:
        """Returns the bytes needed to reduce-scatter `count` gradients: the originals, a buffer and the result."""
        return count * (itemsize + reducing + _FLOAT32 / shard) if trains_all else 0

    peaks = [
        (resident + fetching, 0, 0),
        # The remaining entries are the backward pass's peaks: at the LM head, in a block, and while gradients are
        # reduced.
        (resident - itemsize * block + 2 * lm_grad, kept + tokens * size.hidden * (_FLOAT32 + 4 * itemsize), 4 * chunk),
        (resident + lm_grad + (reducing * block if trains_all else 0), kept + recomputed + temporary, 0),
        (resident + lm_grad + reduction(block), kept, 0),
        (reduction(root), 0, 0),
    ]
    return RankMemory(trained, weights, optimizer, *max(peaks, key=sum))


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
