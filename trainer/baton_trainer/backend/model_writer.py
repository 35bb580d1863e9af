"""Writes a trained model as a folder for `from_pretrained`, in the form of the checkpoint that it was trained from."""

import copy
import json
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.dynamic_module_utils import custom_object_save

from baton.errors import writing
from baton.model import pretrained
from baton.model.stored import StoredTensors
from baton.types import ModelSource
from baton.weights.capturing.base_check import require_stored_layout
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.capturing.sources import NamedTensor
from baton.weights.capturing.writer import TensorNames
from baton_trainer.backend.other_files import copy_other_files

_SHARD_BYTES = 4 << 30
_SCALE = "_scale_inv"  # An FP8 checkpoint has a weight's scales under its name with this suffix.
_PLAIN_DTYPES = ("F32", "BF16", "F16")


class ModelWriter:
    """Making one raises if the base model cannot be written back, so a run makes it before it trains."""

    def __init__(self, source: ModelSource, download: bool = True) -> None:
        self._source = source
        self._config = pretrained.load_config(source)
        self._quantization = pretrained.quantization_of(self._config)
        self.stored = StoredTensors.of(source, download)
        self.names = SavedNames(self._config, self.stored.shapes)
        self.is_comparable = bool(self.stored.shapes) and not self._quantization
        layout = self.names.layout(torch.float32)
        # The tensors that transformers does not load, such as layers for multi-token prediction.
        self._unloaded = [name for name in self.stored.shapes if name not in layout.index]
        if self._quantization:
            self._unloaded = self._without_quantization_data(self._unloaded, layout.index)
        if self.is_comparable:
            require_stored_layout(layout, self.stored)

    def write(
        self, tensors: Iterable[NamedTensor], folder: Path, dtype: torch.dtype, in_float32: Collection[str] = ()
    ) -> None:
        """Writes one weight file at a time. `in_float32` names tensors that are not to be rounded to `dtype`."""
        folder.mkdir(parents=True, exist_ok=True)
        _write_shards(self._as_stored(tensors, dtype, in_float32), folder)
        with writing(folder):
            model_class = pretrained.model_class(self._config)
            if model_class.is_remote_code():
                custom_object_save(model_class, folder)
            copy_other_files(self._source, self.stored, folder)
            self._write_config(folder, torch.float32 if in_float32 else dtype)

    def _as_stored(
        self, tensors: Iterable[NamedTensor], dtype: torch.dtype, in_float32: Collection[str]
    ) -> Iterator[NamedTensor]:
        layout = self.names.layout(dtype, self.stored.precise.union(in_float32))
        expected = TensorNames(layout)
        missing = {spec.name for spec in layout.specs}
        for name, tensor in tensors:
            spec = layout.specs[expected.admit(name, tensor, tuple(tensor.shape))]
            missing.discard(spec.name)
            # A tied tensor is written under each name that the base model has it under.
            stored_names = [alias for alias in (spec.name, *spec.aliases) if alias in self.stored.shapes]
            for stored_name in stored_names or [spec.name]:
                yield stored_name, tensor.to("cpu", spec.dtype, copy=True)
        if missing:
            raise ValueError(f"the trained model lacks tensor {min(missing)!r}")
        for name in self._unloaded:
            if self._quantization and name + _SCALE in self.stored.shapes:
                yield name, self._dequantized(name).to(dtype)
            else:
                yield name, self.stored.read(name).clone()

    def _without_quantization_data(self, names: list[str], loaded: Collection[str]) -> list[str]:
        """Leaves out scales, and the packed forms of loaded weights, which a dequantized model has no use for."""
        quantized_modules = set()
        for name, dtype in self.stored.dtypes.items():
            if dtype not in _PLAIN_DTYPES:
                quantized_modules.add(name.rpartition(".")[0])
        loaded_modules = {name.rpartition(".")[0] for name in loaded}
        kept = []
        for name in names:
            module = name.rpartition(".")[0]
            if name.endswith(_SCALE) or (module in quantized_modules and module in loaded_modules):
                continue
            if self.stored.dtypes[name] not in _PLAIN_DTYPES and name + _SCALE not in self.stored.shapes:
                raise ValueError(
                    f"model {self._source.name!r}: its quantized tensor {name!r} cannot be carried into a "
                    "dequantized model; set model to a copy that is not quantized"
                )
            kept.append(name)
        return kept

    def _dequantized(self, name: str) -> torch.Tensor:
        weight = self.stored.read(name).float()
        scales = self.stored.read(name + _SCALE).float()
        block = self._quantization.get("weight_block_size") or ()
        for dimension, size in enumerate(block, weight.ndim - len(block)):
            scales = scales.repeat_interleave(size, dimension).narrow(dimension, 0, weight.shape[dimension])
        return weight * scales

    def _write_config(self, folder: Path, dtype: torch.dtype) -> None:
        config = copy.deepcopy(self._config)
        for part in (config, *(getattr(config, name) for name in config.sub_configs)):
            if part is not None:
                part.dtype = dtype
                vars(part).pop("quantization_config", None)
        config.save_pretrained(folder)


def _write_shards(tensors: Iterable[NamedTensor], folder: Path) -> None:
    """The first file is `model.safetensors`, and gets its number only if others follow."""
    files: dict[str, str] = {}
    total_size = 0
    for number, shard in enumerate(_in_shards(tensors)):
        file = f"model-{number:05}.safetensors"
        save_tensors(shard, folder / (file if number else "model.safetensors"))
        files.update(dict.fromkeys(shard, file))
        total_size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(set(files.values())) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": files}
        with writing(folder):
            (folder / "model.safetensors").rename(folder / "model-00000.safetensors")
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _in_shards(tensors: Iterable[NamedTensor]) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """Saves the tensors with a new file's usual permissions, where safetensors would allow only the owner."""
    with writing(path):
        path.touch()
        mode = stat.S_IMODE(path.stat().st_mode)
        save_file(tensors, path, {"format": "pt"})
        path.chmod(mode)
