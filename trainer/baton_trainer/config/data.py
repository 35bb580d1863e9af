"""The settings of datasets, rewards, environments and helper models."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from baton_trainer.config.sandbox import SandboxConfig
from baton_trainer.config.section import ONE_OR_MANY, Section, builtin_or_file
from baton_trainer.parts import ENVIRONMENTS, REWARDS, load_part

Sources = str | Annotated[list[str], Field(min_length=1)]
HELPER_MODELS = ("classifier", "judge", "reference")


class DataConfig(Section):
    """Where rows come from, and how a row becomes a prompt."""

    train: Sources | None = None
    """A [source](training.md#data), or a list of them."""
    validation: Sources | None = None
    """The held-out source, or a list of them."""
    prompt_key: str = "prompt"
    """Dots reach into nested columns. Without a column `prompt`, a [published layout's](training.md#published-layouts)
    is taken.
    """
    answer_key: str | None = None
    """The column of the ground truth. Unset, `answer` if there is one."""
    response_key: str = "response"
    """For `sft`, unless the prompt's messages end with the assistant's. In Alpaca's layout, `output`."""
    image_key: str | None = None
    """The column of [images](training.md#data). Unset, `images` or `image` for a vision model. `''` takes none."""
    tools_key: str | None = None
    """The column of tools that the prompt shows. Unset, `tools` if there is one. `''` takes none."""
    prompt_template: str | None = None
    """Jinja, or a file of it. It gets the row's columns, and the prompt as `content`."""
    system_prompt: str | None = None
    """For rows that have none of their own."""
    chat: bool | None = None
    """Whether text becomes a user message. Unset, it does if the model has a chat template."""
    chat_template: str | None = None
    """Jinja, or a file of it, in place of the model's."""
    chat_template_arguments: dict[str, Any] = Field(default_factory=dict)
    """For example, `{enable_thinking: false}`."""
    max_prompt_tokens: PositiveInt | None = None
    """Unset, the context less `max_tokens`."""
    overlong: Literal["error", "drop"] = "error"
    """What a longer prompt causes."""
    shuffle: bool = True
    """A new order each epoch."""


RewardName = Annotated[str, builtin_or_file(*REWARDS)]


def _is_failure_rule(value: Any) -> Any:
    if isinstance(value, str) and value not in ("worst", "skip"):
        raise ValueError(f"it must be worst, skip or a number, not {value!r}")
    return value


FailureRule = Annotated[Literal["worst", "skip"] | float, BeforeValidator(_is_failure_rule)]


class RewardConfig(Section):
    """The functions that score a response, and the processes that run them."""

    function: RewardName | list[RewardName] = "math"
    """`math`, `code`, `reasoning_gym`, `file.py:function`, `module:function`, or a list of them. Under `distill`, the
    default is none.
    """
    weights: Annotated[list[float], ONE_OR_MANY] | None = None
    """The reward is the weighted sum of a list's functions. Unset, 1 for each."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments. Each function gets those that it takes."""
    batch: bool = False
    """Whether the function takes a list. A `REWARD_TYPE` in its file wins."""
    workers: PositiveInt = 2
    """Processes. With `code`, the default grows with the machine's cores."""
    timeout: PositiveFloat = 60
    """Seconds for one call."""
    on_timeout: FailureRule = "worst"
    """[The reward of a sample](training.md#when-a-reward-fails) on which the function or [the
    episode](environments.md#when-it-fails) times out: `worst`, `skip` or a number.
    """
    on_error: FailureRule = "skip"
    """The same where the function raises or exits."""
    overlong_tokens: NonNegativeInt = 0
    """Over the last so many tokens of the budget, the score falls by up to `overlong_penalty`."""
    overlong_penalty: NonNegativeFloat = 1.0
    """What a response loses that uses its whole budget."""

    @property
    def functions(self) -> list[str]:
        return [self.function] if isinstance(self.function, str) else self.function

    def rule_for(self, timed_out: bool) -> FailureRule:
        return self.on_timeout if timed_out else self.on_error


class EnvironmentConfig(Section):
    """What turns a prompt into an episode."""

    function: Annotated[str, builtin_or_file(*ENVIRONMENTS)] = "single_turn"
    """`single_turn`, another [built-in one](environments.md#built-in), or `file.py:name`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """The environment's own settings."""
    timeout: PositiveFloat = 1800
    """Seconds for a sample. Not for `single_turn`."""
    concurrency: PositiveInt = 256
    """Samples at once. Not for `single_turn`."""
    on_error: FailureRule = "skip"
    """[The reward of an episode](environments.md#when-it-fails) that raises, or whose agent crashes: `worst`, `skip` or
    a number.
    """

    @property
    def leaves_scoring_to_reward(self) -> bool:
        """Whether this is a built-in environment that gives no rewards of its own. A user's own is not loaded here."""
        if self.function not in ENVIRONMENTS:
            return False
        return bool(getattr(load_part(ENVIRONMENTS[self.function]), "needs_reward", False))


class HelperModelConfig(Section):
    """A model that environments call, such as a reward model or a judge."""

    function: Annotated[str, builtin_or_file(*HELPER_MODELS)] = "classifier"
    """`classifier`, `judge`, `reference` or `file.py:Class`."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """The class's own settings."""
    replicas: PositiveInt = 1
    """Copies of the model."""
    gpu: bool = False
    """Whether each copy has a GPU of its own."""
    batch_size: PositiveInt = 16
    """Items in a call."""
    queue: PositiveInt = 256
    """Items that may wait or run. Further callers wait."""
    timeout: PositiveFloat = 300
    """Seconds for a call."""


class DatasetConfig(Section):
    """One dataset's settings. Keys that are not set come from the top level of the run's config."""

    ratio: NonNegativeInt = 1
    """Its share of each batch, relative to the others'. With 0 it is only for validation."""
    data: DataConfig = Field(default_factory=DataConfig)
    """Keys that differ from the top level's."""
    reward: RewardConfig = Field(default_factory=RewardConfig)
    """Keys that differ from the top level's."""
    environment: EnvironmentConfig = Field(default_factory=EnvironmentConfig)
    """Keys that differ from the top level's."""
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig)
    """Keys that differ from the top level's."""

    @property
    def is_only_for_validation(self) -> bool:
        return self.ratio == 0 or (self.data.train is None and self.data.validation is not None)

    def over(self, defaults: "DatasetConfig") -> "DatasetConfig":
        sections = {}
        for name in ("data", "reward", "environment", "sandbox"):
            own = getattr(self, name).model_dump(exclude_unset=True)
            unbound: dict[str, Any] = {}
            if "function" in own:  # A dataset that sets its own `function` inherits no `arguments` or `weights`.
                unbound = {"arguments": {}} | ({"weights": None} if name == "reward" else {})
            sections[name] = getattr(defaults, name).model_copy(update=unbound | own)
        return self.model_copy(update=sections)
