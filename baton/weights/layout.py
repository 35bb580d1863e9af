"""Where each tensor of a model lies in a snapshot's bytes.

The layout depends on the model alone, never on the order of sending, so digests and deltas mean the
same on every machine.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import xxhash

from baton.v1 import weights_pb2
from baton.weights.buffers import Bytes

ALIGNMENT = 256


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    aliases: tuple[str, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Layout:
    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self.specs = list(specs)
        self.index = {name: i for i, spec in enumerate(self.specs) for name in (spec.name, *spec.aliases)}
        self._offsets = [0]
        for spec in self.specs:
            self._offsets.append(self._offsets[-1] + align(spec.nbytes))
        self.nbytes = self._offsets[-1]
        self.digest = xxhash.xxh3_128_hexdigest(self.to_manifest().SerializeToString(deterministic=True))

    @classmethod
    def from_manifest(cls, manifest: weights_pb2.Manifest) -> Self:
        return cls(
            TensorSpec(each.name, tuple(each.shape), getattr(torch, each.dtype), tuple(each.aliases))
            for each in manifest.tensors
        )

    def to_manifest(self) -> weights_pb2.Manifest:
        manifest = weights_pb2.Manifest()
        for spec in self.specs:
            dtype = str(spec.dtype).removeprefix("torch.")
            manifest.tensors.add(name=spec.name, shape=spec.shape, dtype=dtype, aliases=spec.aliases)
        return manifest

    def bytes_of(self, snapshot: Bytes, tensor: int) -> Bytes:
        start = self._offsets[tensor]
        return snapshot[start : start + self.specs[tensor].nbytes]

    def tensors(self, snapshot: Bytes, aliases: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
        """Views into a snapshot. A tied tensor comes under each name: engines may keep two copies of it."""
        whole = torch.from_numpy(snapshot)
        for spec, start in zip(self.specs, self._offsets, strict=False):
            tensor = whole[start : start + spec.nbytes].view(spec.dtype).view(spec.shape)
            for name in (spec.name, *spec.aliases) if aliases else (spec.name,):
                yield name, tensor

    def snapshot_digest(self, tensor_digests: Sequence[int]) -> str:
        return xxhash.xxh3_128_hexdigest(self.digest.encode() + np.array(tensor_digests, "<u8").tobytes())
