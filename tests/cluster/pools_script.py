"""A user's script on a cluster of two nodes with four GPUs each. `test_pools` runs it."""

import asyncio
import os
import sys

import pytest
import ray
import torch
import torch.distributed as dist

from baton import BatonError
from baton.cluster import Batch, ResourcePool, WorkerGroup, connect


class Adder:
    def __init__(self, own_id):
        assert own_id >= 0, "a negative id"
        self.id = own_id

    def add(self, batch):
        return Batch(x=batch["x"] + dist.get_rank() + self.id)

    def sum_of_ranks(self, extra=0):
        total = torch.tensor(dist.get_rank() + extra)
        dist.all_reduce(total)
        return total.item()

    def place(self):
        return ray.get_runtime_context().get_node_id(), int(os.environ["CUDA_VISIBLE_DEVICES"])


def groups_on(pieces):
    return [WorkerGroup(piece, Adder, 100 * index) for index, piece in enumerate(pieces)]


def added(groups, *rows):
    calls = [group.on_batch("add", Batch(x=torch.zeros(count))) for group, count in zip(groups, rows, strict=True)]
    return [call.result()["x"].tolist() for call in calls]


def split_by_size():
    with ResourcePool([4, 4]) as pool:
        groups = groups_on(pool.split(4))
        assert added(groups, 8, 8) == [[0, 0, 1, 1, 2, 2, 3, 3], [100, 100, 101, 101, 102, 102, 103, 103]]
        assert added(groups, 6, 2) == [[0, 0, 1, 1, 2, 3], [100, 101]]
        for group in groups:
            nodes, gpus = zip(*group.on_all("place").result(), strict=True)
            assert (len(set(nodes)), sorted(gpus)) == (1, [0, 1, 2, 3])


def split_across_nodes():
    with ResourcePool([4, 4]) as pool:
        small, large = groups = groups_on(pool.split([2, 6]))
        assert added(groups, 4, 6) == [[0, 0, 1, 1], [100, 101, 102, 103, 104, 105]]
        assert len({node for node, _ in large.on_all("place").result()}) == 2
        assert (small.on_all("sum_of_ranks").result(), large.on_all("sum_of_ranks").result()) == ([1] * 2, [15] * 6)


def split_again():
    with ResourcePool([2, 2, 2, 2]) as pool:
        first, middle, last = pool.split([2, 4, 2])
        found = added(groups_on([first, *middle.split(1), last]), *[4] * 6)
        assert found == [[0, 0, 1, 1], [100] * 4, [200] * 4, [300] * 4, [400] * 4, [500, 500, 501, 501]]


def roles_share_gpus_and_calls_go_where_they_are_sent():
    async def without_blocking():
        return await asyncio.gather(one.on_each("sum_of_ranks", [10, 20]), other.on_first("place"))

    with ResourcePool([3, 2]) as pool:
        _, crossing, _ = pool.split([2, 2, 1])
        one, other = groups_on([crossing, crossing])
        places = one.on_all("place").result()
        assert places == other.on_all("place").result()
        assert places[0][0] != places[1][0]
        assert asyncio.run(without_blocking()) == [[31, 31], places[0]]


def mistakes_are_named():
    with pytest.raises(ValueError, match=r"no node had 5 GPUs free for entry 1; the nodes have \[4, 4\]"):
        ResourcePool([1, 5], seconds=1)
    with ResourcePool([4, 4]) as pool:
        for sizes in (3, 0, [2, 5], [9, -1]):
            with pytest.raises(ValueError, match="8 places cannot be split"):
                pool.split(sizes)
        with WorkerGroup(pool.split(1)[0], Adder, -1, distributed=False) as group:
            with pytest.raises(BatonError, match="rank 0: AssertionError: a negative id"):
                group.on_all("place").result()
            with pytest.raises(ValueError, match="2 shares for 1 ranks"):
                group.on_each("place", [1, 2])


CHECKS = [
    split_by_size,
    split_across_nodes,
    split_again,
    roles_share_gpus_and_calls_go_where_they_are_sent,
    mistakes_are_named,
]

if __name__ == "__main__":
    with connect(sys.argv[1]):
        for check in CHECKS:
            check()
            print(f"passed: {check.__name__}", flush=True)
