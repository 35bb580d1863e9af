"""The settings of a training run: every section, and the checks that span several."""

import math
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from baton.errors import describe_invalid
from baton.model.tool_calls import ParserName
from baton.runtime.paths import LocalPath
from baton.runtime.user_code import is_reference
from baton_trainer.builtin_losses import BUILTIN_LOSSES, CROSS_ENTROPY, SHARED_KEYS, reads_key

Fraction = Annotated[float, Field(ge=0, le=1)]
Label = Annotated[str, Field(pattern=r"^[\w-]+$")]
ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str | int | float) else value)
Sources = str | Annotated[list[str], Field(min_length=1)]
KlEstimator = Literal["k1", "abs", "k2", "k3"]

GROUP_ADVANTAGES = ("grpo", "grpo_passk", "rloo")
ADVANTAGES = (*GROUP_ADVANTAGES, "reinforce_plus_plus", "remax", "gae")
LOSSES = tuple(BUILTIN_LOSSES)
ENVIRONMENTS = ("single_turn", "tools", "agent", "tree_search", "self_play", "openenv")
REWARDS = ("math", "reasoning_gym")
HELPER_MODELS = ("classifier", "judge", "reference")
# A clip below this may be within reach of the numerical gap between an engine and the trainer.
_NARROW_CLIP = 0.01


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    def set_default(self, key: str, value: Any) -> None:
        """Gives a key that the user did not set another value. The key still counts as not set."""
        if key not in self.model_fields_set:
            object.__setattr__(self, key, value)


class Arguments(Section):
    """The base class that validates the `arguments` setting of a built-in component, such as an environment."""

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            raise ValueError(describe_invalid(error.errors())) from None


def builtin_or_file(*builtins: str) -> AfterValidator:
    def check(name: str) -> str:
        if name not in builtins and not is_reference(name):
            raise ValueError(f"{name!r} is not file.py:function, module:function or one of {', '.join(builtins)}")
        return name

    return AfterValidator(check)


class DataConfig(Section):
    # The training data is a file, reasoning-gym task, folder or hub dataset, or a list of these to concatenate. A
    # folder or hub dataset may end in `@split`.
    train: Sources | None = None
    validation: Sources | None = None
    # A dotted name such as `a.b` selects a nested column.
    prompt_key: str = "prompt"
    # This column holds the ground-truth answer. Default: `answer`, if there is such a column.
    answer_key: str | None = None
    # `method: sft` trains on this column, unless the prompt already ends with an assistant message.
    response_key: str = "response"
    # The columns of images and of tools. Default: `images` (or `image`) and `tools`, if present. "" means none.
    image_key: str | None = None
    tools_key: str | None = None
    # A Jinja template, or its file. It gets the row's columns, and the prompt as `content`.
    prompt_template: str | None = None
    system_prompt: str | None = None
    # Whether a plain-text prompt is wrapped as a user message. Default: yes, if the model has a chat template.
    chat: bool | None = None
    chat_template: str | None = None
    chat_template_arguments: dict[str, Any] = Field(default_factory=dict)
    # Default: the model's context length minus the longest allowed response.
    max_prompt_tokens: PositiveInt | None = None
    overlong: Literal["error", "drop"] = "error"
    shuffle: bool = True


RewardName = Annotated[str, builtin_or_file(*REWARDS)]


def _is_failure_rule(value: Any) -> Any:
    if isinstance(value, str) and value not in ("worst", "skip"):
        raise ValueError(f"it must be worst, skip or a number, not {value!r}")
    return value


FailureRule = Annotated[Literal["worst", "skip"] | float, BeforeValidator(_is_failure_rule)]


class RewardConfig(Section):
    # With a list of functions, the reward is their weighted sum. An empty list gives every sample 0.
    function: RewardName | list[RewardName] = "math"
    # These weight the reward functions, in order. Each defaults to 1.
    weights: Annotated[list[float], ONE_OR_MANY] | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    # Whether the reward function scores a list of samples per call. A `REWARD_TYPE` in its file overrides this.
    batch: bool = False
    workers: PositiveInt = 2
    timeout: PositiveFloat = 60
    # The reward of a sample on which the function times out, and of one on which it raises or exits. `worst` is 0, or
    # the group's lowest reward if that is less. `skip` leaves the sample out.
    on_timeout: FailureRule = "worst"
    on_error: FailureRule = "skip"
    # DAPO: over the last `overlong_tokens` of `sampling.max_tokens`, the reward falls by up to `overlong_penalty`.
    overlong_tokens: NonNegativeInt = 0
    overlong_penalty: NonNegativeFloat = 1.0

    @property
    def functions(self) -> list[str]:
        return [self.function] if isinstance(self.function, str) else self.function

    def rule_for(self, timed_out: bool) -> FailureRule:
        return self.on_timeout if timed_out else self.on_error


class EnvironmentConfig(Section):
    function: Annotated[str, builtin_or_file(*ENVIRONMENTS)] = "single_turn"
    arguments: dict[str, Any] = Field(default_factory=dict)
    # `timeout` is in seconds for each sample. The `single_turn` environment ignores it and `concurrency`.
    timeout: PositiveFloat = 1800
    concurrency: PositiveInt = 256

    @property
    def always_uses_reward(self) -> bool:
        return self.function in ENVIRONMENTS and self.function not in ("self_play", "openenv")


class HelperModelConfig(Section):
    # This names the helper model's class. Environments call a helper model, such as a reward model or a judge.
    function: Annotated[str, builtin_or_file(*HELPER_MODELS)] = "classifier"
    arguments: dict[str, Any] = Field(default_factory=dict)
    replicas: PositiveInt = 1
    gpu: bool = False  # If true, each copy of the helper model has a GPU of its own.
    batch_size: PositiveInt = 16
    # At most this many inputs to the helper model are queued or running. Further callers wait.
    queue: PositiveInt = 256
    # Seconds allowed for the helper model to process one batch.
    timeout: PositiveFloat = 300


class AdvantageConfig(Section):
    function: Annotated[str, builtin_or_file(*ADVANTAGES)] = "grpo"
    divide_by_std: bool = True
    gamma: Fraction = 1.0
    lam: Fraction = 1.0


class LossConfig(Section):
    """These defaults are PPO's, which a user's own loss also gets. `BUILTIN_LOSSES` has those of the others."""

    function: Annotated[str, builtin_or_file(*LOSSES)] = "ppo"
    average: Literal["token", "sequence"] = "token"
    clip_low: NonNegativeFloat = 0.2
    clip_high: NonNegativeFloat = 0.2
    clip_dual: Annotated[float, Field(gt=1)] = 3.0
    tau_positive: PositiveFloat = 1.0
    tau_negative: PositiveFloat = 1.05
    entropy_bonus: float = 0.0
    importance_cap: PositiveFloat = 2.0
    value_clip: PositiveFloat = 0.5

    @model_validator(mode="after")
    def _takes_its_own_defaults(self) -> Self:
        for key, value in self.own_defaults.items():
            self.set_default(key, value)
        return self

    @property
    def own_defaults(self) -> dict[str, Any]:
        builtin = BUILTIN_LOSSES.get(self.function)
        return builtin.defaults if builtin else {}

    @property
    def default_anchor(self) -> str:
        builtin = BUILTIN_LOSSES.get(self.function)
        return builtin.anchor if builtin else "rollout"

    @property
    def needs_trainer_anchor(self) -> bool:
        """Whether rounding alone would clip many samples, if the ratio were taken to the rollout's log-probs."""
        return self.default_anchor == "trainer" and min(self.clip_low, self.clip_high) < _NARROW_CLIP

    def read_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.model_dump().items() if reads_key(self.function, key)}

    def overridden(self, changes: dict[str, Any]) -> "LossConfig":
        """Applies a call's keys. Another `function` starts from its own defaults, and not from this loss's clips."""
        kept = self.model_dump()
        if changes.get("function", self.function) != self.function:
            kept = self.model_dump(include=set(SHARED_KEYS))
            if self.average != LossConfig(function=self.function).average:
                kept["average"] = self.average
        return LossConfig.model_validate(kept | changes)


def require_read(function: str, keys: Iterable[str]) -> None:
    """Raises ValueError if one of these keys of `loss` would have no effect under this loss."""
    unread = [f"loss.{key}" for key in sorted(keys) if not reads_key(function, key)]
    if unread:
        own = ", ".join(("average", *BUILTIN_LOSSES[function].reads))
        raise ValueError(f"{', '.join(unread)}: not read by the loss {function}, which takes only {own}")


class KlConfig(Section):
    coefficient: NonNegativeFloat = 0.0
    estimator: KlEstimator = "k3"  # Into the reward, the default is k1.
    into: Literal["loss", "reward"] = "loss"
    # If a target KL is set, the coefficient adapts to reach it over about `horizon` samples.
    target: PositiveFloat | None = None
    horizon: PositiveFloat = 10_000

    @model_validator(mode="after")
    def _rewards_take_k1(self) -> Self:
        # A reward is not differentiated, and then only k1 gives the policy gradient of the divergence.
        if self.into == "reward":
            self.set_default("estimator", "k1")
        return self


class DistillConfig(Section):
    teacher: str | None = None  # The teacher model must use the same tokenizer as the student.
    # A token's advantage falls by this much for each nat of its reverse KL.
    coefficient: PositiveFloat = 1.0


class OptimizerConfig(Section):
    learning_rate: NonNegativeFloat = 1e-6
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    schedule: Literal["constant", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    warmup_ratio: Fraction = 0.0
    final_ratio: Fraction = 0.0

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
    rank: NonNegativeInt = 0  # 0 turns LoRA off.
    alpha: PositiveFloat | None = None  # Default: twice the rank.
    # Names of linear layers. Default: all those of the language model's blocks that peft can adapt.
    targets: Annotated[list[str], ONE_OR_MANY] | None = None

    def adapts(self, layer: str) -> bool:
        return not self.targets or f".{layer}".endswith(tuple(f".{each}" for each in self.targets))


class RoleConfig(Section):
    # With None this model shares the policy's GPUs. With a number it gets that many ranks of its own.
    ranks: PositiveInt | None = None
    cpu_offload: bool = False


class CriticOptimizerConfig(OptimizerConfig):
    learning_rate: NonNegativeFloat = 1e-5


class CriticConfig(RoleConfig):
    model: str | None = None  # By default the critic starts from the same model as the policy.
    optimizer: CriticOptimizerConfig = Field(default_factory=CriticOptimizerConfig)
    # For this many first steps, only the critic is trained.
    warmup_steps: NonNegativeInt = 0


class TrainerConfig(Section):
    ranks: NonNegativeInt = 1
    # How many ranks shard one copy of the model. Further ranks hold more copies (HSDP). Default: all ranks.
    shard_size: PositiveInt | None = None
    # How many ranks split each micro-batch's tokens (Ulysses).
    context_parallel: PositiveInt = 1
    expert_parallel: PositiveInt = 1
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    micro_batch_tokens: PositiveInt = 4096
    # Whether the model's blocks are compiled. `auto` compiles on a GPU.
    compile: bool | Literal["auto"] = "auto"
    # Whether blocks are recomputed in the backward pass. `auto` recomputes only as many as a GPU's memory requires.
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    cpu_offload: bool = False
    # This names the transformers attention implementation for vision towers, and for models without sequence packing.
    attention: str | None = None
    # Unless this is false, sequences are packed if a start-up check shows that the model's outputs stay the same.
    packing: bool | None = None
    freeze_vision: bool = False
    lora: LoraConfig = Field(default_factory=LoraConfig)
    reference: RoleConfig = Field(default_factory=RoleConfig)
    teacher: RoleConfig = Field(default_factory=RoleConfig)
    critic: CriticConfig = Field(default_factory=CriticConfig)

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if not self.ranks:  # `ranks: 0` means an already running trainer, which checks these sizes itself.
            return self
        for name in ("shard_size", "context_parallel"):
            if self.ranks % (getattr(self, name) or 1):
                raise ValueError(f"{name} is {getattr(self, name)}, which does not divide ranks, {self.ranks}")
        if (shard_size := self.shard_size or self.ranks) % self.expert_parallel:
            whole = "shard_size" if self.shard_size else "ranks"
            raise ValueError(f"expert_parallel is {self.expert_parallel}, which does not divide {whole}, {shard_size}")
        if self.context_parallel > 1 and self.packing is False:
            raise ValueError("context_parallel cuts packed micro-batches, so packing cannot be false")
        return self

    def compiles(self, on_gpu: bool) -> bool:
        return on_gpu if self.compile == "auto" else self.compile

    def mesh_sizes(self, ranks: int) -> tuple[int, int, int]:
        """Returns the FSDP, context-parallel and expert-parallel sizes, reduced where needed to divide `ranks`."""
        shard = math.gcd(self.shard_size or ranks, ranks)
        return shard, math.gcd(self.context_parallel, ranks), math.gcd(self.expert_parallel, shard)


class UpdateConfig(Section):
    interrupt: Literal["abort", "keep", "drain"] = "abort"
    transport: Literal["auto", "shared", "nccl", "gloo", "grpc"] = "auto"
    bucket_megabytes: float = Field(default=256, gt=0, le=16384)
    delta: bool = False
    # Lets a LoRA adapter that a replica cannot apply be merged into 16-bit weights, which rounds part of it away.
    lossy_merge: bool = False


class BatchConfig(Section):
    prompts: PositiveInt = 32
    group_size: PositiveInt = 8
    # Prompts in an optimizer step. Default: all of them.
    mini_batch_prompts: PositiveInt | None = None
    ppo_epochs: PositiveInt = 1
    # This chooses the importance ratio's old log-probs: those from generation, or the trainer's before the step.
    # Under `gspo` the default is `trainer`.
    anchor: Literal["rollout", "trainer"] = "rollout"
    # The run stops if the mean gap between trainer and rollout log-probs exceeds this value times (1 + the batch's mean
    # age in steps).
    max_logprob_gap: PositiveFloat | None = 0.3
    # On the same weights and tokens, a replica may be this many times as far from the trainer as it was at the start.
    replica_tolerance: float | None = Field(default=6.0, gt=1)
    # If true, a step's longest prompts are generated first, so that they do not hold up the step.
    longest_first: bool = False


class FilterConfig(Section):
    """DAPO's dynamic sampling: a group that is filtered out is replaced by one for a new prompt."""

    equal_rewards: bool = False
    # A group is dropped unless the mean of the reward named `key` is strictly between `low` and `high`.
    low: float | None = None
    high: float | None = None
    key: str = "overall"
    # The run stops once the filter has dropped `patience * batch.prompts` prompt groups in a row.
    patience: PositiveInt = 20


class SamplingConfig(Section):
    max_tokens: PositiveInt = 512
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    top_p: float = 1.0
    top_k: int = 0
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], ONE_OR_MANY] = Field(default_factory=list)

    @model_validator(mode="after")
    def _untruncated(self) -> Self:
        if self.top_p != 1 or self.top_k > 0:
            raise ValueError(
                "top_p and top_k cannot be used in training: the trainer scores the whole distribution, "
                "so every importance ratio would be wrong; they are allowed under validation"
            )
        return self


class ValidationConfig(Section):
    every: PositiveInt | None = None  # Steps between validations. The run always validates at its end.
    before: bool = True
    samples: PositiveInt = 1
    temperature: float = Field(default=0.0, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: NonNegativeInt = 0
    max_tokens: PositiveInt | None = None  # Default: `sampling.max_tokens`.
    limit: PositiveInt | None = None
    show: NonNegativeInt = 3


class CheckpointConfig(Section):
    # A run saves every `every` steps, every `minutes` minutes, at its end, and on SIGINT, SIGTERM or SIGHUP.
    every: PositiveInt | None = None
    minutes: PositiveFloat | None = 15
    keep: PositiveInt = 2


class LoggingConfig(Section):
    samples: NonNegativeInt = 2  # How many groups per step are logged in full for `baton report`.
    tensorboard: bool = False
    wandb: str | None = None  # The W&B project's name.
    mlflow: str | None = None

    @property
    def trackers(self) -> list[str]:
        return [name for name in ("tensorboard", "wandb", "mlflow") if getattr(self, name)]


class DatasetConfig(Section):
    """One dataset's settings. Keys that are not set come from the top level of the run's config."""

    ratio: PositiveInt = 1
    data: DataConfig = Field(default_factory=DataConfig)
    reward: RewardConfig = Field(default_factory=RewardConfig)
    environment: EnvironmentConfig = Field(default_factory=EnvironmentConfig)

    def over(self, defaults: "DatasetConfig") -> "DatasetConfig":
        sections = {}
        for name in ("data", "reward", "environment"):
            own = getattr(self, name).model_dump(exclude_unset=True)
            unbound: dict[str, Any] = {}
            if "function" in own:  # A dataset that sets its own `function` inherits no `arguments` or `weights`.
                unbound = {"arguments": {}} | ({"weights": None} if name == "reward" else {})
            sections[name] = getattr(defaults, name).model_copy(update=unbound | own)
        return self.model_copy(update=sections)


class TrainingConfig(Section):
    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    run_dir: LocalPath
    method: Literal["rl", "sft", "distill"] = "rl"
    # The run ends when it reaches `steps` or `epochs`. With neither, it makes one pass over the data.
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)
    max_staleness: NonNegativeInt = 1
    # Whether a step waits for an unfinished group that would exceed `max_staleness` by the next step, or drops it.
    # Dropping is biased against long responses.
    slow_groups: Literal["wait", "drop"] = "wait"
    image_options: dict[str, Any] = Field(default_factory=dict)
    tool_parser: ParserName = "auto"

    data: DataConfig = Field(default_factory=DataConfig)
    reward: RewardConfig = Field(default_factory=RewardConfig)
    environment: EnvironmentConfig = Field(default_factory=EnvironmentConfig)
    datasets: dict[Label, DatasetConfig] = Field(default_factory=dict)
    models: dict[Label, HelperModelConfig] = Field(default_factory=dict)
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    batch: BatchConfig = Field(default_factory=BatchConfig)
    filter: FilterConfig = Field(default_factory=FilterConfig)
    advantage: AdvantageConfig = Field(default_factory=AdvantageConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    kl: KlConfig = Field(default_factory=KlConfig)
    distill: DistillConfig = Field(default_factory=DistillConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    update: UpdateConfig = Field(default_factory=UpdateConfig)
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)

    @field_validator("revision", "run_dir", mode="before")
    @classmethod
    def _name_as_typed(cls, name: Any) -> Any:
        if isinstance(name, float):  # YAML reads the tag 1.10 as 1.1, and the commit 12e4567 as infinity.
            raise ValueError(f"it reads as the number {name}; put it in quotes")
        return str(name) if type(name) is int else name

    @model_validator(mode="after")
    def _fits_its_method(self) -> Self:
        if (self.method == "distill") != (self.distill.teacher is not None):
            raise ValueError("distill.teacher must be set with method: distill, and only then")
        if self.method != "sft" and self.loss.function == CROSS_ENTROPY:
            raise ValueError("loss.function: cross_entropy ignores rewards; for supervised training, set method: sft")
        if self.method == "sft" and (self.kl.coefficient or self.advantage.function == "gae"):
            raise ValueError("method: sft has no reference and no critic; leave out kl and advantage")
        if self.method != "rl" and "function" not in self.reward.model_fields_set:
            self.reward = self.reward.model_copy(update={"function": []})
        if self.method == "distill" and "temperature" not in self.validation.model_fields_set:
            # Distillation validates on sampled responses, since greedy ones would bias its estimate of the KL to the
            # teacher.
            self.validation = self.validation.model_copy(update={"temperature": self.sampling.temperature})
        for reward in (each.reward for each in self.sources.values()):
            if reward.weights is not None and len(reward.weights) != len(reward.functions):
                raise ValueError(f"reward.weights: got {len(reward.weights)} for {len(reward.functions)} functions")
            if self.method == "rl" and not reward.functions:
                raise ValueError("reward.function: reinforcement learning needs at least one")
        return self

    @model_validator(mode="after")
    def _fits_its_loss(self) -> Self:
        function = CROSS_ENTROPY if self.method == "sft" else self.loss.function
        if "function" in self.loss.model_fields_set and self.loss.function != function:
            raise ValueError(f"loss.function: method: sft trains with {CROSS_ENTROPY}; leave this key out")
        require_read(function, self.loss.model_fields_set)
        self.batch = self.batch.model_copy()
        self.batch.set_default("anchor", self.loss.default_anchor)
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        one_each = self.has_reward and any(each.environment.function == "single_turn" for each in self.sources.values())
        if (
            self.batch.group_size == 1
            and one_each
            and (self.advantage.function in GROUP_ADVANTAGES or self.filter.equal_rewards)
        ):
            raise ValueError(
                f"batch.group_size: {self.advantage.function} and the filter compare samples, so they need at least 2"
            )
        if any(each.reward.overlong_tokens > self.sampling.max_tokens for each in self.sources.values()):
            raise ValueError("reward.overlong_tokens is more than sampling.max_tokens")
        if self.kl.target and not self.kl.coefficient:
            raise ValueError("kl.target needs a kl.coefficient above 0 to start from")
        if self.trainer.context_parallel > 1 and any(each.data.image_key for each in self.sources.values()):
            raise ValueError("trainer.context_parallel: it cannot be used with images (data.image_key)")
        return self

    @property
    def has_reward(self) -> bool:
        scores = (each.reward.functions or not each.environment.always_uses_reward for each in self.sources.values())
        return self.method != "sft" and any(scores)

    @property
    def has_held_out_loss(self) -> bool:
        return self.method != "rl"

    @property
    def passes(self) -> int | None:
        return self.epochs or (None if self.steps else 1)

    @property
    def sources(self) -> dict[str, DatasetConfig]:
        """Returns each dataset's full settings by name. Without `datasets` there is one, with an empty name."""
        plain = DatasetConfig(data=self.data, reward=self.reward, environment=self.environment)
        return {name: dataset.over(plain) for name, dataset in self.datasets.items()} or {"": plain}


def flattened(settings: dict[str, Any], whole: tuple[str, ...] = (), prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields dotted keys and their values. The sections named in `whole` are not flattened."""
    for key, value in settings.items():
        if isinstance(value, dict) and value and f"{prefix}{key}" not in whole:
            yield from flattened(value, whole, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
