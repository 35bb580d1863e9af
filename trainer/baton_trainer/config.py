"""The settings of a training run. Each section's class stands beside the part that it configures."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from baton.tool_calls import ParserName
from baton_trainer.algorithms.config import GROUP_ADVANTAGES, AdvantageConfig, KlConfig, LossConfig, OptimizerConfig
from baton_trainer.checkpoints import CheckpointConfig
from baton_trainer.data.config import DataConfig
from baton_trainer.environments.config import EnvironmentConfig
from baton_trainer.flows.config import ModelConfig
from baton_trainer.rewards.config import RewardConfig
from baton_trainer.section import Section
from baton_trainer.service.config import ServiceSpec, TrainerConfig, UpdateConfig


class BatchConfig(Section):
    prompts: PositiveInt = 32
    group_size: PositiveInt = 8
    # Prompts in an optimizer step. Default: all of them.
    mini_batch_prompts: PositiveInt | None = None
    ppo_epochs: PositiveInt = 1
    # What the importance ratio is taken to: the sampling log-probabilities, or the trainer's before the step.
    anchor: Literal["rollout", "trainer"] = "rollout"
    # The mean gap to the rollout's log-probabilities, for each step of age and one more, that stops the run.
    max_logprob_gap: PositiveFloat | None = 0.3
    # Starts a step's longest prompts first, so that they do not end last.
    longest_first: bool = False


class FilterConfig(Section):
    """DAPO's filter. A dropped group is replaced by one of a new prompt."""

    equal_rewards: bool = False
    # Groups whose mean is not strictly between these are dropped.
    low: float | None = None
    high: float | None = None
    key: str = "overall"
    # The run stops after this many batches' worth of groups in a row were dropped.
    patience: PositiveInt = 20


class SamplingConfig(Section):
    max_tokens: PositiveInt = 512
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    top_p: float = 1.0
    top_k: int = 0
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _untruncated(self) -> Self:
        if self.top_p != 1 or self.top_k > 0:
            raise ValueError(
                "top_p and top_k cannot be used in training: the trainer scores the whole distribution, "
                "so every importance ratio would be wrong; they are allowed under validation"
            )
        return self


class ValidationConfig(Section):
    every: PositiveInt | None = None  # Steps. There is always one at the end.
    before: bool = True
    samples: PositiveInt = 1
    temperature: float = Field(default=0.0, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: NonNegativeInt = 0
    max_tokens: PositiveInt | None = None  # Default: that of training.
    limit: PositiveInt | None = None  # Prompts.
    show: NonNegativeInt = 3  # Sample answers.


class LoggingConfig(Section):
    samples: NonNegativeInt = 2  # Responses of each step that are kept for `baton report`.
    tensorboard: bool = False
    wandb: str | None = None  # The project.
    mlflow: str | None = None  # The experiment.

    @property
    def trackers(self) -> list[str]:
        return [name for name in ("tensorboard", "wandb", "mlflow") if getattr(self, name)]


class DatasetConfig(Section):
    """What it leaves unset is as at the top level."""

    ratio: PositiveInt = 1
    data: DataConfig = Field(default_factory=DataConfig)
    reward: RewardConfig = Field(default_factory=RewardConfig)
    environment: EnvironmentConfig = Field(default_factory=EnvironmentConfig)

    def over(self, defaults: "DatasetConfig") -> "DatasetConfig":
        sections = {}
        for name in ("data", "reward", "environment"):
            own = getattr(self, name).model_dump(exclude_unset=True)
            unbound: dict[str, Any] = {"arguments": {}} if "function" in own else {}  # They were for another function.
            sections[name] = getattr(defaults, name).model_copy(update=unbound | own)
        return self.model_copy(update=sections)


Label = Annotated[str, Field(pattern=r"^[\w-]+$")]


class TrainingConfig(Section):
    model: str
    run_dir: Path
    # The run ends at whichever comes first. With neither, after one pass over the data.
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)
    max_staleness: NonNegativeInt = 1
    image_options: dict[str, Any] = Field(default_factory=dict)
    tool_parser: ParserName = "hermes"

    data: DataConfig = Field(default_factory=DataConfig)
    reward: RewardConfig = Field(default_factory=RewardConfig)
    environment: EnvironmentConfig = Field(default_factory=EnvironmentConfig)
    datasets: dict[Label, DatasetConfig] = Field(default_factory=dict)
    models: dict[Label, ModelConfig] = Field(default_factory=dict)
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    batch: BatchConfig = Field(default_factory=BatchConfig)
    filter: FilterConfig = Field(default_factory=FilterConfig)
    advantage: AdvantageConfig = Field(default_factory=AdvantageConfig)
    loss: LossConfig = Field(default_factory=LossConfig)
    kl: KlConfig = Field(default_factory=KlConfig)
    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    update: UpdateConfig = Field(default_factory=UpdateConfig)
    validation: ValidationConfig = Field(default_factory=ValidationConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        one_each = any(each.environment.function == "single_turn" for each in self.sources.values())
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
        return self

    @property
    def passes(self) -> int | None:
        return self.epochs or (None if self.steps else 1)

    @property
    def sources(self) -> dict[str, DatasetConfig]:
        """Every dataset with all its settings. Without `datasets` there is one, whose name is empty."""
        plain = DatasetConfig(data=self.data, reward=self.reward, environment=self.environment)
        return {name: dataset.over(plain) for name, dataset in self.datasets.items()} or {"": plain}

    def service_spec(self) -> ServiceSpec:
        return ServiceSpec(
            model=self.model,
            trainer=self.trainer,
            optimizer=self.optimizer,
            loss=self.loss,
            update=self.update,
            image_options=self.image_options,
            seed=self.seed,
            needs_reference=self.kl.coefficient > 0,
            needs_critic=self.advantage.function == "gae",
        )
