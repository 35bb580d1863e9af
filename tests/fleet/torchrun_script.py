"""A user's own script under plain torchrun, with no Ray. `test_updates` runs it on two ranks."""

import copy
import os
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from baton import BatonError, WeightPublisher
from baton.weights import ranks
from tests.support import models
from tests.support.services import assert_same_bits, held_tensors


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = fully_shard(checkpoint_wrapper(layer), mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def check_that_the_last_collective_stays_ours():
    """A gloo thread that freed its tensors while the program exits would abort it."""
    tensors, all_gather = [], dist.all_gather

    def watched(parts, tensor, group, **options):
        tensors.append(weakref.ref(tensor))
        return all_gather(parts, tensor, group, **options)

    with mock.patch.object(dist, "all_gather", watched):
        for number in range(20):
            assert ranks.all_gather([number] * dist.get_rank()) == [[], [number]]
            assert tensors[-1]() is not None
            assert tensors[-2]() is not None


def check(transport, coordinator, replica, base):
    wrappers = [
        fsdp2,
        fsdp1,
        lambda model: fsdp1(model, use_orig_params=True),
        lambda model: torch.nn.parallel.DistributedDataParallel(torch.compile(model)),
    ]
    with WeightPublisher(coordinator, transport, bucket_megabytes=0.05) as publisher:
        for step, wrap in enumerate(wrappers):
            model = models.perturbed(base, 100 + step)
            wrapped = wrap(copy.deepcopy(model))
            for _ in range(2):  # Before the first forward pass, and after one.
                assert publisher.update_weights(wrapped, global_steps=step).global_steps == step
                assert_same_bits(held_tensors(SimpleNamespace(grpc=replica)), dict(model.named_parameters()))
                wrapped(torch.tensor([[0, 5, 6]]), use_cache=False).logits.sum().backward()

        broken = copy.deepcopy(base)
        broken.model.layers[0].mlp.up_proj.weight.data[-1] = torch.nan  # In rank 1's shard.
        with pytest.raises(BatonError, match=r"layers\.0\.mlp\.up_proj"):
            publisher.update_weights(fsdp2(broken))

        def fails_on_rank_1():
            yield from base.named_parameters()
            assert dist.get_rank() == 0, "out of memory"

        with pytest.raises(BatonError, match=r"rank 1 .*out of memory"):
            publisher.update_weights(fails_on_rank_1())
        assert publisher.update_weights(fsdp2(base).named_parameters(), 9).global_steps == 9


def check_each_rank_sends_its_own(coordinator, replica, base):
    """The versions are a whole snapshot, deltas, and deltas beside a tensor that goes whole."""
    versions = [first := models.perturbed(base, 1), second := models.perturbed(first, 2, share=0.002)]
    versions.append(models.perturbed(second, 3, only="layers.1.mlp.up_proj"))
    for transport in ("gloo", "grpc"):
        with WeightPublisher(coordinator, transport, bucket_megabytes=0.05, delta=True) as publisher:
            sent = []
            for model in versions:
                sent.append(publisher.update_weights(fsdp2(copy.deepcopy(model))).bytes_sent)
                assert_same_bits(held_tensors(SimpleNamespace(grpc=replica)), dict(model.named_parameters()))
        assert sent[0] == sum(each.nbytes for each in base.parameters()) > 20 * sent[1]
        assert sent[2] == base.model.layers[1].mlp.up_proj.weight.nbytes


def main(coordinator, replica, folder):
    dist.init_process_group("gloo")
    check_that_the_last_collective_stays_ours()
    for transport in ("gloo", "shared"):
        check(transport, coordinator, replica, models.load(folder))
    check_each_rank_sends_its_own(coordinator, replica, models.load(folder))
    if dist.get_rank() == 1:  # As if it were on another node.
        os.environ["BATON_SOCKET_DIR"] = folder
    check("shared", coordinator, replica, models.load(folder))
    check_each_rank_sends_its_own(coordinator, replica, models.load(folder))
    print("all cases passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
