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

    def tensor_of(self, snapshot: Bytes, tensor: int) -> torch.Tensor:
        spec, start = self.specs[tensor], self._offsets[tensor]
        return torch.from_numpy(snapshot)[start : start + spec.nbytes].view(spec.dtype).view(spec.shape)

    def digest_of(self, snapshot: Bytes, tensor: int) -> int:
        return xxhash.xxh3_64_intdigest(self.bytes_of(snapshot, tensor).data)

    @property
    def float_dtype(self) -> torch.dtype | None:
        """The dtype of the model's floating-point tensors, if they share one."""
        dtypes = {spec.dtype for spec in self.specs if spec.dtype.is_floating_point}
        return dtypes.pop() if len(dtypes) == 1 else None

    def tensors(self, snapshot: Bytes, aliases: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
        """Views into a snapshot. A tied tensor comes under each name: engines may keep two copies of it."""
        for index, spec in enumerate(self.specs):
            tensor = self.tensor_of(snapshot, index)
            for name in (spec.name, *spec.aliases) if aliases else (spec.name,):
                yield name, tensor

    def snapshot_digest(self, tensor_digests: Sequence[int]) -> str:
        return xxhash.xxh3_128_hexdigest(self.digest.encode() + np.array(tensor_digests, "<u8").tobytes())
