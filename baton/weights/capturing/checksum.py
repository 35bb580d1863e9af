"""A checksum of a model's weights that ranks can add up from their shards, with no copy to the host.

It shows whether a trainer and a replica have the same base weights under LoRA. It does not detect corruption.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import xxhash

from baton.weights.capturing.sources import Shard
from baton.weights.capturing.writer import TensorNames
from baton.weights.snapshot.layout import Layout

_CPU_PIECE, _GPU_PIECE = 1 << 18, 1 << 26


def bit_sums(layout: Layout, shards: Iterable[Shard]) -> list[int]:
    """Casts each tensor to the replicas' dtype, views its bytes as integers, and returns each one's sum."""
    names, sums = TensorNames(layout), dict[int, torch.Tensor]()
    for shard in shards:
        index = names.admit(shard.name, shard.values, shard.shape)
        dtype, pieces = layout.specs[index].dtype, _CPU_PIECE if shard.values.is_cpu else _GPU_PIECE
        word = torch.int16 if dtype.itemsize > 1 else torch.uint8
        parts = [piece.to(dtype).contiguous().view(word).sum() for piece in shard.values.reshape(-1).split(pieces)]
        # A tied tensor may appear under two names, but is summed once.
        sums.setdefault(index, torch.stack(parts).sum())
    return [int(sums.get(index, 0)) for index in range(len(layout.specs))]


def checksum(layout: Layout, sums_by_rank: Sequence[Sequence[int]]) -> str:
    return xxhash.xxh3_128_hexdigest(layout.digest.encode() + np.array(sums_by_rank, "<i8").sum(0).tobytes())
