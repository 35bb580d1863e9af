"""Validates calls before they reach the ranks, where an error would lose unsaved training state."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from baton import wire
from baton.errors import describe_invalid, invalid
from baton.v1 import trainer_pb2
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import KlEstimator, LossConfig, TrainerConfig
from baton_trainer.parts import LOSSES
from baton_trainer.types import Role


def checked_role(name: Any, spec: BackendSpec, trained: bool) -> Role:
    role: Role = name or "policy"
    allowed = ("policy", "critic") if trained else get_args(Role)
    if role not in allowed:
        raise invalid(f"role must be one of {', '.join(allowed)}, not {role!r}")
    if role not in spec.role_names:
        needs = {
            "reference": "kl.coefficient above 0",
            "teacher": "distill.teacher",
            "critic": "an estimator that needs one, such as advantage.function gae",
        }[role]
        raise invalid(f"this trainer has no {role}; it gets one with {needs}")
    return role


def checked_number(request: Any, name: str, default: float, positive: bool = False) -> float:
    unset = request.DESCRIPTOR.fields_by_name[name].has_presence and not request.HasField(name)
    value: float = default if unset else getattr(request, name)
    if not math.isfinite(value) or value < 0 or (positive and value == 0):
        raise invalid(f"{name} must be a finite number {'above' if positive else 'of at least'} 0, not {value}")
    return value


def checked_loss(settings: trainer_pb2.LossSettings, own: LossConfig) -> LossConfig:
    changes = {name: value for name, value in wire.to_dict(settings).items() if value is not None}
    with refusing("loss: "):
        more = json.loads(changes.pop("more_json", "{}"))
    if not isinstance(more, dict):
        raise invalid("loss.more_json must be a JSON object")
    changes = more | changes
    # A remote caller must not choose which code the trainer imports.
    if changes.get("function", own.function) not in (*LOSSES, own.function):
        raise invalid(f"loss.function: {changes['function']!r} is not built in, nor in the trainer's own config")
    try:
        config = own.overridden(changes)
    except ValidationError as error:
        raise invalid(f"loss.{describe_invalid(error.errors())}") from None
    with refusing():
        config.require_read(changes)
        config.build()
    return config


def checked_estimator(name: Any) -> KlEstimator:
    if name and name not in get_args(KlEstimator):
        raise invalid(f"kl_estimator must be one of {', '.join(get_args(KlEstimator))}, not {name!r}")
    return name or "k3"


def checked_notes(text: str) -> dict[str, Any]:
    with refusing("notes: "):
        notes = json.loads(text or "{}")
    if not isinstance(notes, dict):
        raise invalid("notes must be a JSON object")
    return notes


def new_folder(path: str) -> Path:
    folder = Path(path).absolute()
    if not path or (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        raise invalid(f"path: {path!r} must be a new or empty folder")
    return folder


@contextlib.contextmanager
def refusing(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise invalid(f"{prefix}{error}") from None


def checked_claim(request: trainer_pb2.ClaimRequest, own: BackendSpec) -> BackendSpec:
    """Returns the validated settings of a run that reserves this trainer, with the rank count unchanged."""
    try:
        spec = TypeAdapter(BackendSpec).validate_json(request.settings_json)
    except ValidationError as error:
        raise invalid(f"settings_json: {describe_invalid(error.errors())}") from None
    if not Path(request.shared_file).is_file():
        folder = Path(request.shared_file).parent
        raise invalid(f"run_dir: the fleet's trainer cannot see {folder}; under compose, choose one in runs/")
    if spec.model != own.model:
        raise invalid(f"model: the fleet's trainer has {own.model!r}, but the config has {spec.model!r}")
    revision = spec.source_of("policy").revision
    own_revision = own.source_of("policy").revision
    if revision not in (own.revision, own_revision):
        raise invalid(f"revision: the fleet's trainer has {own_revision!r}, but the config has {revision!r}")
    # Another commit may hold other code to run.
    commits = spec.commits | own.commits if spec.trust_remote_code else own.commits | spec.commits
    has_same_models = all(spec.model_of(role) == own.model_of(role) for role in ("critic", "teacher"))
    if spec.trust_remote_code and not (own.trust_remote_code and has_same_models):
        raise invalid("trust_remote_code: the fleet's trainer runs a model's code only if its own config trusts it")
    # Config overrides can point transformers at other code to run, so a remote caller may not change them.
    if spec.trust_remote_code and spec.config_overrides not in ({}, own.config_overrides):
        raise invalid("rollout.vllm.hf_overrides: under trust_remote_code, they must be those of the fleet's trainer")
    file = Path(spec.loss.function.rpartition(":")[0]).resolve()
    if spec.loss.function not in (*LOSSES, own.loss.function) and not (
        file.is_file() and file.is_relative_to(Path.cwd())
    ):
        raise invalid(f"loss.function: the fleet's trainer runs only code that lies under its folder, {Path.cwd()}")
    try:
        trainer = TrainerConfig.model_validate(spec.trainer.model_dump() | {"ranks": own.trainer.ranks})
    except ValidationError as error:
        raise invalid(f"trainer, on the fleet's ranks: {describe_invalid(error.errors())}") from None
    # If the run leaves these vLLM settings unset, it inherits those that this trainer was started with.
    overrides = spec.config_overrides or own.config_overrides
    max_model_len = spec.max_model_len or own.max_model_len
    return dataclasses.replace(
        spec, trainer=trainer, config_overrides=overrides, max_model_len=max_model_len, commits=commits
    )
