"""A training run's settings as a whole."""

import inspect
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, PrivateAttr, field_validator, model_validator

from baton.model.tool_calls import ParserName
from baton.runtime.paths import LocalPath, is_url
from baton_trainer.config.backend import OptimizerConfig, TrainerConfig, UpdateConfig
from baton_trainer.config.data import DataConfig, DatasetConfig, EnvironmentConfig, HelperModelConfig, RewardConfig
from baton_trainer.config.objective import AdvantageConfig, DistillConfig, KlConfig, LossConfig
from baton_trainer.config.records import CheckpointConfig, LoggingConfig, ValidationConfig
from baton_trainer.config.sandbox import SandboxConfig
from baton_trainer.config.section import Section, builtin_or_file, check_storage_url
from baton_trainer.config.step import BatchConfig, FilterConfig, SamplingConfig
from baton_trainer.parts import CROSS_ENTROPY, METHOD_BASE_CLASS, METHODS, load_part

Label = Annotated[str, Field(pattern=r"^[\w-]+$")]
# FP8 alone puts a small model's log-probabilities 0.15 from the trainer's, which is half of the usual limit.
_QUANTIZED_MAX_LOGPROB_GAP = 0.6


def _check_if_url(name: str) -> str:
    return check_storage_url(name) if is_url(name) else name


class TrainingConfig(Section):
    """All that the training loop reads, with the checks that span several sections."""

    model: str
    """A folder, a Hugging Face name, or a [peft adapter's folder](training.md#starting-from-an-adapter)."""
    revision: str | None = None
    """The hub model's branch, tag or commit, on replicas and trainer alike. A run [stays at the
    commit](runs.md#the-base-model) that it names at the start.
    """
    trust_remote_code: bool = False
    """Runs the code that comes with the model."""
    run_dir: LocalPath
    """Set it to be able to resume. Unset, `runs/NAME-TIME`. It is a local path; a URL is refused."""
    resume_from: Annotated[str, AfterValidator(_check_if_url)] | None = None
    """Another run's checkpoint, folder or mirror, from which this one [branches](runs.md#branching-a-run)."""
    method: Annotated[str, builtin_or_file(*METHODS)] = "rl"
    """`rl`, `sft`, `distill` or `file.py:Class`; see [methods](methods.md)."""
    method_arguments: dict[str, Any] = Field(default_factory=dict)
    """Keywords for [your own method](methods.md#your-own-method)."""
    steps: PositiveInt | None = None
    """The run ends at `steps` or `epochs`, whichever comes first. With neither, after one pass over the data."""
    epochs: PositiveInt | None = None
    """Passes over the data."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """For the data's order, new weights, and the sampling of a synchronous run."""
    max_staleness: NonNegativeInt = 1
    """How many steps generation may run ahead, and so how old a trained token may be. 0 is synchronous."""
    slow_groups: Literal["wait", "carry", "drop"] = "wait"
    """What a step does about a group that would grow too old; see [staleness](training.md#staleness)."""
    max_carry: PositiveInt = 8
    """With `carry`, a step waits for a group that would grow older than so many steps."""
    image_options: dict[str, Any] = Field(default_factory=dict)
    """Arguments for a vision model's processor, on replicas and trainer alike."""
    tool_parser: ParserName = "auto"
    """How the model writes [tool calls](chat-formats.md#tool-calls)."""

    data: DataConfig = Field(default_factory=DataConfig)
    reward: RewardConfig = Field(default_factory=RewardConfig)
    environment: EnvironmentConfig = Field(default_factory=EnvironmentConfig)
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig)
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
    _rollout_quantization: str = PrivateAttr(default="")

    @field_validator("revision", "run_dir", mode="before")
    @classmethod
    def _name_as_typed(cls, name: Any) -> Any:
        if isinstance(name, float):  # YAML reads the tag 1.10 as 1.1, and the commit 12e4567 as infinity.
            raise ValueError(f"it reads as the number {name}; put it in quotes")
        return str(name) if type(name) is int else name

    @model_validator(mode="after")
    def _fits_its_method(self) -> Self:
        method = self.method_class
        try:
            inspect.signature(method).bind("config", "backend", "total_steps", **self.method_arguments)
        except TypeError as error:
            raise ValueError(f"method_arguments: they do not fit {self.method}: {error}") from None
        if method.needs_teacher != (self.distill.teacher is not None):
            raise ValueError("distill.teacher must be set with method: distill, and only then")
        if method.generates and self.loss.function == CROSS_ENTROPY:
            raise ValueError("loss.function: cross_entropy ignores rewards; for supervised training, set method: sft")
        if not method.generates and (self.kl.coefficient or self._estimator_is_for_rl_alone()):
            raise ValueError(f"method: {self.method} has no reference and no critic; leave out kl and advantage")
        if not method.needs_reward and "function" not in self.reward.model_fields_set:
            self.reward = self.reward.model_copy(update={"function": []})
        if method.needs_teacher and "temperature" not in self.validation.model_fields_set:
            # Distillation validates on sampled responses, since greedy ones would bias its estimate of the KL to the
            # teacher.
            self.validation = self.validation.model_copy(update={"temperature": self.sampling.temperature})
        for reward in (dataset.reward for dataset in self.sources.values()):
            if reward.weights is not None and len(reward.weights) != len(reward.functions):
                raise ValueError(f"reward.weights: got {len(reward.weights)} for {len(reward.functions)} functions")
            if method.needs_reward and not reward.functions:
                raise ValueError("reward.function: reinforcement learning needs at least one")
        return self

    @model_validator(mode="after")
    def _fits_its_loss(self) -> Self:
        function = self.loss.function if self.generates else CROSS_ENTROPY
        if "function" in self.loss.model_fields_set and self.loss.function != function:
            raise ValueError(f"loss.function: method: {self.method} trains with {CROSS_ENTROPY}; leave this key out")
        if self.loss.is_built_in:
            LossConfig(function=function).require_read(self.loss.model_fields_set)
            self._take_defaults_of_loss()
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.advantage.is_built_in:
            self._require_groups_to_compare()
        if any(source.reward.overlong_tokens > self.sampling.max_tokens for source in self.sources.values()):
            raise ValueError("reward.overlong_tokens is more than sampling.max_tokens")
        if self.filter.retire_after and not self.has_reward:
            raise ValueError("filter.retire_after compares rewards, and this run has none; leave this key out")
        if self.kl.target and not self.kl.coefficient:
            raise ValueError("kl.target needs a kl.coefficient above 0 to start from")
        if self.trainer.context_parallel > 1 and any(source.data.image_key for source in self.sources.values()):
            raise ValueError("trainer.context_parallel: it cannot be used with images (data.image_key)")
        return self

    def load_parts(self) -> None:
        """Imports a user's loss and estimator, and does for them what validation has done for built-in ones."""
        self.advantage.build()
        self.loss.build()
        if not self.loss.is_built_in:
            self.loss.require_read(self.loss.model_fields_set)
            self._take_defaults_of_loss()
        self._require_groups_to_compare()

    @property
    def rollout_quantization(self) -> str:
        """How the replicas are known to quantize their weights. Empty if they are not."""
        return self._rollout_quantization

    def expect_quantized_rollouts(self, quantization: str) -> None:
        """Such replicas sample from another distribution than the trainer's, so some defaults change."""
        self._rollout_quantization = quantization
        self.batch = self.batch.model_copy()
        self.batch.set_default("anchor", "trainer")
        self.batch.set_default("max_logprob_gap", _QUANTIZED_MAX_LOGPROB_GAP)

    def describe_quantization(self) -> str:
        if self.batch.anchor == "trainer":
            correction = f"tokens get importance weights of at most {self.loss.importance_cap:g}"
        else:
            correction = "the loss's own ratio takes in the gap"
        return f"rollouts: quantized to {self.rollout_quantization}; {correction} (batch.anchor: {self.batch.anchor})"

    def _estimator_is_for_rl_alone(self) -> bool:
        return not self.advantage.is_built_in or self.advantage.part_class.needs_critic

    def _take_defaults_of_loss(self) -> None:
        self.loss.set_default("average", self.loss.part_class.average)
        self.batch = self.batch.model_copy()
        self.batch.set_default("anchor", "trainer" if self.rollout_quantization else self.loss.part_class.anchor)

    def _require_groups_to_compare(self) -> None:
        is_single_turn = any(dataset.environment.function == "single_turn" for dataset in self.sources.values())
        compares = self.advantage.part_class.compares_samples or self.filter.equal_rewards or self.filter.retire_after
        if self.batch.group_size == 1 and self.has_reward and is_single_turn and compares:
            raise ValueError(
                f"batch.group_size: {self.advantage.function} and the filter compare samples, so they need at least 2"
            )

    @property
    def needs_critic(self) -> bool:
        return bool(self.advantage.part_class.needs_critic or self.loss.part_class.needs_critic)

    @property
    def trains_on_arrival(self) -> bool:
        needs_whole_batch = self.method_class.needs_whole_batch or self.advantage.part_class.needs_whole_batch
        return self.batch.train_on_arrival and self.generates and not (needs_whole_batch or self.needs_critic)

    @property
    def max_age(self) -> int:
        """How many steps old a trained token may be."""
        carries = self.slow_groups == "carry" and self.max_staleness > 0
        return max(self.max_staleness, self.max_carry) if carries else self.max_staleness

    @property
    def needs_reference(self) -> bool:
        is_asked_for = self.advantage.part_class.needs_reference or self.loss.part_class.needs_reference
        return bool(is_asked_for or self.kl.coefficient)

    @property
    def method_class(self) -> Any:
        """The method's class, whose class variables say what the run needs. This imports a user's code."""
        found = load_part(METHODS.get(self.method, self.method))
        base: Any = load_part(METHOD_BASE_CLASS)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise ValueError(f"method: {self.method} must be a subclass of {base.__name__}")
        if inspect.isabstract(found):
            raise ValueError(f"method: {self.method} must define mini_batches")
        return found

    @property
    def generates(self) -> bool:
        """Whether the run samples responses, and so needs replicas."""
        return bool(self.method_class.generates)

    @property
    def has_reward(self) -> bool:
        sources = self.sources.values()
        scores = (source.reward.functions or not source.environment.leaves_scoring_to_reward for source in sources)
        return self.generates and any(scores)

    @property
    def has_held_out_loss(self) -> bool:
        return not self.method_class.needs_reward

    @property
    def passes(self) -> int | None:
        return self.epochs or (None if self.steps else 1)

    @property
    def trained_sources(self) -> dict[str, DatasetConfig]:
        """Returns `sources` without the datasets that are only for validation."""
        sources = self.sources
        trained = {name: dataset for name, dataset in sources.items() if not dataset.is_only_for_validation}
        return trained or sources

    @property
    def sources(self) -> dict[str, DatasetConfig]:
        """Returns each dataset's full settings by name. Without `datasets` there is one, with an empty name."""
        plain = DatasetConfig(data=self.data, reward=self.reward, environment=self.environment, sandbox=self.sandbox)
        return {name: dataset.over(plain) for name, dataset in self.datasets.items()} or {"": plain}
