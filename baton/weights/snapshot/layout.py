"""Where each tensor of a model lies in a snapshot's bytes.

The layout depends on the model alone, never on the order of sending, so digests and deltas mean the
same on every machine.
"""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import xxhash

from baton.runtime import phases
from baton.v1 import weights_pb2
from baton.weights.snapshot.buffers import Bytes

ALIGNMENT = 256
# Tensors are hashed, compared and patched in pieces of this size, which fit in the CPU's cache.
PIECE_BYTES = 4 << 20
THREADS = min(os.cpu_count() or 1, 8)


def align(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's saved name, shape and dtype, and the other names that are tied to it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    aliases: tuple[str, ...] = ()

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Extent(NamedTuple):
    """A byte range of one tensor. Weights are hashed, compared and sent in such ranges."""

    tensor: int
    start: int
    length: int

    @classmethod
    def of(cls, piece: weights_pb2.Piece) -> Self:
        return cls(piece.tensor, piece.start, piece.length)


Digests = dict[Extent, int]


def cut(extents: Iterable[Extent], most: int = PIECE_BYTES) -> list[Extent]:
    return [
        Extent(tensor, start + skipped, min(most, length - skipped))
        for tensor, start, length in extents
        for skipped in range(0, length, most)
    ]


class Layout:
    """The tensors of a snapshot, in order, with the offset of each. Layouts with the same `digest` are the same."""

    def __init__(self, specs: Iterable[TensorSpec], base_checksum: str = "") -> None:
        """With a `base_checksum`, the tensors are a LoRA adapter for the weights that have that checksum."""
        self.specs = list(specs)
        self.base_checksum = base_checksum
        self.index = {name: i for i, spec in enumerate(self.specs) for name in (spec.name, *spec.aliases)}
        self._offsets = [0, *itertools.accumulate(align(spec.nbytes) for spec in self.specs)]
        self.nbytes = self._offsets[-1]
        self.digest = xxhash.xxh3_128_hexdigest(self.to_manifest().SerializeToString(deterministic=True))

    @classmethod
    def from_manifest(cls, manifest: weights_pb2.Manifest) -> Self:
        specs = [
            TensorSpec(tensor.name, tuple(tensor.shape), getattr(torch, tensor.dtype), tuple(tensor.aliases))
            for tensor in manifest.tensors
        ]
        return cls(specs, manifest.base_checksum)

    def to_manifest(self) -> weights_pb2.Manifest:
        manifest = weights_pb2.Manifest(base_checksum=self.base_checksum)
        for spec in self.specs:
            dtype = str(spec.dtype).removeprefix("torch.")
            manifest.tensors.add(name=spec.name, shape=spec.shape, dtype=dtype, aliases=spec.aliases)
        return manifest

    def offset_of(self, extent: Extent) -> int:
        return self._offsets[extent.tensor] + extent.start

    def bytes_of(self, snapshot: Bytes, extent: Extent) -> Bytes:
        start = self.offset_of(extent)
        return snapshot[start : start + extent.length]

    def holds(self, extent: Extent) -> bool:
        return extent.tensor < len(self.specs) and extent.start + extent.length <= self.specs[extent.tensor].nbytes

    def padding_between(self, first: Extent, second: Extent) -> int | None:
        """Returns the padding bytes between two ranges, or None if `second` is not right after `first`."""
        end = self.offset_of(first) + first.length
        ends_tensor = first.start + first.length == self.specs[first.tensor].nbytes
        following = align(end) if ends_tensor else end
        return following - end if self.offset_of(second) == following else None

    def gaps(self, extents: Iterable[Extent]) -> list[int]:
        """Returns the indices of the tensors in which these sorted byte ranges leave a gap or overlap."""
        covered = [0] * len(self.specs)
        for tensor, start, length in extents:
            covered[tensor] = start + length if start == covered[tensor] else -1
        return [index for index, spec in enumerate(self.specs) if covered[index] != spec.nbytes]

    def tensor_of(self, snapshot: Bytes, tensor: int) -> torch.Tensor:
        spec = self.specs[tensor]
        start = self._offsets[tensor]
        return torch.from_numpy(snapshot)[start : start + spec.nbytes].view(spec.dtype).view(spec.shape)

    def digest_of(self, snapshot: Bytes, extent: Extent) -> int:
        return xxhash.xxh3_64_intdigest(self.bytes_of(snapshot, extent).data)

    def digests_of(self, snapshot: Bytes, extents: Sequence[Extent]) -> Digests:
        def stripe(first: int) -> list[tuple[Extent, int]]:
            return [(extent, self.digest_of(snapshot, extent)) for extent in extents[first::THREADS]]

        digests: Digests = {}
        with ThreadPoolExecutor(THREADS, "baton-hash") as threads:
            for pairs in threads.map(stripe, range(THREADS)):
                digests.update(pairs)
        return dict(sorted(digests.items()))

    def info(self, version: int, global_steps: int | None, digests: Digests) -> weights_pb2.SnapshotInfo:
        info = weights_pb2.SnapshotInfo(version=version, global_steps=global_steps, layout_digest=self.digest)
        for (tensor, start, length), digest in digests.items():
            info.pieces.add(tensor=tensor, start=start, length=length, digest=digest)
        return info

    def digests_in(self, info: weights_pb2.SnapshotInfo) -> Digests:
        """Returns each byte range's hash."""
        return {Extent.of(piece): piece.digest for piece in info.pieces}

    @functools.cached_property
    def float_dtype(self) -> torch.dtype | None:
        dtypes = {spec.dtype for spec in self.specs if spec.dtype.is_floating_point}
        return dtypes.pop() if len(dtypes) == 1 else None

    def tensors(self, snapshot: Bytes, aliases: bool = True) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields (name, tensor view) pairs. A tied tensor is yielded once per name: an engine may not tie it."""
        return phases.altered("snapshot tensors", self._views(snapshot, aliases))

    def _views(self, snapshot: Bytes, aliases: bool) -> Iterator[tuple[str, torch.Tensor]]:
        for index, spec in enumerate(self.specs):
            tensor = self.tensor_of(snapshot, index)
            for name in (spec.name, *spec.aliases) if aliases else (spec.name,):
                yield name, tensor

    def snapshot_digest(self, digests: Digests) -> str:
        return xxhash.xxh3_128_hexdigest(self.digest.encode() + np.fromiter(digests.values(), "<u8").tobytes())
