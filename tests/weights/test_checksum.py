"""The checksum of the weights under an adapter depends on where each value is, and not on how they are sharded."""

import pytest
import torch

from baton.weights.capturing.checksum import bit_sums, checksum
from baton.weights.capturing.sources import Shard
from baton.weights.snapshot.layout import Layout, TensorSpec


def checksum_of(tensor, dtype, cuts=()):
    layout = Layout([TensorSpec("weight", tuple(tensor.shape), dtype)])
    sums = []
    for start, end in zip([0, *cuts], [*cuts, len(tensor)], strict=True):
        sums.append(bit_sums(layout, [Shard("weight", tensor[start:end], tuple(tensor.shape), start)]))
    return checksum(layout, sums)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(9,), (9, 5), (9, 4, 3), (700, 600)])
def test_it_sees_a_new_order_along_any_axis_and_no_split(shape, dtype):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    whole = checksum_of(tensor, dtype)
    assert checksum_of(tensor.to(dtype), dtype, cuts=[2, 2, 7]) == whole
    for axis, size in enumerate(shape):
        swapped = tensor.index_select(axis, torch.tensor([1, 0, *range(2, size)]))
        assert checksum_of(swapped, dtype) != whole
