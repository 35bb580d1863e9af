"""The settings of a step: how its responses are sampled, filtered and cut into batches."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from baton_trainer.config.section import ONE_OR_MANY, Section


class SamplingConfig(Section):
    """How the responses that are trained on are sampled."""

    max_tokens: PositiveInt = 512
    """The longest response."""
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    """The trainer scores with it too."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Draws from the likeliest tokens that add up to this, and [trains on that set](training.md#top-p-and-top-k). On
    vLLM it needs a `top_k`.
    """
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    """Draws from so many of the likeliest tokens; on vLLM, at most 256. 0 and -1 keep all."""
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], ONE_OR_MANY] = Field(default_factory=list)
    """Strings that end a response."""


class BatchConfig(Section):
    """What a step trains on, and the checks on its tokens."""

    prompts: PositiveInt = 32
    """Prompts in a step."""
    group_size: PositiveInt = 8
    """Samples for each prompt."""
    mini_batch_prompts: PositiveInt | None = None
    """Prompts in an optimizer step. Unset, all."""
    ppo_epochs: PositiveInt = 1
    """Passes over the batch."""
    anchor: Literal["rollout", "trainer"] = "rollout"
    """[The log-probabilities that the ratio is taken to](training.md#off-policy-correction). Under `gspo`, and with
    quantized replicas, the default is `trainer`.
    """
    max_logprob_gap: PositiveFloat | None = 0.3
    """The run stops if trainer and rollout are [further apart](training.md#off-policy-correction). `null` turns the
    check off. With quantized replicas, the default is 0.6.
    """
    replica_tolerance: float | None = Field(default=6.0, gt=1)
    """How many times its first gap a replica may be [from the
    trainer](training.md#replicas-are-compared-with-the-trainer). `null` turns the comparison off.
    """
    train_on_arrival: bool = True
    """[Trains on groups as they arrive](training.md#training-on-arrival), where that gives the same gradient."""
    longest_first: bool = False
    """Starts each step's longest prompts first."""


class FilterConfig(Section):
    """DAPO's dynamic sampling: a group that is filtered out is replaced by one for a new prompt."""

    equal_rewards: bool = False
    """Drops groups whose rewards are all equal."""
    low: float | None = None
    """Drops groups whose mean is not above this."""
    high: float | None = None
    """Drops groups whose mean is not below this."""
    key: str = "overall"
    """The reward key that the filter reads."""
    retire_after: int | None = Field(default=None, ge=1, le=255)
    """A prompt whose rewards were all equal so many times in a row is [only tried now and
    then](training.md#retiring-prompts).
    """
    patience: PositiveInt = 20
    """The run stops after this many batches' worth of drops in a row."""
