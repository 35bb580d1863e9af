"""Refuses a bad call before it reaches the ranks, where a failure would cost them their state."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from baton import models, wire
from baton.errors import BatonError, Code, describe_invalid
from baton.prompts import PromptEncoder
from baton.types import Sample
from baton.v1 import trainer_pb2
from baton_trainer.algorithms.config import LOSSES, KlEstimator, LossConfig
from baton_trainer.algorithms.losses import Totals
from baton_trainer.service.config import ServiceSpec

_PER_TOKEN = ("log_probs", "advantages", "loss_mask", "anchor_log_probs", "reference_log_probs", "values", "returns")


def invalid(message: str) -> BatonError:
    return BatonError(message, Code.INVALID_REQUEST)


def checked_samples(
    messages: Sequence[trainer_pb2.Sample], prompts: PromptEncoder, required: Sequence[str] = ()
) -> list[Sample]:
    if not messages:
        raise invalid("samples: there are none")
    samples = [Sample(**wire.to_dict(message)) for message in messages]
    # What one sample has, all must have; only a mask can be left out.
    required = [
        *required,
        *(name for name in _PER_TOKEN if name != "loss_mask" and any(getattr(s, name) for s in samples)),
    ]
    prompt_lengths: dict[tuple[Any, ...], int] = {}
    for index, sample in enumerate(samples):
        with refusing(f"sample {index}: "):
            key = (*sample.prompt_ids, *sample.images)
            if key not in prompt_lengths:
                prompt_lengths[key] = len(prompts.expand(sample.prompt_ids, sample.images).token_ids)
            _check_sample(sample, prompt_lengths[key], prompts, required)
    return samples


def _check_sample(sample: Sample, prompt_length: int, prompts: PromptEncoder, required: Sequence[str]) -> None:
    if not sample.prompt_ids or not sample.response_ids:
        raise ValueError("it needs both prompt_ids and response_ids")
    vocab_size, context = prompts.config.get_text_config().vocab_size, models.context_length(prompts.config)
    if (largest := max(*sample.prompt_ids, *sample.response_ids)) >= vocab_size:
        raise ValueError(f"token id {largest} is outside the vocabulary of {vocab_size}")
    if prompts.placeholder_ids.intersection(sample.response_ids):
        raise ValueError("its response holds an image placeholder")
    if context and prompt_length + len(sample.response_ids) > context:
        raise ValueError(f"its {prompt_length + len(sample.response_ids)} tokens exceed the context of {context}")
    for name in _PER_TOKEN:
        count = len(getattr(sample, name))
        if count != len(sample.response_ids) and (count or name in required):
            raise ValueError(f"{name} has {count} values for {len(sample.response_ids)} response tokens")


def totals_of(samples: Sequence[Sample]) -> Totals:
    counts = [sum(sample.loss_mask) if sample.loss_mask else len(sample.response_ids) for sample in samples]
    return Totals(tokens=sum(counts), sequences=sum(map(bool, counts)))


def checked_number(request: Any, name: str, default: float, positive: bool = False) -> float:
    unset = request.DESCRIPTOR.fields_by_name[name].has_presence and not request.HasField(name)
    value: float = default if unset else getattr(request, name)
    if not math.isfinite(value) or value < 0 or (positive and value == 0):
        raise invalid(f"{name} must be a finite number {'above' if positive else 'of at least'} 0, not {value}")
    return value


def checked_loss(settings: trainer_pb2.LossSettings, own: LossConfig) -> LossConfig:
    changes = {name: value for name, value in wire.to_dict(settings).items() if value is not None}
    if changes.get("function", own.function) not in (*LOSSES, own.function):  # A caller cannot name code to run.
        raise invalid(f"loss.function: {changes['function']!r} is not built in, nor in the trainer's own config")
    try:
        return LossConfig.model_validate(own.model_dump() | changes)
    except ValidationError as error:
        raise invalid(f"loss.{describe_invalid(error.errors())}") from None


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


def checked_claim(request: trainer_pb2.ClaimRequest, own: ServiceSpec) -> ServiceSpec:
    """The run's settings, on the ranks that this trainer has."""
    try:
        spec = TypeAdapter(ServiceSpec).validate_json(request.settings_json)
    except ValidationError as error:
        raise invalid(f"settings_json: {describe_invalid(error.errors())}") from None
    if not Path(request.shared_file).is_file():
        folder = Path(request.shared_file).parent
        raise invalid(f"run_dir: the fleet's trainer cannot see {folder}; under compose, choose one in runs/")
    if spec.model != own.model:
        raise invalid(f"model: the fleet's trainer has {own.model!r}, but the config has {spec.model!r}")
    file = Path(spec.loss.function.rpartition(":")[0]).resolve()
    if spec.loss.function not in (*LOSSES, own.loss.function) and not (
        file.is_file() and file.is_relative_to(Path.cwd())
    ):
        raise invalid(f"loss.function: the fleet's trainer runs only code that lies under its folder, {Path.cwd()}")
    return dataclasses.replace(spec, trainer=spec.trainer.model_copy(update={"ranks": own.trainer.ranks}))
