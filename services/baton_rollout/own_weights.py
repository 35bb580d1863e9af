"""The weights in the model's own files: version 0, and the base of every LoRA adapter."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from safetensors import safe_open

from baton import tasks
from baton.weights.checksum import bit_sums, checksum
from baton.weights.layout import Layout
from baton.weights.sources import Shard


class OwnWeights:
    """Its files stay mapped, so a folder that is replaced or removed later changes nothing."""

    def __init__(self, layout: Layout, files: Mapping[str, str]) -> None:
        """`files` has the path of each saved tensor."""
        self.files, self._layout = dict(files), layout
        self._opened: dict[str, Any] = {path: safe_open(path, "pt") for path in set(files.values())}
        self._names = [next(filter(files.__contains__, (each.name, *each.aliases)), "") for each in layout.specs]

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why the files cannot stand in for a snapshot, if they cannot."""
        for spec, name in zip(self._layout.specs, self._names, strict=True):
            if not name or tuple(self._opened[self.files[name]].get_slice(name).get_shape()) != spec.shape:
                return f"the model's own files do not hold {spec.name} as safetensors, under that name and shape"
        return None

    def tensors(self, aliases: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
        """Under a snapshot's names, but in the files' dtypes: an engine may keep a tensor more exactly than that."""
        for spec, name in zip(self._layout.specs, self._names, strict=True):
            tensor = self._opened[self.files[name]].get_tensor(name)
            yield from ((each, tensor) for each in (spec.name, *(spec.aliases if aliases else ())))

    @functools.cached_property
    def checksum(self) -> tasks.Pending[str]:
        """It reads every file, so it is computed only once an adapter asks for it."""
        shards = (Shard.whole(*each) for each in self.tensors(aliases=False))
        return tasks.in_daemon_thread(lambda: checksum(self._layout, [bit_sums(self._layout, shards)]))
