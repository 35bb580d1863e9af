"""A checkpoint's folder. One that has its name is complete, since it gets the name last.

    checkpoint.json     format_version, each role's base model, lora, freeze_vision, and the caller's notes
    policy/, critic/    torch.distributed.checkpoint: "weights.NAME" and "optimizer.NAME.*", for trained tensors

A change to any of this needs a new FORMAT_VERSION, and `read` must still open the old ones.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from baton.errors import one_line
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import LoraConfig

FORMAT_VERSION = 1
_INDEX = "checkpoint.json"
PARTIAL_SUFFIX = ".partial"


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
    def writing(folder: Path, spec: BackendSpec, notes: dict[str, Any]) -> Iterator[Path]:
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

    @property
    def run_config(self) -> dict[str, Any]:
        """The config of the run that saved it. The notes of a user's own loop may hold anything."""
        config = self.notes.get("config")
        return config if isinstance(config, dict) else {}

    def require_fit(self, spec: BackendSpec) -> None:
        """The same tensors must be trained, on top of the same models."""
        for role in spec.trained_roles:
            if role not in self.models:
                raise ValueError(f"{self.folder} holds no {role}")
            if self.models[role] != spec.model_of(role):
                raise ValueError(
                    f"{self.folder} was trained from model {self.models[role]!r}, not {spec.model_of(role)!r}"
                )
        if (revision := self.run_config.get("revision", spec.revision)) != spec.revision:
            raise ValueError(f"{self.folder} was trained from revision {revision!r}, not {spec.revision!r}")
        lora = spec.trainer.lora
        if self.lora != lora and (self.lora.rank or lora.rank):
            raise ValueError(f"{self.folder} was trained with trainer.lora {self.lora}, not {lora}")
        if self.freeze_vision != spec.trainer.freeze_vision:
            raise ValueError(f"{self.folder} was trained with trainer.freeze_vision {self.freeze_vision}")


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `folder` if the block succeeds."""
    partial = folder.with_name(folder.name + PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
