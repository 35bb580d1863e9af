"""A checkpoint's folder. It is renamed into place last, so a folder with its final name is complete.

    checkpoint.json     format_version, the base models' names, lora, freeze_vision, and the caller's metadata;
                        since format 2 also the rollout replicas' dtype, and each other file's size and digest
    policy/, critic/    torch.distributed.checkpoint: "weights.NAME" and "optimizer.NAME.*", for trained tensors

A change to any of this needs a new FORMAT_VERSION, and `read` must still open the old ones.
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import xxhash

from baton.errors import one_line, writing
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import LoraConfig

FORMAT_VERSION = 2
_INDEX = "checkpoint.json"
PARTIAL_SUFFIX = ".baton-partial"  # Baton deletes folders with this suffix, so it must be an unusual one.
_READERS = 8

Files = dict[str, tuple[int, str]]  # Each file's size and xxh3 digest, by relative path.


class CorruptCheckpoint(ValueError):
    """A checkpoint's file is missing or corrupt."""


@dataclass
class CheckpointFiles:
    folder: Path
    files: Files = field(default_factory=dict)
    dtype: str | None = None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    models: dict[str, str]  # This maps each trained role (policy, critic) to the model that it started from.
    lora: LoraConfig
    freeze_vision: bool
    notes: dict[str, Any]
    dtype: str | None  # `dtype` and `files` are None in a checkpoint of format version 1.
    files: Files | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            index = json.loads((folder / _INDEX).read_text())
            if (found := index["format_version"]) <= FORMAT_VERSION:
                trained = index["models"], LoraConfig(**index["lora"]), index["freeze_vision"], dict(index["notes"])
                files = {name: (size, digest) for name, (size, digest) in index["files"].items()} if found > 1 else None
                return cls(folder.absolute(), *trained, index.get("dtype"), files)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CorruptCheckpoint(
                f"{folder} is not a checkpoint that can be read: {_INDEX}: {one_line(error)}"
            ) from None
        raise ValueError(f"{folder} has format {found}, and this Baton reads up to {FORMAT_VERSION}")

    @staticmethod
    @contextlib.contextmanager
    def writing(folder: Path, spec: BackendSpec, notes: dict[str, Any]) -> Iterator[CheckpointFiles]:
        """Yields a temporary folder for the weights and optimizer state. It becomes `folder` if the block succeeds."""
        with replacing(folder) as partial:
            yield (contents := CheckpointFiles(partial))
            index = {
                "format_version": FORMAT_VERSION,
                "models": {role: spec.model_of(role) for role in spec.trained_roles},
                "lora": spec.trainer.lora.model_dump(),
                "freeze_vision": spec.trainer.freeze_vision,
                "dtype": contents.dtype,
                "files": contents.files,
                "notes": notes,
            }
            with writing(folder / _INDEX), (partial / _INDEX).open("w") as file:
                json.dump(index, file, indent=2)
                file.flush()
                os.fsync(file.fileno())

    def verify(self) -> None:
        """Checks each file's size and digest. Format version 1 has no digests, so only sizes are checked."""

        def check(name: str, size: int, digest: str | None) -> None:
            try:
                found = (path := self.folder / name).stat().st_size
                if found < size or (digest and found != size):
                    raise CorruptCheckpoint(f"{path} is damaged: it has {found} bytes, and was written with {size}")
                if digest and digest_of(path) != digest:
                    raise CorruptCheckpoint(f"{path} is damaged: its bytes are not those that were written")
            except OSError as error:
                raise CorruptCheckpoint(f"{path} cannot be read: {error.strerror}") from None

        expected = self._sizes_in_format_1() if self.files is None else self.files
        with ThreadPoolExecutor(_READERS) as readers:
            list(readers.map(lambda name: check(name, *expected[name]), expected))

    def _sizes_in_format_1(self) -> dict[str, tuple[int, None]]:
        from torch.distributed.checkpoint import FileSystemReader

        sizes: dict[str, tuple[int, None]] = {}
        for role in self.models:
            try:
                pieces = FileSystemReader(self.folder / role).read_metadata().storage_data.values()
            except Exception as error:  # A truncated pickle can raise any exception.
                raise CorruptCheckpoint(f"{self.folder / role / '.metadata'} is damaged: {one_line(error)}") from None
            for piece in sorted(pieces, key=lambda piece: piece.offset):
                sizes[f"{role}/{piece.relative_path}"] = piece.offset + piece.length, None
        return sizes

    @property
    def run_config(self) -> dict[str, Any]:
        """Returns the config of the run that saved this checkpoint, or {} if a custom training loop saved it."""
        config = self.notes.get("config")
        return config if isinstance(config, dict) else {}

    def require_compatible(self, spec: BackendSpec) -> None:
        """Raises ValueError unless `spec` trains the same tensors of the same base models."""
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


def digest_of(path: Path) -> str:
    """Digests are cached, because a run verifies a checkpoint twice: before it starts its services, and at load."""
    status = path.stat()
    return _digest_of(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(4096)
def _digest_of(path: Path, _state: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder whose contents take the place of `folder`'s if the block succeeds."""
    folder = folder.resolve()
    # An existing folder may be a mount point or a working directory, which cannot be renamed over.
    in_place = folder.is_dir() and (
        os.path.ismount(folder) or {each.name for each in folder.iterdir()} <= {PARTIAL_SUFFIX}
    )
    partial = folder / PARTIAL_SUFFIX if in_place else folder.with_name(folder.name + PARTIAL_SUFFIX)
    shutil.rmtree(partial, ignore_errors=True)
    with writing(folder):
        partial.mkdir(parents=True)
    try:
        yield partial
        if not in_place:
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)
            return
        # checkpoint.json and config.json mark a folder as complete, so they are moved last.
        for each in sorted(partial.iterdir(), key=lambda each: each.name in (_INDEX, "config.json")):
            each.replace(folder / each.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
