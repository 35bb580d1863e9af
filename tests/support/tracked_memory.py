"""The peak of a rank's tensors as they are allocated and freed, beside Baton's estimate of it."""

import functools
import random

from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

from baton import Sample
from baton.model import pretrained
from baton_trainer.backend.memory import PassMemory, Samples
from baton_trainer.backend.packing import TokenSequence, plan_packed
from baton_trainer.backend.sizes import ModelSize
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.worker import RankWorker
from baton_trainer.config import TrainerConfig
from tests.support import real_sizes
from tests.support.backend import NO_COORDINATOR, TEMPERATURE, batch_of, unclipped
from tests.support.fake_cuda.machine import fake_rank, skip_weight_files
from tests.support.fake_cuda.process import CardProcess

_LONG = Samples(1024, 15_360, group_size=1, groups=1)
_SHORT = Samples(512, 512, group_size=8, groups=4)
_RECOMPUTING = {"gradient_checkpointing": True, "micro_batch_tokens": 16_384}
# Each has a model, a role, its samples and the trainer's settings.
CASES = {
    "dense": ("Qwen/Qwen3-8B", "policy", _LONG, {"ranks": 4, **_RECOMPUTING}),
    "dense, shared prompts": ("meta-llama/Llama-3.1-8B", "policy", _SHORT, {"ranks": 8, "micro_batch_tokens": 4608}),
    "experts": ("Qwen/Qwen3-30B-A3B", "policy", _LONG, {"ranks": 16, **_RECOMPUTING}),
    "spread experts": ("Qwen/Qwen3-30B-A3B", "policy", _LONG, {"ranks": 16, "expert_parallel": 8, **_RECOMPUTING}),
    "sinks": ("openai/gpt-oss-20b", "policy", _LONG, {"ranks": 8, **_RECOMPUTING}),
    "hybrid": ("Qwen/Qwen3.5-9B", "policy", _LONG, {"ranks": 8, **_RECOMPUTING}),
    "LoRA": ("Qwen/Qwen3-4B", "policy", _LONG, {"lora": {"rank": 32}, **_RECOMPUTING}),
    "LoRA on experts": ("Qwen/Qwen3-30B-A3B", "policy", _LONG, {"ranks": 4, "lora": {"rank": 32}, **_RECOMPUTING}),
    "context parallel": ("Qwen/Qwen3-8B", "policy", _LONG, {"ranks": 8, "context_parallel": 4}),
    "critic": ("Qwen/Qwen3-8B", "critic", _LONG, {"ranks": 8, **_RECOMPUTING}),
    "reference": ("Qwen/Qwen3-8B", "reference", _LONG, {"ranks": 8, **_RECOMPUTING}),
}


def at_real_sizes(folder, names=CASES, **changes):
    """The estimated and the tracked peak of each case, on the fake card."""
    with CardProcess() as process:
        for name in names:
            model, role, samples, settings = CASES[name]
            config = TrainerConfig(dtype="bfloat16", **settings)
            spec = BackendSpec(
                real_sizes.save_config(model, folder, **changes), config, needs_reference=True, needs_critic=True
            )
            tracked, plan = process.call(peak_on_fake_card, spec, samples, role)
            yield name, (estimated_peak(spec, samples, role, plan_on_gpu=plan), tracked)


def estimated_peak(spec, samples, role="policy", plan_on_gpu=None):
    """On a GPU, under the plan of recomputation that the rank chose. Without such a plan, on a CPU."""
    size = ModelSize.of(pretrained.load_config(spec.model))
    itemsize = pretrained.DTYPES[spec.trainer.dtype].itemsize
    one_pass = PassMemory.of_samples(size, role, spec, samples, itemsize, on_gpu=plan_on_gpu is not None)
    memory = one_pass.under(plan_on_gpu or one_pass.choices()[0])
    return memory.state + memory.working


def tracked_peak(spec, samples, role="policy"):
    """Of a real rank in this process, by torch's memory tracker."""
    rank, one_pass = _in_mid_step(spec, samples, role)
    with FSDPMemTracker(rank.model, getattr(rank, "_optimizer", None)) as tracker:
        one_pass()
    [peak] = tracker.get_tracker_snapshot("peak").values()
    return peak["Total"]


def peak_on_fake_card(spec, samples, role):
    """Also returns the rank's plan of recomputation."""
    card = fake_rank(spec.trainer.ranks or 1)
    skip_weight_files()
    rank, one_pass = _in_mid_step(spec, samples, role)
    card.start_recording()
    one_pass()
    return card.allocator.peak, rank.model.blocks.recomputation


def _in_mid_step(spec, samples, role):
    """Returns a rank whose gradients and optimizer's moments exist already, and a function for its next pass."""
    rank = RankWorker(role, spec, NO_COORDINATOR)
    packs = rank.capabilities(images=False).packs
    share = [_largest_micro_batch(spec, samples)]
    if role == "reference":
        one_pass = functools.partial(rank.forward, share, packs, TEMPERATURE, False)
    else:
        one_pass = functools.partial(rank.forward_backward, share, packs, unclipped(role))
        one_pass()
        rank.optim_step(1e-6, True)
    one_pass()
    return rank, one_pass


def _largest_micro_batch(spec, samples):
    """As the real planner cuts a step whose samples all have their full length."""
    choices = random.Random(0)
    context = spec.trainer.context_parallel
    prompts = [choices.choices(range(3, 250), k=samples.prompt) for _ in range(samples.groups)]
    batch = batch_of(
        [
            Sample(prompt, [3 + number, *choices.choices(range(3, 250), k=samples.response - 1)])
            for prompt in prompts
            for number in range(samples.group_size)
        ]
    )
    batch = batch.with_columns(loss_mask=batch.columns["loss_mask"] | True)
    sequences = [TokenSequence.of(part.prompt_ids, part.response_ids, (), None) for part in batch.segments]
    [share] = plan_packed(sequences, 1, spec.trainer.micro_batch_tokens * context, hidden_size=4096)
    return batch.select(max(share, key=len))
