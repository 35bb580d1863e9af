"""A checkpoint's folder. It is renamed into place last, so a folder with its final name is complete.

    checkpoint.json     format_version, the base models' names, lora, freeze_vision, and the caller's metadata;
                        since format 2 also the rollout replicas' dtype, and each other file's size and digest;
                        since format 3 also each base model's commit or digests, what LoRA adapts (lora_targets), and a
                        digest of all its other keys
    policy/, critic/    torch.distributed.checkpoint: "weights.NAME" and "optimizer.NAME.*", for trained tensors

A change to any of this needs a new FORMAT_VERSION, and `read` must still open the old ones.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import xxhash
from pydantic import TypeAdapter

from baton.errors import one_line, writing
from baton.types import ModelSource
from baton_trainer.backend.bases import Base, identify, identify_all
from baton_trainer.backend.digests import READERS, digest_of
from baton_trainer.backend.lora import targets_for
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import LoraConfig

FORMAT_VERSION = 3
INDEX = "checkpoint.json"
PARTIAL_SUFFIX = ".baton-partial"  # Baton deletes folders with this suffix, so it must be an unusual one.
_BASES = TypeAdapter(dict[str, Base])

Files = dict[str, tuple[int, str]]  # Each file's size and xxh3 digest, by relative path.


class CorruptCheckpoint(ValueError):
    """A checkpoint's file is missing or corrupt."""


@dataclass
class CheckpointFiles:
    """What the writer of a checkpoint fills in, for its index."""

    folder: Path
    files: Files = field(default_factory=dict)
    dtype: str | None = None
    bases: dict[str, Base] = field(default_factory=dict)
    lora_targets: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder and its index, in today's terms whatever its format."""

    folder: Path
    models: dict[str, str]  # This maps each trained role (policy, critic) to the model that it started from.
    lora: LoraConfig
    freeze_vision: bool
    notes: dict[str, Any]
    dtype: str | None  # `dtype` and `files` are None in a checkpoint of format version 1.
    files: Files | None
    bases: dict[str, Base]  # This has the policy's, the critic's and the teacher's. It is empty before format 3.
    recorded_targets: list[str] | None = None  # See `lora_targets`. It is None before format 3.

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            index = json.loads((folder / INDEX).read_text())
            found = index["format_version"]
            # The digest is checked first, since the damage may be in the version itself.
            if "digest" in index or found == FORMAT_VERSION:
                written_digest = index.pop("digest")
                if written_digest != _digest_of_index(index):
                    raise ValueError("it is damaged: its contents are not those that were written")
            if found <= FORMAT_VERSION:
                return cls(
                    folder=folder.absolute(),
                    models=index["models"],
                    lora=LoraConfig(**index["lora"]),
                    freeze_vision=index["freeze_vision"],
                    notes=dict(index["notes"]),
                    dtype=index.get("dtype"),
                    files={name: tuple(file) for name, file in index["files"].items()} if found > 1 else None,
                    bases=_BASES.validate_python(index.get("bases", {})),
                    recorded_targets=index.get("lora_targets"),
                )
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CorruptCheckpoint(
                f"{folder} is not a checkpoint that can be read: {INDEX}: {one_line(error)}"
            ) from None
        raise ValueError(f"{folder} has format {found}, and this Baton reads up to {FORMAT_VERSION}")

    @staticmethod
    @contextlib.contextmanager
    def writing(folder: Path, spec: BackendSpec, notes: dict[str, Any]) -> Iterator[CheckpointFiles]:
        """Yields a temporary folder for the weights and optimizer state. It becomes `folder` if the block succeeds."""
        with replacing(folder) as partial:
            contents = CheckpointFiles(partial)
            yield contents
            index = {
                "format_version": FORMAT_VERSION,
                "models": {role: spec.model_of(role) for role in spec.trained_roles},
                "lora": spec.trainer.lora.model_dump(),
                "lora_targets": contents.lora_targets,
                "freeze_vision": spec.trainer.freeze_vision,
                "dtype": contents.dtype,
                "bases": _BASES.dump_python(contents.bases),
                "files": contents.files,
                "notes": notes,
            }
            index["digest"] = _digest_of_index(index)
            with writing(folder / INDEX), (partial / INDEX).open("w") as file:
                json.dump(index, file, indent=2)
                file.flush()
                os.fsync(file.fileno())

    def verify(self) -> None:
        """Checks each file's size and digest. Format version 1 has no digests, so only sizes are checked."""

        def check(name: str, size: int, digest: str | None) -> None:
            path = self.folder / name
            try:
                found = path.stat().st_size
                if found < size or (digest and found != size):
                    raise CorruptCheckpoint(f"{path} is damaged: it has {found} bytes, and was written with {size}")
                if digest and digest_of(path) != digest:
                    raise CorruptCheckpoint(f"{path} is damaged: its bytes are not those that were written")
            except OSError as error:
                raise CorruptCheckpoint(f"{path} cannot be read: {error.strerror}") from None

        expected = self._sizes_in_format_1() if self.files is None else self.files
        with ThreadPoolExecutor(READERS) as readers:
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

    def lora_targets(self) -> list[str]:
        """Returns what the adapter is on, as a value of `trainer.lora.targets`.

        Formats 1 and 2 did not record the default, which had no experts. The names of their tensors tell it.
        """
        from torch.distributed.checkpoint import FileSystemReader

        if not self.lora.rank:
            return []
        named = self.recorded_targets or self.lora.targets
        if named:
            return named
        try:
            saved = FileSystemReader(self.folder / "policy").read_metadata().state_dict_metadata
        except Exception as error:  # A truncated pickle can raise any exception.
            raise CorruptCheckpoint(f"{self.folder / 'policy' / '.metadata'} is damaged: {one_line(error)}") from None
        layers = [name.partition(".lora_A.")[0] for name in saved if ".lora_A." in name]
        return list(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))

    @property
    def run_config(self) -> dict[str, Any]:
        """Returns the config of the run that saved this checkpoint, or {} if a custom training loop saved it."""
        config = self.notes.get("config")
        return config if isinstance(config, dict) else {}

    def policy_source(self, moved_to: str | None = None) -> ModelSource:
        """Returns the model that the policy started from. Raises ValueError if that now has other content."""
        config = self.run_config
        base = self.bases.get("policy")
        source = ModelSource(
            moved_to or self.models["policy"],
            (base and base.revision) or config.get("revision"),
            config.get("trust_remote_code", False),
            config.get("rollout", {}).get("vllm", {}).get("hf_overrides") or {},
        )
        if base is not None:
            base.require_same(identify(source), str(self.folder))
        return source

    def commits_for(self, spec: BackendSpec) -> dict[str, str]:
        """Returns the commits of the hub models that `spec` still asks for, wherever their branches are by now."""
        commits = {base.name: base.revision for base in self.bases.values() if base.revision}
        if spec.revision != self.run_config.get("revision"):
            commits.pop(spec.model, None)
        return commits

    def require_compatible(self, spec: BackendSpec, loaded: Mapping[str, Base] | None = None) -> None:
        """Raises ValueError unless `spec` trains the same tensors of the same base models.

        `loaded` has the bases of ranks that are already running. Without it, the models' files are read.
        """
        for role in spec.trained_roles:
            if role not in self.models:
                raise ValueError(f"{self.folder} holds no {role}")
        if self.bases:
            self._require_same_bases(loaded or identify_all(spec))
        else:
            self._require_same_names(spec)
        self._require_same_adapter(spec)
        if self.freeze_vision != spec.trainer.freeze_vision:
            raise ValueError(f"{self.folder} was trained with trainer.freeze_vision {self.freeze_vision}")

    def _require_same_adapter(self, spec: BackendSpec) -> None:
        lora = spec.trainer.lora
        if self.lora.rank != lora.rank or (lora.rank and self.lora.alpha != lora.alpha):
            raise ValueError(f"{self.folder} was trained with trainer.lora {self.lora}, not {lora}")
        saved = self.lora_targets()
        wanted = targets_for(spec.source_of("policy"), lora)
        if set(saved) != set(wanted):
            raise ValueError(
                f"{self.folder} has an adapter on other layers than {', '.join(wanted)}; "
                f"set trainer.lora.targets to [{', '.join(saved)}]"
            )

    def _require_same_bases(self, bases: Mapping[str, Base]) -> None:
        for role, found in bases.items():
            saved = self.bases.get(role)
            # No saved tensor rests on the teacher, so a config may name another.
            if saved is not None and (role != "teacher" or saved.name == found.name):
                saved.require_same(found, str(self.folder))

    def _require_same_names(self, spec: BackendSpec) -> None:
        for role in spec.trained_roles:
            if self.models[role] != spec.model_of(role):
                raise ValueError(
                    f"{self.folder} was trained from model {self.models[role]!r}, not {spec.model_of(role)!r}"
                )
        revision = self.run_config.get("revision", spec.revision)
        if revision != spec.revision:
            raise ValueError(f"{self.folder} was trained from revision {revision!r}, not {spec.revision!r}")


def _digest_of_index(index: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(index).encode())


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder whose contents take the place of `folder`'s if the block succeeds."""
    folder = folder.resolve()
    # An existing folder may be a mount point or a working directory, which cannot be renamed over.
    in_place = folder.is_dir() and (
        os.path.ismount(folder) or {path.name for path in folder.iterdir()} <= {PARTIAL_SUFFIX}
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
        for path in sorted(partial.iterdir(), key=lambda path: path.name in (INDEX, "config.json")):
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
