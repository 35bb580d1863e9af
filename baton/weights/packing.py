"""Checks tensors against a layout, hashes them, and packs them into buckets.

Each tensor of the layout is packed exactly once, or packing raises an error that names it.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import xxhash

from baton.v1 import weights_pb2
from baton.weights import delta
from baton.weights.buffers import Bytes
from baton.weights.checks import TensorNames, not_finite, require_all
from baton.weights.layout import Layout, align

# Small enough to be copied, hashed and compared while it is in the CPU's cache.
_PIECE_BYTES = 4 << 20


class DeltaBase:
    """The publisher's copy of the last snapshot that it sent. `digest` is empty while it is not a whole one."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.array = np.empty(layout.nbytes, np.uint8)
        self.digest = ""


class Packer:
    """Fills the buffers in turn. A yielded bucket must be sent before the one after next is asked for."""

    def __init__(
        self, layout: Layout, buffers: Sequence[Bytes], base: DeltaBase | None = None, as_delta: bool = False
    ) -> None:
        self._layout = layout
        self._buffers = buffers
        self._base = base
        self._base_digest = base.digest if base and as_delta else ""
        self._piece_bytes = min(_PIECE_BYTES, len(buffers[0]))
        self._digests: dict[int, int] = {}
        self._names = TensorNames(layout)
        self._turn = 0
        # Of the snapshot. A bucket of deltas leaves as early as a full one, so replicas work while we do.
        self._covered = 0
        self._bucket = weights_pb2.Bucket(base_digest=self._base_digest)

    @property
    def digests(self) -> list[int]:
        return [self._digests[index] for index in range(len(self._layout.specs))]

    def pack(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[weights_pb2.Bucket, int]]:
        """Yields each bucket with the index of the buffer that holds its bytes."""
        for name, tensor in tensors:
            index = self._names.admit(name, tensor, tuple(tensor.shape))
            flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
            if index in self._digests:
                self._check_tie(name, index, flat)
            else:
                yield from self._pack_tensor(name, index, flat)
        require_all(self._layout, self._digests)
        if self._bucket.pieces:
            yield self._bucket, self._turn

    def _check_tie(self, name: str, index: int, flat: torch.Tensor) -> None:
        digest = xxhash.xxh3_64()
        for _, served in self._pieces(name, index, flat):
            digest.update(served.cpu().numpy().data)
        if digest.intdigest() != self._digests[index]:
            raise self._names.broken_tie(name)

    def _pieces(self, name: str, index: int, flat: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """The bytes as they are served, each run with its start. No whole tensor is ever cast."""
        dtype = self._layout.specs[index].dtype
        count = self._piece_bytes // dtype.itemsize
        for first in range(0, len(flat), count):
            values = flat[first : first + count].to(dtype)
            # After the cast, which can overflow. The extremes are one pass, and carry any NaN.
            if dtype.is_floating_point and not all(map(math.isfinite, values.aminmax())):
                raise not_finite(name, dtype)
            yield first * dtype.itemsize, values.view(torch.uint8)

    def _pack_tensor(self, name: str, index: int, flat: torch.Tensor) -> Iterator[tuple[weights_pb2.Bucket, int]]:
        digest = xxhash.xxh3_64()
        for start, served in self._pieces(name, index, flat):
            length = len(served)
            if self._covered + length > len(self._buffers[self._turn]):
                yield self._bucket, self._turn
                self._turn, self._covered = (self._turn + 1) % len(self._buffers), 0
                self._bucket = weights_pb2.Bucket(base_digest=self._base_digest)
            offset = align(self._bucket.size)
            self._covered += align(length)
            space = self._buffers[self._turn][offset : offset + length]
            torch.from_numpy(space).copy_(served)
            digest.update(space.data)
            piece = self._bucket.pieces.add(tensor=index, start=start, length=length, bucket_offset=offset)
            self._bucket.size = offset + self._shrink(piece, space)
        self._digests[index] = digest.intdigest()

    def _shrink(self, piece: weights_pb2.Piece, space: Bytes) -> int:
        """Records the piece in the base and, where it pays, leaves only its changes. Returns its size."""
        if self._base is None:
            return piece.length
        self._base.digest = ""
        old = self._layout.bytes_of(self._base.array, piece.tensor)[piece.start : piece.start + piece.length]
        itemsize = self._layout.specs[piece.tensor].dtype.itemsize
        changes = delta.advance(old, space, itemsize) if self._base_digest else None
        if changes is None:
            old[:] = space
            return piece.length
        space[: len(changes)] = np.frombuffer(changes, np.uint8)
        piece.delta_bytes = len(changes)
        return len(changes)
