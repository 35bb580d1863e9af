"""The settings of the trainer's ranks, their optimizer, and the weight updates that they send."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from baton.weights.transports import TRANSPORT_CHOICES
from baton_trainer.config.section import AUTO_IF_UNSET, ONE_OR_MANY, Fraction, Section, without_auto

EXPERTS = "experts"  # As a target of LoRA, this stands for both matrices of every routed expert.
# vLLM folds this layer of multi-head latent attention into its kernel's own weights, where an adapter may not reach.
_ABSORBED = "kv_b_proj"


class OptimizerConfig(Section):
    """AdamW and its schedule."""

    learning_rate: NonNegativeFloat = 1e-6
    """AdamW's, at its peak. It changes once a step, not once a mini-batch."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's."""
    max_grad_norm: PositiveFloat = 1.0
    """A gradient is scaled down to this norm."""
    schedule: Literal["constant", "cosine"] = "constant"
    """The rate after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises."""
    warmup_ratio: Fraction = 0.0
    """The same as a share of all steps, if `warmup_steps` is 0."""
    final_ratio: Fraction = 0.0
    """`cosine` falls to this share of the rate."""

    def rate_at(self, step: int, total_steps: int) -> float:
        """Steps count from 1. Warm-up starts above zero, so the first batch is not wasted."""
        warmup = self.warmup_steps or int(self.warmup_ratio * total_steps)
        if step <= warmup:
            return self.learning_rate * step / warmup
        if self.schedule == "constant":
            return self.learning_rate
        progress = min((step - warmup - 1) / max(total_steps - warmup, 1), 1)
        cosine = (1 + math.cos(math.pi * progress)) / 2
        return self.learning_rate * (self.final_ratio + (1 - self.final_ratio) * cosine)


class LoraConfig(Section):
    """A low-rank adapter, trained in place of the weights."""

    rank: NonNegativeInt = 0
    """0 trains every weight."""
    alpha: PositiveFloat | None = None
    """Unset, twice the rank."""
    targets: Annotated[list[str], ONE_OR_MANY] | None = None
    """Names such as `[q_proj, v_proj, experts]`. Unset, the blocks' linear layers and [a mixture's
    experts](training.md#lora); a resumed run keeps those of its checkpoint.
    """

    def adapts(self, layer: str) -> bool:
        """`layer` is the path of a linear layer, or `EXPERTS`."""
        if not self.targets:
            return layer.rpartition(".")[2] != _ABSORBED
        return f".{layer}".endswith(tuple(f".{target}" for target in self.targets))


class RoleConfig(Section):
    """Where a model other than the policy runs."""

    ranks: PositiveInt | None = None
    """Unset, the role shares the policy's GPUs."""
    cpu_offload: bool = False
    """Keeps this model on the host."""


class CriticOptimizerConfig(OptimizerConfig):
    """The critic's optimizer, which has a higher rate."""

    learning_rate: NonNegativeFloat = 1e-5
    """The critic's."""


class CriticConfig(RoleConfig):
    """The value model."""

    model: str | None = None
    """Unset, the policy's. One with another tokenizer is refused."""
    optimizer: CriticOptimizerConfig = Field(default_factory=CriticOptimizerConfig)
    """The keys of `optimizer`, with a `learning_rate` of 1e-5."""
    warmup_steps: NonNegativeInt = 0
    """Steps in which only the critic learns."""


class TrainerConfig(Section):
    """The ranks that train: their layout, precision and memory."""

    ranks: NonNegativeInt = Field(default=1, json_schema_extra=AUTO_IF_UNSET)
    """The policy's. `auto` is [chosen](fitting.md#the-automatic-layout) for this machine's GPUs, and otherwise 1."""
    shard_size: PositiveInt | None = None
    """Ranks in one sharded copy of the model; see [parallelism](scaling.md#parallelism). Unset, all."""
    context_parallel: PositiveInt = 1
    """Ranks that share each micro-batch's tokens."""
    expert_parallel: PositiveInt = 1
    """Ranks over which each layer's experts are spread."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """`auto` is bfloat16 on a GPU, and for a bfloat16 model on a CPU that has it; else float32."""
    micro_batch_tokens: PositiveInt = 4096
    """Distinct tokens for each rank and pass. A longer sample gets a pass of its own."""
    compile: bool | Literal["auto"] = "auto"
    """Whether to [compile the model's blocks](scaling.md#the-fused-path). `auto` does so on a GPU."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """[Recomputes layers](scaling.md#recomputation) in the backward pass: `true` all, `false` none, `auto` as many as a
    GPU's memory requires.
    """
    routing_replay: bool | Literal["auto"] = "auto"
    """A mixture's tokens [go to the experts that sampled them](training.md#routing-replay). Where no routes come,
    `auto` is off, and `true` stops the run.
    """
    cpu_offload: bool = False
    """Keeps weights, gradients and optimizer state on the host."""
    attention: str | None = None
    """The transformers attention implementation for a vision tower, and on the plain path."""
    packing: bool | None = None
    """Unset, it is on if the model passes the probe. `false` asks for [the plain
    path](scaling.md#the-probe-and-the-plain-path). `true` cannot overrule the probe.
    """
    freeze_vision: bool = False
    """Leaves the vision tower untrained."""
    lora: LoraConfig = Field(default_factory=LoraConfig)
    reference: RoleConfig = Field(default_factory=RoleConfig)
    teacher: RoleConfig = Field(default_factory=RoleConfig)
    critic: CriticConfig = Field(default_factory=CriticConfig)

    @model_validator(mode="before")
    @classmethod
    def _auto_is_unset(cls, settings: Any) -> Any:
        return without_auto(settings, "ranks")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "ranks" in self.model_fields_set:  # Otherwise the launcher checks, once it has chosen them.
            self.require_divisible()
        if self.context_parallel > 1 and self.packing is False:
            raise ValueError("context_parallel cuts packed micro-batches, so packing cannot be false")
        return self

    def require_divisible(self) -> None:
        if not self.ranks:  # `ranks: 0` means an already running trainer, which checks these sizes itself.
            return
        for name in ("shard_size", "context_parallel"):
            if self.ranks % (getattr(self, name) or 1):
                raise ValueError(f"{name} is {getattr(self, name)}, which does not divide ranks, {self.ranks}")
        shard_size = self.shard_size or self.ranks
        if shard_size % self.expert_parallel:
            whole = "shard_size" if self.shard_size else "ranks"
            raise ValueError(f"expert_parallel is {self.expert_parallel}, which does not divide {whole}, {shard_size}")

    @property
    def ranks_multiple(self) -> int:
        """The kinds of parallelism need a number of ranks that is a multiple of this."""
        return math.lcm(self.shard_size or 1, self.context_parallel, self.expert_parallel)

    def compiles(self, on_gpu: bool) -> bool:
        return on_gpu if self.compile == "auto" else self.compile

    def mesh_sizes(self, ranks: int) -> tuple[int, int, int]:
        """Returns the FSDP, context-parallel and expert-parallel sizes, reduced where needed to divide `ranks`."""
        shard = math.gcd(self.shard_size or ranks, ranks)
        return shard, math.gcd(self.context_parallel, ranks), math.gcd(self.expert_parallel, shard)


class UpdateConfig(Section):
    """How new weights reach the replicas."""

    interrupt: Literal["abort", "keep", "drain"] = "abort"
    """What a commit does to running requests; see [architecture](architecture.md#an-update)."""
    transport: Literal[TRANSPORT_CHOICES] = "auto"  # type: ignore[valid-type]
    """How the bytes travel; see [transports](architecture.md#transports)."""
    bucket_megabytes: float = Field(default=256, gt=0, le=16384)
    """The size of one transfer. Not for `shared`."""
    delta: bool = False
    """Sends only what changed. That pays only on [slow links](performance.md#deltas-and-adapters), and `transport:
    auto` does it only there. Not for `shared`.
    """
    lossy_merge: bool = False
    """Lets an [adapter](architecture.md#lora) that a replica cannot apply be merged into 16-bit weights, which rounds
    part of it away.
    """
