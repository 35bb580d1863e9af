"""Carries a base model's other files into a trained one: the tokenizer, the licence, settings that Baton never reads.

Weights in other formats stay behind, since a program that prefers them would serve the untrained model.
"""

import contextlib
import fnmatch
import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from safetensors import safe_open
from transformers.utils import CONFIG_NAME, cached_file

from baton.model import pretrained
from baton.model.adapter import base_of
from baton.model.stored import StoredTensors
from baton.types import ModelSource

_WEIGHT_SUFFIXES = (
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "gguf",
    "h5",
    "msgpack",
    "ot",
    "onnx*",
    "tflite",
    "distcp",
)
_WEIGHTS = [*(f"*.{suffix}" for suffix in _WEIGHT_SUFFIXES), "*.index.json"]
# These describe the base model's weights, and not the new ones.
_DESCRIPTIONS = (CONFIG_NAME, "adapter_config.json", "hf_quant_config.json", "quantize_config.json")
_TOKENIZER_FILES = ("tokenizer", "special_tokens_map", "added_tokens", "chat_template.jinja", "vocab", "merges")


def copy_other_files(source: ModelSource, stored: StoredTensors, folder: Path) -> None:
    """The files of an adapter's folder, such as its tokenizer, take the place of the base model's."""
    base_folder = _folder_of(base_of(source))
    files = {}
    for path in [*_files_in(base_folder, folder.resolve()), *_side_weights(base_folder, stored)]:
        files[path.relative_to(base_folder)] = path
    if source.is_adapter:
        adapter_folder = Path(source.name).resolve()
        if (adapter_folder / "tokenizer_config.json").is_file():
            files = {name: path for name, path in files.items() if not str(name).startswith(_TOKENIZER_FILES)}
        for path in _files_in(adapter_folder, folder.resolve()):
            files[path.relative_to(adapter_folder)] = path
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _folder_of(source: ModelSource) -> Path:
    if Path(source.name).is_dir():
        return Path(source.name).resolve()
    with pretrained.reading(source, "files"):
        snapshot = Path(str(cached_file(source.name, CONFIG_NAME, revision=source.revision))).parent
    # Without a network the cache has to do. It holds every file that the run has read.
    with contextlib.suppress(OSError):
        huggingface_hub.snapshot_download(source.name, revision=snapshot.name, ignore_patterns=_WEIGHTS)
    return snapshot


def _files_in(base_folder: Path, output: Path) -> Iterator[Path]:
    """A subfolder with weights holds another model or a run, so all of it is left out."""
    for path in sorted(base_folder.iterdir()):
        if path.name.startswith(".") or path.name in _DESCRIPTIONS or _holds_weights(path):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not output.is_relative_to(path):
            files = sorted(inner for inner in path.rglob("*") if inner.is_file())
            if not any(map(_holds_weights, files)):
                yield from files


def _holds_weights(path: Path) -> bool:
    return any(fnmatch.fnmatch(path.name, pattern) for pattern in _WEIGHTS)


def _side_weights(base_folder: Path, stored: StoredTensors) -> list[Path]:
    """Returns the safetensors files that add a part to the model, such as a draft head, and are no copy of it."""
    own_files = {Path(path).name for path in stored.files.values()}
    found = []
    elements = 0
    for path in sorted(base_folder.glob("*.safetensors")):
        if path.name in own_files:
            continue
        with safe_open(path, "pt") as file:
            names = file.keys()
            if stored.shapes.keys().isdisjoint(names):
                found.append(path)
                elements += sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    is_a_copy = 2 * elements >= sum(map(math.prod, stored.shapes.values()))
    return [] if is_a_copy else found
