"""The settings of what is minimized: the estimator, the loss, the KL penalty and a teacher."""

import inspect
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, PositiveFloat, ValidationError, model_validator

from baton.errors import describe_invalid
from baton_trainer.config.section import Section, builtin_or_file
from baton_trainer.parts import ADVANTAGES, LOSSES, Part, load_part

KlEstimator = Literal["k1", "abs", "k2", "k3"]


class PartConfig(Section):
    """Names a loss or an estimator. The keys that are no fields of this section are the fields of that part's class.

    Validation imports only built-in parts, since a config may come from a remote caller or an old checkpoint.
    """

    model_config = ConfigDict(extra="allow")

    KEY: ClassVar[str]
    BUILT_IN: ClassVar[dict[str, str]]
    BASE_CLASS: ClassVar[str]
    FUNCTION_WRAPPER: ClassVar[str]  # The class that calls a user's plain function.

    function: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Keywords for [your own function or class](training.md#your-own-loss-or-estimator)."""

    @model_validator(mode="after")
    def _fits_a_built_in_part(self) -> Self:
        if not self.is_built_in:
            return self
        if self.arguments:
            raise ValueError(f"arguments are for your own code; the settings of {self.function} are keys of {self.KEY}")
        self.own_settings.update(self.part_class.model_validate(self._part_settings()).model_dump())
        return self

    @property
    def is_built_in(self) -> bool:
        return self.function in self.BUILT_IN

    @property
    def own_settings(self) -> dict[str, Any]:
        assert self.model_extra is not None
        return self.model_extra

    @property
    def part_class(self) -> Any:
        """The part's class, whose class variables say what it needs. This imports a user's code."""
        found = self._named()
        if not (isinstance(found, type) and issubclass(found, Part)):
            return load_part(self.FUNCTION_WRAPPER)
        base: Any = load_part(self.BASE_CLASS)
        if not issubclass(found, base):
            raise ValueError(f"{self.KEY}.function: {self.function} must be a subclass of {base.__name__}")
        if inspect.isabstract(found):
            missing = ", ".join(sorted(found.__abstractmethods__))
            raise ValueError(f"{self.KEY}.function: {self.function} must define {missing}")
        return found

    def build(self) -> Any:
        """Returns the part, with its settings."""
        named = self._named()
        part_class = self.part_class
        if part_class is named:
            settings = self._part_settings() | self.arguments
        else:
            settings = self._part_settings() | {"function": named, "arguments": self.arguments}
            self._require_accepts_arguments(named)
        try:
            return part_class.model_validate(settings)
        except ValidationError as error:
            raise ValueError(
                f"{self.KEY}: the settings of {self.function}: {describe_invalid(error.errors())}"
            ) from None

    def set_default(self, key: str, value: Any) -> None:
        if key in type(self).model_fields:
            super().set_default(key, value)
        elif key not in self.model_fields_set:
            self.own_settings[key] = value

    def _named(self) -> Any:
        return load_part(self.BUILT_IN.get(self.function, self.function))

    def _part_settings(self) -> dict[str, Any]:
        """Leaves out the keys of other built-in parts, which a stored config holds whatever its part is."""
        own = self.part_class.model_fields
        return {key: value for key, value in self.own_settings.items() if key in own or not self._is_built_in_key(key)}

    def _is_built_in_key(self, key: str) -> bool:
        classes: list[Any] = [load_part(reference) for reference in self.BUILT_IN.values()]
        return any(key in part_class.model_fields for part_class in classes)

    def _require_accepts_arguments(self, function: Any) -> None:
        try:
            inspect.signature(function).bind("batch", **self.arguments)
        except TypeError as error:
            raise ValueError(f"{self.KEY}.arguments: they do not fit {self.function}: {error}") from None


class AdvantageConfig(PartConfig):
    """The estimator that turns rewards into advantages."""

    KEY = "advantage"
    BUILT_IN = ADVANTAGES
    BASE_CLASS = "baton_trainer.algorithms.advantages:Estimator"
    FUNCTION_WRAPPER = "baton_trainer.algorithms.advantages.function:EstimatorFunction"

    function: Annotated[str, builtin_or_file(*ADVANTAGES)] = "grpo"
    """A [built-in estimator](training.md#algorithms), or `file.py:name`."""


class LossConfig(PartConfig):
    """The policy's loss, and the terms that are added to any loss."""

    KEY = "loss"
    BUILT_IN = LOSSES
    BASE_CLASS = "baton_trainer.algorithms.losses:PolicyLoss"
    FUNCTION_WRAPPER = "baton_trainer.algorithms.losses.function:LossFunction"

    function: Annotated[str, builtin_or_file(*LOSSES)] = "ppo"
    """A [built-in loss](training.md#algorithms), or `file.py:name`."""
    average: Literal["token", "sequence"] = "token"
    """With `sequence`, each trajectory counts once. Each loss has [its own default](training.md#each-losss-settings).
    """
    entropy_bonus: float = 0.0
    """Each token's entropy, times this, is taken off its loss."""
    importance_cap: PositiveFloat = 2.0
    """Truncates the weights under `batch.anchor: trainer`."""
    value_clip: PositiveFloat = 0.5
    """How far the critic's value may move in a step before its loss is clipped."""

    @model_validator(mode="after")
    def _takes_its_own_average(self) -> Self:
        if self.is_built_in:
            self.set_default("average", self.part_class.average)
        return self

    @property
    def read_keys(self) -> list[str]:
        """The keys that have an effect under this loss."""
        loss = self.part_class
        keys = [*type(self).model_fields, *loss.model_fields]
        if loss.needs_advantages:
            return keys
        return [key for key in keys if key not in ("entropy_bonus", "importance_cap")]

    def read_settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(self.read_keys))

    def require_read(self, keys: Iterable[str]) -> None:
        """Raises ValueError if one of these keys would have no effect under this loss."""
        unread = [f"loss.{key}" for key in sorted(keys) if key not in self.read_keys]
        if unread:
            own = ", ".join(key for key in self.read_keys if key not in ("function", "arguments"))
            raise ValueError(f"{', '.join(unread)}: not read by the loss {self.function}, which takes only {own}")

    def overridden(self, changes: dict[str, Any]) -> "LossConfig":
        """Applies a call's keys. Another `function` starts from its own defaults, and not from this loss's clips."""
        kept = self.model_dump()
        if changes.get("function", self.function) != self.function:
            kept = self.model_dump(include={"entropy_bonus", "importance_cap", "value_clip"})
        if self.average == self.part_class.average or "average" not in self.model_fields_set:
            kept.pop("average", None)
        else:
            kept["average"] = self.average
        config = LossConfig.model_validate(kept | changes)
        config.set_default("average", config.part_class.average)
        return config


class KlConfig(Section):
    """The penalty for straying from the reference."""

    coefficient: NonNegativeFloat = 0.0
    """Above 0, the run has a reference."""
    estimator: KlEstimator = "k3"
    """Into the reward, the default is `k1`. In the loss, `k1` takes the gradient of `k2`, since its own is zero on
    average.
    """
    into: Literal["loss", "reward"] = "loss"
    """Where the penalty goes."""
    target: PositiveFloat | None = None
    """With a target, the coefficient adapts to reach it."""
    horizon: PositiveFloat = 10_000
    """The coefficient adapts over about so many samples."""

    @model_validator(mode="after")
    def _rewards_take_k1(self) -> Self:
        # A reward is not differentiated, and then only k1 gives the policy gradient of the divergence.
        if self.into == "reward":
            self.set_default("estimator", "k1")
        return self


class DistillConfig(Section):
    """On-policy distillation."""

    teacher: str | None = None
    """A model with the student's tokenizer and end token."""
    coefficient: PositiveFloat = 1.0
    """A token's advantage falls by this much for each nat of its reverse KL."""
