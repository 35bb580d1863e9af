"""Each rank checks its shards, casts them, and copies them into the snapshot's shared-memory buffer."""

import math
from collections.abc import Iterable

import torch

from baton.errors import BatonError, Code
from baton.weights.capturing.sources import Shard
from baton.weights.snapshot.buffers import Bytes
from baton.weights.snapshot.layout import Extent, Layout

# Tensors are copied in pieces, so that a NaN check reads from the CPU's cache and a dtype cast takes little GPU memory.
_CPU_PIECE_BYTES = 2 << 20
_GPU_PIECE_BYTES = 256 << 20


class ShardWriter:
    """Writes one rank's shards into a slot, and records which byte ranges it wrote."""

    def __init__(self, layout: Layout, slot: Bytes) -> None:
        self.written: dict[int, Extent] = {}
        self._layout = layout
        self._slot = slot
        self._names = TensorNames(layout)
        self._gpus: dict[torch.device, _GpuCopies] = {}
        self._ties: list[tuple[Shard, torch.Tensor]] = []

    def write(self, shard: Shard) -> None:
        """A copy from a GPU is asynchronous: `close` waits for it."""
        index = self._names.admit(shard.name, shard.values, shard.shape)
        source = shard.values
        source = source if source.ndim else source[None]
        dtype = self._layout.specs[index].dtype
        row_bytes = math.prod(source.shape[1:]) * dtype.itemsize
        extent = Extent(index, shard.first_row * row_bytes, len(source) * row_bytes)
        if not extent.length:
            return
        target = torch.frombuffer(self._layout.bytes_of(self._slot, extent).data, dtype=dtype).view(source.shape)
        if index in self.written:
            self._ties.append((shard, target))
            return
        self.written[index] = extent
        rows = max((_CPU_PIECE_BYTES if source.is_cpu else _GPU_PIECE_BYTES) // row_bytes, 1)
        pieces = zip(source.split(rows), target.split(rows), strict=True) if rows < len(source) else [(source, target)]
        for piece, space in pieces:
            if not piece.is_cpu:
                if piece.device not in self._gpus:
                    self._gpus[piece.device] = _GpuCopies(piece.device)
                self._gpus[piece.device].start(shard.name, piece, space)
            elif not _is_finite(space.copy_(piece)):  # Check after the dtype cast, which can overflow.
                raise not_finite(shard.name, dtype)

    def close(self) -> None:
        """Waits for the GPU copies. Call this before the buffer is reused, even after a failure."""
        for gpu in self._gpus.values():
            gpu.stream.synchronize()

    def check(self) -> None:
        """Raises on non-finite GPU values or on tied tensors that differ. Every rank must have finished writing."""
        for gpu in self._gpus.values():
            gpu.check()
        for shard, target in self._ties:
            if not torch.equal(shard.values.to("cpu", target.dtype).view_as(target), target):
                raise self._names.broken_tie(shard.name)


def _is_finite(values: torch.Tensor) -> bool:
    """A finite sum quickly rules out NaN and infinity. A sum can overflow, so otherwise each value is tested."""
    return not values.is_floating_point() or math.isfinite(values.sum()) or bool(values.isfinite().all())


class _GpuCopies:
    """Copies pieces of tensors to the host on a side CUDA stream, while the main one casts and checks the next."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self._main = torch.cuda.current_stream(device)
        self._in_flight: torch.Tensor | None = None
        self._extremes: list[tuple[str, torch.Tensor]] = []

    def start(self, name: str, piece: torch.Tensor, space: torch.Tensor) -> None:
        # The piece is always copied, since the caller may reuse its memory once the next tensor is read.
        values = piece.to(space.dtype, copy=True, memory_format=torch.contiguous_format)
        # A minimum and a maximum reveal any NaN or infinity, without a host synchronization here.
        if values.is_floating_point():
            self._extremes.append((name, torch.stack(values.aminmax())))
        self._main.wait_stream(self.stream)  # The previous piece must be copied before its memory is reused.
        self._in_flight = values
        self.stream.wait_stream(self._main)
        with torch.cuda.stream(self.stream):
            space.copy_(values, non_blocking=True)

    def check(self) -> None:
        if self._extremes:
            are_finite = torch.stack([extremes for _, extremes in self._extremes]).isfinite().all(1).tolist()
            for (name, extremes), is_finite in zip(self._extremes, are_finite, strict=True):
                if not is_finite:
                    raise not_finite(name, extremes.dtype)


class TensorNames:
    """Admits only the tensors of the served model, and each name once."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._given: dict[str, int] = {}

    def admit(self, name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> int:
        """Checks a tensor's name, dtype and unsharded `shape` against the served model. Returns its index."""
        if name not in self._layout.index:
            raise _refusal(name, f"is not in the served model, whose names are like {self._layout.specs[0].name!r}")
        if name in self._given:
            raise _refusal(name, "was given twice")
        index = self._layout.index[name]
        self._given[name] = index
        spec = self._layout.specs[index]
        if shape != spec.shape:
            raise _refusal(name, f"has shape {list(shape)}, but the served model has {list(spec.shape)}")
        if tensor.is_floating_point() != spec.dtype.is_floating_point:
            raise _refusal(name, f"is {tensor.dtype}, but the served model has {spec.dtype}")
        if tensor.is_meta:
            raise _refusal(name, "is on the meta device and has no values")
        return index

    def broken_tie(self, name: str) -> BatonError:
        twin = next(other for other, index in self._given.items() if index == self._given[name])
        return _refusal(name, f"differs from {twin!r}, but the served model ties the two")


def require_all(layout: Layout, extents: Iterable[Extent]) -> None:
    missing = [layout.specs[index].name for index in layout.gaps(extents)]
    if missing:
        raise _refusal(missing[0], f"is missing, and {len(missing) - 1} more" if len(missing) > 1 else "is missing")


def not_finite(name: str, dtype: torch.dtype) -> BatonError:
    return _refusal(name, f"holds NaN or infinity as {dtype}")


def _refusal(name: str, problem: str) -> BatonError:
    return BatonError(f"tensor {name!r} {problem}", Code.REFUSED)
