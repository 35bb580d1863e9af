"""Writing a model into a slot, with all ranks at once. Each casts, checks and copies its own shards.

A rank that cannot map the slot, since it is on another node, has its shards gathered to rank 0.
"""

import contextlib
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from baton.errors import BatonError, Code, one_line
from baton.weights import ranks
from baton.weights.buffers import Bytes
from baton.weights.checks import TensorNames, not_finite, require_all
from baton.weights.layout import Layout
from baton.weights.sources import Shard, TensorReader, Weights

# On a CPU a piece is checked while it is in the cache. On a GPU its size only bounds the memory for the cast.
_CPU_PIECE_BYTES, _GPU_PIECE_BYTES = 1 << 20, 256 << 20


def capture(
    reader: TensorReader, model: Weights, layout: Layout, slot: Bytes | None, note_progress: Callable[[], None]
) -> list[int]:
    """Every rank must call it. Returns the digest of each tensor, or raises on every rank."""
    writers = [rank for rank, has_slot in enumerate(ranks.from_all(slot is not None)) if has_slot]
    writer, shards = _Writer(layout, slot), reader.read_shards(model, layout.float_dtype, writers)

    def write() -> list[tuple[int, int]]:
        with _draining(shards):
            for shard in shards:
                note_progress()
                writer.write(shard)
        writer.finish()
        return list(writer.written.items())

    def digest() -> list[tuple[int, int]]:
        """A digest is of a whole tensor, so the ranks share the tensors out once all are written."""
        writer.check_ties()
        if slot is None:
            return []
        by_size = sorted(range(len(layout.specs)), key=lambda index: -layout.specs[index].nbytes)
        return [(at, layout.digest_of(slot, at)) for at in by_size[writers.index(ranks.own()) :: len(writers)]]

    written: Counter[int] = Counter()
    for index, count in _from_all_ranks(write):
        written[index] += count
    require_all(layout, {index for index, count in written.items() if count == math.prod(layout.specs[index].shape)})
    return [digest for _, digest in sorted(_from_all_ranks(digest))]


class _Writer:
    def __init__(self, layout: Layout, slot: Bytes | None) -> None:
        self.written: dict[int, int] = {}  # Elements, by tensor.
        self._layout, self._slot, self._names = layout, slot, TensorNames(layout)
        self._extremes: dict[torch.device, list[tuple[str, torch.Tensor]]] = {}
        self._ties: list[tuple[Shard, torch.Tensor]] = []

    def write(self, shard: Shard) -> None:
        """It never waits for a GPU."""
        assert self._slot is not None
        index, source = self._names.admit(shard.name, shard.values, shard.shape), shard.values
        place = tuple(slice(start, start + size) for start, size in zip(shard.offsets, source.shape, strict=True))
        target = self._layout.tensor_of(self._slot, index)[place]
        if index in self.written:
            self._ties.append((shard, target))
            return
        self.written[index] = source.numel()
        if not source.numel():
            return
        source, target = torch.atleast_1d(source, target)
        rows = max((_CPU_PIECE_BYTES if source.is_cpu else _GPU_PIECE_BYTES) // target[0].nbytes, 1)
        for piece, space in zip(source.split(rows), target.split(rows), strict=True):
            if piece.is_cpu:
                values = space.copy_(piece)
            else:
                space.copy_(values := piece.to(space.dtype), non_blocking=True)
            if values.is_floating_point():  # After the cast, which can overflow. The extremes carry any NaN.
                self._extremes.setdefault(values.device, []).append((shard.name, torch.stack(values.aminmax())))

    def finish(self) -> None:
        """Reading a device's results also waits for the copies that were queued before."""
        for found in self._extremes.values():
            are_finite = torch.stack([extremes for _, extremes in found]).isfinite().all(1).tolist()
            for (name, extremes), is_finite in zip(found, are_finite, strict=True):
                if not is_finite:
                    raise not_finite(name, extremes.dtype)

    def check_ties(self) -> None:
        for shard, target in self._ties:
            if not torch.equal(shard.values.to("cpu", target.dtype), target):
                raise self._names.broken_tie(shard.name)


@contextlib.contextmanager
def _draining(shards: Iterator[Shard]) -> Iterator[None]:
    """Reading may gather, so a rank that fails must still read to the end."""
    try:
        yield
    finally:
        if ranks.count() > 1:
            deque(shards, maxlen=0)


def _from_all_ranks(work: Callable[[], list[Any]]) -> list[Any]:
    """Joins the lists that `work` gives on each rank. If it fails on one rank, all raise."""
    try:
        own = work()
    except Exception as error:
        ranks.from_all(one_line(error))
        raise
    results = ranks.from_all(own)
    for rank, result in enumerate(results):
        if isinstance(result, str):
            raise BatonError(f"stage: rank {rank} could not read the weights: {result}", Code.REFUSED)
    return [item for result in results for item in result]
