"""The settings of validation, checkpoints and logs."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from baton_trainer.config.section import Section, StorageUrl


class ValidationConfig(Section):
    """When and how the held-out data is scored."""

    every: PositiveInt | None = None
    """Steps between validations. There is always one at the end."""
    before: bool = True
    """Validates before the first step."""
    samples: PositiveInt = 1
    """Responses for each prompt."""
    temperature: float = Field(default=0.0, ge=0, le=2)
    """0 is greedy. Under `distill`, the default is `sampling.temperature`."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """1 keeps every token."""
    top_k: NonNegativeInt = 0
    """0 keeps every token."""
    max_tokens: PositiveInt | None = None
    """Unset, `sampling.max_tokens`."""
    limit: PositiveInt | None = None
    """Prompts to score of each [source and `data_source`](training.md#validation-sets). Unset, all."""
    show: NonNegativeInt = 3
    """Sample answers to print."""


class CheckpointConfig(Section):
    """When a run saves, and what it keeps."""

    every: PositiveInt | None = None
    """Steps between saves. There is always one after a validation that is the best so far, at the end, and on SIGINT,
    SIGTERM or SIGHUP.
    """
    minutes: PositiveFloat | None = 15
    """Minutes between saves. `null` turns this off."""
    keep: PositiveInt = 2
    """The last so many are kept, and the best."""
    mirror: StorageUrl | None = None
    """An fsspec URL that checkpoints are [copied to](runs.md#a-mirror), and that a run resumes from."""


class LoggingConfig(Section):
    """What a run records beside its metrics."""

    samples: NonNegativeInt = 2
    """Groups of each step in `baton report`, the best and the worst first. With 0, the run keeps no text anywhere."""
    rollouts_gigabytes: NonNegativeFloat = 50
    """Past it, the oldest steps' [rollouts](monitoring.md#every-rollout) lose their text and ids. 0 keeps none."""
    tensorboard: bool = False
    """Writes `run_dir/tensorboard`. Each tracker needs the extra of its name."""
    wandb: str | None = None
    """The project."""
    mlflow: str | None = None
    """The experiment."""

    @property
    def trackers(self) -> list[str]:
        return [name for name in ("tensorboard", "wandb", "mlflow") if getattr(self, name)]
