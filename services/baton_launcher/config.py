"""A run's config: typed defaults, then YAML, then the command line."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt, field_validator

from baton import addresses
from baton_launcher.overrides import merged, parse_overrides, parse_yaml, validated
from baton_rollout.config import ReplicaConfig
from baton_trainer.config import TrainingConfig
from baton_trainer.section import Section

# Keys that may name a file, and what may follow its name.
_PATH_KEYS = {
    "model": "",
    "trainer.critic.model": "",
    "data.train": "@",
    "data.validation": "@",
    "data.prompt_template": "",
    "data.chat_template": "",
    "reward.function": ":",
    "advantage.function": ":",
    "loss.function": ":",
}
# Among the arguments of an environment or a model, these count as paths if such a file or folder exists.
_PATH_LIKE = re.compile(r"(.+\.(?:py|sh)|\.\.?/.+?)(:\w+)?")


class RolloutConfig(ReplicaConfig):
    replicas: PositiveInt = 1


class RayConfig(Section):
    address: str | None = None  # Default: a private Ray on this machine.


class ListenConfig(Section):
    coordinator: str | None = None
    balancer_grpc: str | None = None
    balancer_http: str | None = None
    trainer: str | None = None
    # These two serve only /health and /metrics.
    coordinator_http: str | None = None
    trainer_http: str | None = None
    # Allows listening beyond loopback without keys.
    insecure: bool = False

    @field_validator("coordinator", "coordinator_http", "balancer_grpc", "balancer_http", "trainer", "trainer_http")
    @classmethod
    def _is_address(cls, address: str | None) -> str | None:
        return address and addresses.join(*addresses.split(address))


class RunConfig(TrainingConfig):
    # A running fleet to use. Without it, the run starts its own.
    coordinator: str | None = None
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    listen: ListenConfig = Field(default_factory=ListenConfig)
    ray: RayConfig = Field(default_factory=RayConfig)

    @field_validator("coordinator")
    @classmethod
    def _is_address(cls, address: str | None) -> str | None:
        return address and addresses.join(*addresses.split(address))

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


def load_config(name: str, overrides: Sequence[str] | None) -> RunConfig:
    """A path in the file is looked for beside the file, then from here; one on the command line, from here."""
    path = _find(name)
    settings = parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold keys and values")
    # A section whose keys are all commented out reads as null.
    settings = {key: value for key, value in settings.items() if value is not None or key not in RunConfig.model_fields}
    changes = parse_overrides(overrides or ())
    _anchor_paths(settings, [path.parent, Path()])
    _anchor_paths(changes, [Path()])
    defaults = {"run_dir": f"runs/{path.stem}-{time.strftime('%Y%m%d-%H%M%S')}"}
    return validated(RunConfig, merged(merged(defaults, settings), changes))


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    packaged = Path(__file__).parent / "examples"
    examples = packaged if packaged.is_dir() else Path(__file__).parents[2] / "examples"
    known = {path.stem: path for path in sorted(examples.glob("*.yaml"))}
    if name not in known:
        raise ValueError(f"config {name!r} is neither a file nor an example ({', '.join(known)})")
    return known[name]


def _anchor_paths(settings: dict[str, Any], bases: Sequence[Path]) -> None:
    _anchor_keys(settings, bases)
    for dataset in _sections(settings.get("datasets")):
        _anchor_paths(dataset, bases)
    for section in _sections({"": settings.get("environment")}) + _sections(settings.get("models")):
        section.update({key: _anchored(section[key], bases) for key in section.keys() & {"function", "arguments"}})


def _sections(named: Any) -> list[dict[str, Any]]:
    return [each for each in named.values() if isinstance(each, dict)] if isinstance(named, dict) else []


def _anchored(value: Any, bases: Sequence[Path]) -> Any:
    if isinstance(value, dict):
        return {key: _anchored(each, bases) for key, each in value.items()}
    if isinstance(value, list):
        return [_anchored(each, bases) for each in value]
    match = _PATH_LIKE.fullmatch(value) if isinstance(value, str) else None
    return found + (match[2] or "") if match and (found := _existing(match[1], bases)) else value


def _anchor_keys(settings: dict[str, Any], bases: Sequence[Path]) -> None:
    for key, mark in _PATH_KEYS.items():
        *outer, last = key.split(".")
        section: Any = settings
        for name in outer:
            section = section.get(name) if isinstance(section, dict) else None
        value = section.get(last) if isinstance(section, dict) else None
        if isinstance(value, str) and value and (mark != ":" or mark in value):
            file, _, rest = value.rpartition(mark) if mark and mark in value else (value, "", "")
            if found := _existing(value, bases):
                section[last] = found
            elif found := _existing(file, bases):
                section[last] = f"{found}{mark}{rest}"


def _existing(name: str, bases: Sequence[Path]) -> str | None:
    try:
        return next((str(path.resolve()) for base in bases if (path := base / Path(name).expanduser()).exists()), None)
    except (OSError, RuntimeError, ValueError):  # A template's text, too long to be a name.
        return None
