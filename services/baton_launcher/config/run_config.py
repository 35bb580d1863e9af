"""A run's config: typed defaults, then YAML, then the command line."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, Field, PositiveInt, PrivateAttr, field_validator, model_validator

from baton.runtime import addresses, paths
from baton_launcher.config.overrides import merged, parse_overrides, parse_yaml, validated
from baton_rollout.config import ReplicaConfig
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import LossConfig, Section, TrainingConfig
from baton_trainer.config.section import AUTO_IF_UNSET, without_auto
from baton_trainer.parts import CROSS_ENTROPY, LOSSES
from baton_trainer.run.identity import FILE_NAME, RunIdentity

Address = Annotated[str, AfterValidator(lambda address: address and addresses.join(*addresses.split(address)))]


class RolloutConfig(ReplicaConfig):
    """The replicas that a run starts."""

    replicas: PositiveInt = Field(default=1, json_schema_extra=AUTO_IF_UNSET)
    """Rollout servers, each with GPUs of its own. `auto` is [chosen](fitting.md#the-automatic-layout) for this
    machine's GPUs, with `tensor_parallel_size` and `colocate` if those are unset, and otherwise 1.
    """

    @model_validator(mode="before")
    @classmethod
    def _auto_is_unset(cls, settings: Any) -> Any:
        return without_auto(settings, "replicas")


class RayConfig(Section):
    """Where workers are placed."""

    address: str | None = None
    """A running Ray cluster. Unset, a private one on loopback."""


class ListenConfig(Section):
    """Where the services listen."""

    coordinator: Address | None = None
    """Its gRPC address. Unset, each of these takes a free port."""
    balancer_grpc: Address | None = None
    """The address for generation over gRPC."""
    balancer_http: Address | None = None
    """The address for generation over HTTP."""
    trainer: Address | None = None
    """Its gRPC address."""
    coordinator_http: Address | None = None
    """For `/health` and `/metrics`."""
    trainer_http: Address | None = None
    """For `/health` and `/metrics`."""
    insecure: bool = False
    """Allows listening beyond loopback, and any HTTP `Host`, without [keys](deployment.md#keys)."""


class RunConfig(TrainingConfig):
    """A training config, with where and how its services run."""

    coordinator: Address | None = None
    """A running fleet to use. Its trainer is [claimed](deployment.md#separate-services), and one is started only if it
    has none.
    """
    colocate: bool = False
    """The trainer [takes turns](sleep.md#taking-turns) with replicas on its GPUs. Other replicas never stop."""
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    listen: ListenConfig = Field(default_factory=ListenConfig)
    ray: RayConfig = Field(default_factory=RayConfig)
    _commits: dict[str, str] = PrivateAttr(default_factory=dict)

    @field_validator("run_dir")
    @classmethod
    def _absolute(cls, run_dir: Path) -> Path:
        return run_dir.expanduser().resolve()

    @field_validator("rollout")
    @classmethod
    def _images_are_set_once(cls, rollout: RolloutConfig) -> RolloutConfig:
        if rollout.image_options:
            raise ValueError("set image_options at the top level, so that the trainer gets them too")
        return rollout

    @model_validator(mode="after")
    def _colocates_only_its_own_fleet(self) -> Self:
        if self.colocate and self.coordinator is not None:
            raise ValueError("colocate: a run takes turns only with replicas that it starts; leave out coordinator")
        return self

    @model_validator(mode="after")
    def _corrects_for_quantization(self) -> Self:
        if self.rollout.quantized_as and self.generates:
            self.expect_quantized_rollouts(self.rollout.quantized_as)
        return self

    @property
    def starts_replicas(self) -> bool:
        return self.coordinator is None and self.generates

    @property
    def has_episodes(self) -> bool:
        """Whether a sample may have several turns, and so grow to the whole context."""
        return self.generates and any(source.environment.function != "single_turn" for source in self.sources.values())

    def backend_spec(self) -> BackendSpec:
        spec = BackendSpec.of(self, self.rollout.max_model_len, self.rollout.vllm.get("hf_overrides") or {})
        return dataclasses.replace(spec, commits=self._commits)

    def pin(self, commits: dict[str, str]) -> None:
        """From now on, every part of the run reads these hub models at these commits."""
        self._commits = self._commits | commits


def load_config(name: str, overrides: Sequence[str] | None) -> RunConfig:
    """Relative paths resolve from the working directory, but those in the YAML file are first tried beside it."""
    path = _find(name)
    settings = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold keys and values")
    # A section whose keys are all commented out reads as null.
    settings = {key: value for key, value in settings.items() if value is not None or key not in RunConfig.model_fields}
    settings = _resolved(settings, [path.parent, Path()])
    changes = _resolved(parse_overrides(overrides or ()), [Path()])
    defaults = {"run_dir": f"runs/{path.stem}-{time.strftime('%Y%m%d-%H%M%S')}"}
    settings = merged(merged(defaults, settings), changes)
    unread = _stored_unread_keys(settings)
    for key in unread:
        del settings["loss"][key]
    config = validated(RunConfig, settings)
    # Later checkpoints keep these values, so that the same config also resumes from them.
    for key, value in unread.items():
        config.loss.set_default(key, value)
    return config


def stored_config(run_dir: Path, overrides: Sequence[str] | None) -> RunConfig:
    """Returns the config that the run in `run_dir` was last started with, and then the overrides."""
    identity = RunIdentity.read(run_dir)
    if identity is None:
        raise ValueError(f"{run_dir} has no {FILE_NAME}; name the folder of a run that has kept its rollouts")
    given = yaml.safe_load(identity.given)
    changes = _resolved(parse_overrides(overrides or ()), [Path()])
    # As in a dataset, another function takes none of the first one's arguments.
    if "function" in changes.get("reward", {}):
        changes["reward"] = {"weights": None} | changes["reward"]
        given.get("reward", {}).pop("arguments", None)
    return validated(RunConfig, merged(given | {"run_dir": str(run_dir)}, changes))


def _stored_unread_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys of `loss` that have no effect, and that the run in `run_dir` was nevertheless started with."""
    loss = settings.get("loss")
    if not isinstance(loss, dict):
        return {}
    is_supervised = settings.get("method") == "sft"
    function = CROSS_ENTROPY if is_supervised else str(loss.get("function", LossConfig().function))
    if function not in LOSSES:
        return {}
    read_keys = LossConfig(function=function).read_keys
    unread = [key for key in loss if key not in read_keys]
    if loss.get("function", function) != function:
        unread.append("function")
    if not unread:
        return {}
    from baton_trainer.run.checkpoints import RunCheckpoints  # This import is slow, and few configs come this far.

    checkpoint = RunCheckpoints(Path(str(settings["run_dir"])).expanduser()).last()
    saved = checkpoint.run_config if checkpoint else {}
    saved_loss = saved.get("loss", {})
    saved_function = CROSS_ENTROPY if saved.get("method") == "sft" else saved_loss.get("function")
    if saved_function != function:
        return {}
    return {key: saved_loss[key] for key in unread if key in saved_loss and saved_loss[key] == loss[key]}


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    packaged = Path(__file__).parents[1] / "examples"
    examples = packaged if packaged.is_dir() else Path(__file__).parents[3] / "examples"
    known = {path.stem: path for path in sorted(examples.glob("*.yaml"))}
    if name not in known:
        raise ValueError(f"config {name!r} is neither a file nor an example ({', '.join(known)})")
    return known[name]


# These rules say which settings are paths. The first regex matches a key, and the second splits its value into a path
# and a suffix such as `:function`.
_PATH_RULES = [
    (
        r"model|resume_from|distill\.teacher|trainer\.critic\.model|data\.(train|validation|prompt_template|chat_template)",
        r"(.+)()",
    ),
    (r"sandbox\.(mounts|arguments\.python_environment)|environment\.arguments\.python_environment", r"(.+)()"),
    (r"data\.(train|validation)", r"(.+)(@.*)"),
    (r"method|(reward|advantage|loss|environment|sandbox|models\.[^.]+)\.function", r"(.+\.py)(:.*)"),
    # Arguments are free-form, so only values that look like paths are resolved.
    (r"(environment|models\.[^.]+)\.arguments\..+", r"(.+\.(?:py|sh)|\.\.?/.+?)(:\w+|)"),
]
_OF_A_DATASET = r"(datasets\.[^.]+\.)?"


def _resolved(value: Any, bases: Sequence[Path], key: tuple[str, ...] = ()) -> Any:
    """Returns a copy with each file path made absolute, against the first folder in `bases` where it exists."""
    if isinstance(value, dict):
        return {name: _resolved(inner, bases, (*key, str(name))) for name, inner in value.items()}
    if isinstance(value, list):
        return [_resolved(item, bases, key) for item in value]
    if isinstance(value, str):
        for keys, form in _PATH_RULES:
            match = re.fullmatch(f"{_OF_A_DATASET}({keys})", ".".join(key)) and re.fullmatch(form, value)
            if match:
                found = _existing(match[1], bases)
                if found:
                    return found + match[2]
    return value


def _existing(name: str, bases: Sequence[Path]) -> str | None:
    if paths.is_url(name):
        return None
    # `name` may be a template's text, which is not a valid path.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        for base in bases:
            path = base / Path(name).expanduser()
            if path.exists():
                return str(path.resolve())
    return None
