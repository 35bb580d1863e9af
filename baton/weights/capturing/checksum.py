"""A checksum of a model's weights that ranks can add up from their shards, with no copy to the host.

It shows whether a trainer and a replica have the same base weights under LoRA. Each value is multiplied by a factor
for its row and one for its column, so the same values in another order give another sum.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
import xxhash

from baton.weights.capturing.sources import Shard
from baton.weights.capturing.writer import TensorNames
from baton.weights.snapshot.layout import Layout

_CPU_PIECE = 1 << 18
_GPU_PIECE = 1 << 24
# A 16-bit word times a column's factor must fit in 32 bits.
_COLUMN_FACTOR_MASK = (1 << 15) - 1
_SCRAMBLERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def bit_sums(layout: Layout, shards: Iterable[Shard]) -> list[int]:
    """Casts each tensor to the replicas' dtype, views its bytes as integers, and returns each one's weighted sum."""
    names = TensorNames(layout)
    sums: dict[int, torch.Tensor] = {}
    for shard in shards:
        index = names.admit(shard.name, shard.values, shard.shape)
        if index not in sums:  # A tied tensor may appear under two names, but is summed once.
            sums[index] = _weighted_sum(shard, layout.specs[index].dtype)
    return [int(sums.get(index, 0)) for index in range(len(layout.specs))]


def checksum(layout: Layout, sums_by_rank: Sequence[Sequence[int]]) -> str:
    return xxhash.xxh3_128_hexdigest(layout.digest.encode() + np.array(sums_by_rank, "<i8").sum(0).tobytes())


def _weighted_sum(shard: Shard, dtype: torch.dtype) -> torch.Tensor:
    """The sum wraps around at 64 bits, so it does not depend on how the rows are split among ranks."""
    device = shard.values.device
    total = torch.zeros((), dtype=torch.int64, device=device)
    if not shard.values.numel():
        return total
    word = torch.int16 if dtype.itemsize > 1 else torch.uint8
    width = shard.shape[-1] if len(shard.shape) > 1 else 1
    rows = shard.values.reshape(-1, width)
    first_row = shard.first_row * math.prod(shard.shape[1:-1])
    row_factors = _factors(first_row, len(rows), device)
    column_factors = (_factors(0, width * dtype.itemsize // word.itemsize, device) & _COLUMN_FACTOR_MASK).int()
    height = max((_CPU_PIECE if shard.values.is_cpu else _GPU_PIECE) // width, 1)
    for piece, factors in zip(rows.split(height), row_factors.split(height), strict=True):
        words = piece.to(dtype).reshape(-1).view(word).view(len(piece), -1)
        total += ((words * column_factors).sum(1) * factors).sum()
    return total


def _factors(first: int, count: int, device: torch.device) -> torch.Tensor:
    """Returns an odd pseudo-random number for each of `count` positions."""
    factors = torch.arange(first + 1, first + 1 + count, device=device)
    for scrambler in _SCRAMBLERS:
        factors *= scrambler
        factors ^= factors >> 32
    return factors | 1
