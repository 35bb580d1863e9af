"""The data types that users and services share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

from pydantic import InstanceOf
from pydantic.json_schema import SkipJsonSchema

from baton.errors import invalid
from baton.replay import KeptSets, Routes

StopReason = Literal["stop", "length", "aborted"]
GB = 1 << 30


class Interrupt(StrEnum):
    """What happens to running requests when a replica switches to new weights."""

    ABORT = "abort"
    KEEP = "keep"
    DRAIN = "drain"

    @classmethod
    def parse(cls, text: str) -> "Interrupt":
        try:
            return cls(text or cls.ABORT)
        except ValueError:
            message = f"interrupt must be abort, keep or drain, not {text!r}"
            raise invalid(message) from None


class ReplicaState(StrEnum):
    """Where a replica stands, as `status` reports it. Only a serving one is given requests."""

    STARTING = "starting"
    SERVING = "serving"
    SLEEPING = "sleeping"
    CATCHING_UP = "catching_up"
    RECOVERING = "recovering"
    QUARANTINED = "quarantined"
    DRAINING = "draining"
    LOST = "lost"


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from: a folder or a Hugging Face name, and how to read it."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    # These values replace entries of the model's config.json, as vLLM's `hf_overrides` do.
    overrides: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model: "str | ModelSource") -> "ModelSource":
        return cls(model) if isinstance(model, str) else model

    @property
    def is_adapter(self) -> bool:
        """Whether this is a peft adapter's folder."""
        return Path(self.name, "adapter_config.json").is_file()


@dataclass(frozen=True)
class Span:
    """The tokens `start` to `end` (exclusive), all sampled by one weight version on one replica."""

    start: int
    end: int
    version: int
    global_steps: int | None
    replica: str
    stale_kv: bool
    # True if a setting other than the temperature changed the sampling distribution.
    constrained: bool = False


@dataclass(frozen=True)
class Generation:
    """A whole response, with the spans that say which weights sampled each token."""

    request_id: str
    token_ids: list[int]
    log_probs: list[float]
    text: str
    stop_reason: StopReason
    global_steps: int | None
    min_global_steps: int | None
    max_global_steps: int | None
    spans: list[Span]
    prompt_ids: list[int]
    # These two come only on request, and not over HTTP.
    routes: SkipJsonSchema[InstanceOf[Routes] | None] = None
    kept_sets: SkipJsonSchema[InstanceOf[KeptSets] | None] = None


@dataclass(frozen=True)
class Sample:
    """One training sequence. Each optional list except `images` is empty or has one value per response token."""

    prompt_ids: Sequence[int]
    response_ids: Sequence[int]
    log_probs: Sequence[float] = ()
    advantages: Sequence[float] = ()
    loss_mask: Sequence[bool] = ()
    anchor_log_probs: Sequence[float] = ()
    reference_log_probs: Sequence[float] = ()
    values: Sequence[float] = ()
    returns: Sequence[float] = ()
    images: Sequence[bytes] = field(default=(), kw_only=True)
    loss_weights: Sequence[float] = field(default=(), kw_only=True)
    routes: Routes | None = field(default=None, kw_only=True)
    kept_sets: KeptSets | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class ReplicaOutcome:
    """How a weight update ended on one replica, and how long its two phases took there."""

    id: str
    outcome: Literal["committed", "failed"]
    error: str
    stage_seconds: float
    pause_seconds: float


@dataclass(frozen=True)
class UpdateReport:
    """The result of a weight update: the new version, how it travelled, and each replica's outcome."""

    version: int
    global_steps: int | None
    bytes_sent: int
    transport: str
    replicas: list[ReplicaOutcome]
    unacknowledged_balancers: list[str]
