"""The peak of a rank's tensors by torch's memory tracker, beside Baton's estimate of it."""

import contextlib
import json
import random
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from baton import Sample
from baton.model import pretrained
from baton_trainer.backend import attention, loading, parallelism, worker
from baton_trainer.backend.memory import ModelSize, Samples, rank_memory
from baton_trainer.backend.packing import TokenSequence, plan_packed
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import TrainerConfig
from tests.support import real_sizes
from tests.support.backend import NO_COORDINATOR, batch_of, unclipped

_LONG, _SHORT = Samples(1024, 15_360, group_size=1, groups=1), Samples(512, 512, group_size=8, groups=4)
_RECOMPUTING = {"gradient_checkpointing": True, "micro_batch_tokens": 16_384}
# Each has a model, a role, its samples and the trainer's settings.
CASES = {
    "dense": ("Qwen/Qwen3-8B", "policy", _LONG, {"ranks": 4, **_RECOMPUTING}),
    "dense, shared prompts": ("meta-llama/Llama-3.1-8B", "policy", _SHORT, {"ranks": 8, "micro_batch_tokens": 4608}),
    "experts": ("Qwen/Qwen3-30B-A3B", "policy", _LONG, {"ranks": 16, **_RECOMPUTING}),
    "spread experts": ("Qwen/Qwen3-30B-A3B", "policy", _LONG, {"ranks": 16, "expert_parallel": 8, **_RECOMPUTING}),
    "LoRA": ("Qwen/Qwen3-4B", "policy", _LONG, {"lora": {"rank": 32}, **_RECOMPUTING}),
    "context parallel": ("Qwen/Qwen3-8B", "policy", _LONG, {"ranks": 8, "context_parallel": 4}),
    "critic": ("Qwen/Qwen3-8B", "critic", _LONG, {"ranks": 8, **_RECOMPUTING}),
    "reference": ("Qwen/Qwen3-8B", "reference", _LONG, {"ranks": 8, **_RECOMPUTING}),
}


def at_real_sizes(folder, **changes):
    """The estimated and the tracked peak of each case."""
    for name, (model, role, samples, settings) in CASES.items():
        config = TrainerConfig(dtype="bfloat16", **settings)
        spec = BackendSpec(
            real_sizes.save_config(model, folder, **changes), config, needs_reference=True, needs_critic=True
        )
        estimated = estimated_peak(spec, samples, role)
        with without_storage(config.ranks):
            tracked = tracked_peak(spec, samples, role)
        yield name, (estimated, tracked)


def estimated_peak(spec, samples, role="policy"):
    size = ModelSize.of(pretrained.load_config(spec.model))
    memory = rank_memory(size, role, spec, samples, pretrained.DTYPES[spec.trainer.dtype].itemsize)
    return memory.state + memory.working


def tracked_peak(spec, samples, role="policy"):
    """Of a step's second micro-batch, when the gradients and the optimizer's moments exist already."""
    rank, batch = worker.RankWorker(role, spec, NO_COORDINATOR), _largest_micro_batch(spec, samples)

    def one_pass():
        if role == "reference":
            with mock.patch.object(worker, "np"):
                rank.forward([batch], True, 0.7, False)
        else:
            rank.forward_backward([batch], True, unclipped(role))

    one_pass()
    if optimizer := getattr(rank, "_optimizer", None):
        optimizer.step()
    with FSDPMemTracker(rank.model, optimizer) as tracker:
        one_pass()
    [peak] = tracker.get_tracker_snapshot("peak").values()
    return peak["Total"]


@contextlib.contextmanager
def without_storage(ranks):
    """Rank 0 of so many, on tensors that have shapes and no bytes, with the attention that CUDA takes."""
    allocate, route, routed = loading._allocate, parallelism._route_to_experts, []

    def allocate_no_bytes(*arguments):
        exits.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        allocate(*arguments)

    def route_evenly(local, group, hidden_states, top_k_index, top_k_weights):
        routed[:] = [top_k_index.numel() // group.size()] * group.size()
        return route(local, group, hidden_states, top_k_index, top_k_weights)

    with contextlib.ExitStack() as exits:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        exits.callback(dist.destroy_process_group)
        for owner, name, replacement in [
            (loading, "_SavedWeights", mock.Mock()),
            (loading, "_initialize_new_weights", mock.Mock()),
            (loading, "_allocate", allocate_no_bytes),
            (worker.Probe, "check_head", lambda _: None),
            (attention, "has_flash_attention", lambda _: True),
            (parallelism, "_route_to_experts", route_evenly),
            (FakeTensor, "tolist", lambda tensor: [routed] * 2 if tensor.ndim == 2 else [0] * len(tensor)),
        ]:
            exits.enter_context(mock.patch.object(owner, name, replacement))
        yield


def _largest_micro_batch(spec, samples):
    """As the real planner cuts a step whose samples all have their full length."""
    choices, context = random.Random(0), spec.trainer.context_parallel
    prompts = [choices.choices(range(3, 250), k=samples.prompt) for _ in range(samples.groups)]
    batch = batch_of(
        [
            Sample(prompt, [3 + number, *choices.choices(range(3, 250), k=samples.response - 1)])
            for prompt in prompts
            for number in range(samples.group_size)
        ]
    )
    batch = batch.with_columns(loss_mask=batch.columns["loss_mask"] | True)
    sequences = [TokenSequence.of(each.prompt_ids, each.response_ids, (), None) for each in batch.segments]
    [share] = plan_packed(sequences, 1, spec.trainer.micro_batch_tokens * context, hidden_size=4096)
    return batch.select(max(share, key=len))


if __name__ == "__main__":
    print(json.dumps(dict(at_real_sizes(Path(sys.argv[1]), num_hidden_layers=int(sys.argv[2])))))
