"""The models that a run starts from, named by their content: a hub model by its commit, a folder by its files' digests.

A checkpoint holds only trained tensors. On any other base it would load without an error, and be another model.
"""

import dataclasses
import fnmatch
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from transformers.utils import cached_file

from baton.model import pretrained
from baton.types import ModelSource
from baton_trainer.backend.digests import READERS, digest_of
from baton_trainer.backend.spec import BackendSpec

log = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
# A model's weights are in the first of these that exists, or in the files that its index lists.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# These say what the weights compute, and what a token id means.
_DEFINITIONS = ("config.json", _ADAPTER_CONFIG, "tokenizer.json", "*.model", "vocab.*", "merges.txt")
# People mend these during a run, and trained tensors stay valid.
_SETTINGS = ("generation_config.json", "tokenizer_config.json", "*processor_config.json", "chat_template.*", "*.py")


@dataclass(frozen=True)
class Base:
    """Names the content of a model that a run starts from, so that a change to it is found."""

    name: str
    commit: str | None = None  # Only a hub model has a commit, and only a folder has `files`.
    files: dict[str, str] = field(default_factory=dict)
    adapts: "Base | None" = None  # If this is an adapter, that is the model under it.

    @property
    def revision(self) -> str | None:
        """Returns the revision at which this name gives this content."""
        return self.adapts.commit if self.adapts else self.commit

    def require_same(self, found: "Base", user: str) -> None:
        """Raises ValueError if `found` has other content than this base, on which `user` rests. Its name may differ."""
        if self.commit != found.commit:
            if self.commit is None or self.name != found.name:
                raise ValueError(f"{user} was trained from model {self.name!r}, not {found.name!r}")
            raise ValueError(
                f"{user} rests on {self.name!r} at revision {self.commit}, not {found.commit}; "
                "set `revision` to that commit, or start a new run"
            )
        names = sorted(self.files.keys() | found.files.keys())
        changed = [name for name in names if self.files.get(name) != found.files.get(name)]
        essential = [name for name in changed if not _matches(name, _SETTINGS)]
        if essential:
            more = f" and {len(essential) - 1} more" if len(essential) > 1 else ""
            raise ValueError(
                f"{user} was trained from model {self.name!r} as it was then, and {found.name!r} differs from that "
                f"in {essential[0]}{more}; restore that model or name a copy of it, or start a new run"
            )
        if changed:
            log.warning("model %r has another %s than when %s began", found.name, ", ".join(changed), user)
        if self.adapts and found.adapts:
            self.adapts.require_same(found.adapts, user)


def identify(source: ModelSource) -> Base:
    """Reads every byte of a folder's weights, once in a process. Of a hub model it fetches only the config."""
    base = _identify_alone(source)
    adapted = _model_under(source)
    return dataclasses.replace(base, adapts=_identify_alone(adapted)) if adapted else base


def identify_all(spec: BackendSpec) -> dict[str, Base]:
    """Returns the base of each role. The reference has the policy's."""
    return {role: identify(spec.source_of(role)) for role in spec.roles if role != "reference"}


def hub_commits(spec: BackendSpec) -> dict[str, str]:
    """Returns a commit for each hub model: the one in `spec.commits`, or else the one that its revision names now."""
    commits = dict(spec.commits)
    for role in spec.roles:
        source = spec.source_of(role)
        # An adapter's folder has no commits, so its revision is that of the model under it.
        on_hub = _model_under(source) or source
        if source.name not in commits and not Path(on_hub.name).is_dir():
            commits[source.name] = _commit_of(on_hub)
    return commits


def _identify_alone(source: ModelSource) -> Base:
    folder = Path(source.name)
    if not folder.is_dir():
        return Base(source.name, commit=_commit_of(source))
    with pretrained.reading(source, "weights"), ThreadPoolExecutor(READERS) as readers:
        names = _file_names(folder)
        digests = readers.map(digest_of, [folder / name for name in names])
        return Base(source.name, files=dict(zip(names, digests, strict=True)))


def _model_under(source: ModelSource) -> ModelSource | None:
    """Returns None unless `source` is an adapter's folder."""
    path = Path(source.name, _ADAPTER_CONFIG)
    if not path.is_file():
        return None
    with pretrained.reading(source, _ADAPTER_CONFIG):
        settings = json.loads(path.read_bytes())
        name = settings.get("base_model_name_or_path")
    return ModelSource(name, settings.get("revision") or source.revision) if name else None


def _commit_of(source: ModelSource) -> str:
    with pretrained.reading(source, "config"):
        path = cached_file(source.name, "config.json", revision=source.revision)
    if path is None:
        pretrained.load_config(source)  # This raises an error that says what the repository holds instead.
        raise ValueError(f"model {source.name!r} has no config.json")
    return Path(path).parent.name  # The hub's cache has a folder for each commit.


def _file_names(folder: Path) -> list[str]:
    """Leaves out what no loader reads, such as a model card or the same weights in a second format."""
    present = [path.name for path in folder.iterdir() if path.is_file()]
    names = {name for name in present if _matches(name, _DEFINITIONS + _SETTINGS)}
    names.update(_weight_files(folder, _WEIGHTS), _weight_files(folder, _ADAPTER_WEIGHTS))
    return sorted(names)


def _weight_files(folder: Path, kinds: tuple[str, ...]) -> list[str]:
    for name in kinds:
        index = folder / f"{name}.index.json"
        if (folder / name).is_file():
            return [name]
        if index.is_file():
            return list(json.loads(index.read_bytes())["weight_map"].values())
    return []


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
