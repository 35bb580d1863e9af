"""Checkpoint folders. One that has its name is complete, since it gets the name last.

    checkpoint.json     format_version, each role's base model, lora, freeze_vision, and the caller's notes
    policy/, critic/    torch.distributed.checkpoint: "weights.NAME" and "optimizer.NAME.*", for trained tensors

A change to any of this needs a new FORMAT_VERSION, and `read` must still open the old ones.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt

from baton.errors import one_line
from baton_trainer.records import Records
from baton_trainer.section import Section
from baton_trainer.service.config import LoraConfig, ServiceSpec

FORMAT_VERSION = 1
_INDEX = "checkpoint.json"
_PARTIAL = ".partial"


class CheckpointConfig(Section):
    every: PositiveInt | None = None  # Steps. There is always one at the end, and on SIGINT or SIGTERM.
    keep: PositiveInt = 2


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    models: dict[str, str]  # By role.
    lora: LoraConfig
    freeze_vision: bool
    notes: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            index = json.loads((folder / _INDEX).read_text())
            if (found := index["format_version"]) != FORMAT_VERSION:
                raise ValueError(f"it has format {found}, and this Baton reads up to {FORMAT_VERSION}")
            lora = LoraConfig(**index["lora"])
            return cls(folder.absolute(), index["models"], lora, index["freeze_vision"], index["notes"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{folder} is not a checkpoint that can be read: {one_line(error)}") from None

    @staticmethod
    @contextlib.contextmanager
    def writing(folder: Path, spec: ServiceSpec, notes: dict[str, Any]) -> Iterator[Path]:
        """Yields the place for the roles' state. It becomes `folder` if the block succeeds."""
        with replacing(folder) as partial:
            yield partial
            index = {
                "format_version": FORMAT_VERSION,
                "models": {role: spec.model_of(role) for role in spec.trained_roles},
                "lora": spec.trainer.lora.model_dump(),
                "freeze_vision": spec.trainer.freeze_vision,
                "notes": notes,
            }
            with (partial / _INDEX).open("w") as file:
                json.dump(index, file, indent=2)
                file.flush()
                os.fsync(file.fileno())

    def require_fit(self, spec: ServiceSpec) -> None:
        """The same tensors must be trained, on top of the same models."""
        for role in spec.trained_roles:
            if role not in self.models:
                raise ValueError(f"{self.folder} holds no {role}")
            if self.models[role] != spec.model_of(role):
                raise ValueError(
                    f"{self.folder} was trained from model {self.models[role]!r}, not {spec.model_of(role)!r}"
                )
        lora = spec.trainer.lora
        if self.lora != lora and (self.lora.rank or lora.rank):
            raise ValueError(f"{self.folder} was trained with trainer.lora {self.lora}, not {lora}")
        if self.freeze_vision != spec.trainer.freeze_vision:
            raise ValueError(f"{self.folder} was trained with trainer.freeze_vision {self.freeze_vision}")


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `folder` if the block succeeds."""
    partial = folder.with_name(folder.name + _PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


class RunCheckpoints:
    """`run_dir/checkpoints/step-N`, as the loop writes them. Their notes hold the `step`."""

    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir / "checkpoints"
        self._records = Records(run_dir)

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:06}"

    def all(self) -> list[Checkpoint]:
        folders = [each for each in self._root.glob("step-*") if re.fullmatch(r"step-\d+", each.name)]
        return sorted(map(Checkpoint.read, folders), key=lambda each: each.notes["step"])

    def last(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def best(self) -> Checkpoint | None:
        """By validation reward. The later one wins a tie."""
        scores = {row["step"]: row.get("reward/mean") for row in self._records.rows("validation")}
        scored = [each for each in reversed(self.all()) if scores.get(each.notes["step"]) is not None]
        return max(scored, key=lambda each: scores[each.notes["step"]] or 0.0, default=None)

    def prune(self, keep: int) -> None:
        best = self.best()
        for checkpoint in self.all()[:-keep]:
            if checkpoint != best:  # It loses its name first, so that a kill leaves no half of one.
                checkpoint.folder.rename(checkpoint.folder.with_name(checkpoint.folder.name + _PARTIAL))
        for partial in self._root.glob(f"*{_PARTIAL}"):
            shutil.rmtree(partial)
