"""Runs on every rank under `test_ranks`: the real backend on 2 or 4 ranks, against one plain pass for each sample."""

import asyncio
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from baton import Sample
from baton.runtime.limits import timeouts
from baton.weights.capturing.capture import Capturer
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.capturing.sources import TensorReader
from baton_trainer.backend.worker import RankWorker
from baton_trainer.types import Loss
from tests.support import backend as support
from tests.support import families, mixtures, vision
from tests.support.adapters import with_adapted_experts
from tests.support.backend import TEMPERATURE, batch_of, unclipped
from tests.support.compiling import compiling
from tests.support.flash import flash_on_the_cpu
from tests.support.records import with_routes

MIXED = support.grouped_samples() + support.conversation() + support.uneven_samples()
TRAJECTORIES = [*range(10), 10, 10, 10, 11, 11, 11, *range(12, 17)]


class TheseRanks:
    """Every process drives a backend of its own. Each runs its rank's part of a call, and they share the results."""

    def __init__(self, role, spec):
        self._worker = RankWorker(role, spec, support.NO_COORDINATOR)
        self.ready = asyncio.sleep(0)

    def __len__(self):
        return dist.get_world_size()

    async def on_all(self, method, *args):
        dist.all_gather_object(results := [None] * len(self), getattr(self._worker, method)(*args))
        return results

    async def on_each(self, method, shares, *args):
        return await self.on_all(method, shares[dist.get_rank()], *args)

    def kill(self):
        pass


def backend_of(name, **settings):
    return support.backend_of(ROOT / name, TheseRanks, **settings)


def same_gradient(name, critic=False, **settings):
    """The second batch leaves ranks without samples, and experts without tokens."""

    async def check():
        folder, role = ROOT / name, "critic" if critic else "policy"
        plain, head, worst = families.load(folder), None, 0
        async with backend_of(name, spec={"needs_critic": critic}, micro_batch_tokens=70, **settings) as backend:
            if critic or "lora" in settings:
                plain, head = support.shake_new_weights(backend.worker(role), plain)
            for batch in (batch_of(MIXED, TRAJECTORIES, "sequence"), batch_of([Sample([5], [6])])):
                expected = support.plain_gradients(plain, folder, batch, 0.1, head)
                metrics = await backend.forward_backward(batch, unclipped(role, entropy_bonus=0.1))
                found = {key: each.grad.full_tensor() for key, each in backend.worker(role)._trained.items()}
                worst = max(worst, support.assert_same_gradients(found, expected))
                norm = torch.nn.utils.get_total_norm(expected.values()).item()
                assert (await backend.optim_step(0, role))["grad_norm"] == pytest.approx(norm, rel=1e-4)
                assert metrics["tokens/total"] == sum(len(s.prompt_ids) + len(s.response_ids) for s in batch.segments)
                if not critic:
                    scores = await backend.forward(batch, role, TEMPERATURE)
                    np.testing.assert_allclose(scores, support.plain_log_probs(plain, folder, batch), atol=1e-4)
        return f"within {worst:.1e}"

    return check


def compiled(check):
    async def with_compiler():
        with compiling("aot_eager") as graphs:
            remark = await check()
            assert graphs() > 0
        return remark

    return with_compiler


def on_flash(check):
    async def with_flash():
        with flash_on_the_cpu() as calls:
            remark = await check()
        assert calls["backward"] > 0
        return remark

    return with_flash


async def routes_are_replayed():
    folder = ROOT / "selection_bias"
    async with backend_of(
        folder.name, ranks=2, context_parallel=2, expert_parallel=2, compile=True, **RECOMPUTED
    ) as backend:
        await mixtures.check_against_forced_pass(
            backend, folder, batch_of([with_routes(sample, 3) for sample in MIXED])
        )


async def recomputation_repeats_no_sort_and_no_exchange():
    """A shared expert follows the routed ones, so recomputation runs past their return."""
    batch = batch_of(MIXED)
    counts = {}
    for recomputes in (False, True):
        async with backend_of(
            "hybrid_experts", ranks=2, expert_parallel=2, gradient_checkpointing=recomputes
        ) as backend:
            with (
                mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
                torch.profiler.profile() as profile,
            ):
                backend.worker().forward_backward([batch], True, unclipped())
            sorts = [event for event in profile.events() if event.name == "aten::sort"]
            counts[recomputes] = (len(sorts), exchange.call_count)
    # Each of two layers exchanges its counts, and then rows, weights and results in both passes.
    assert counts == {False: (2, 14), True: (2, 14)}


async def a_blocks_gathers_start_while_the_one_before_it_runs():
    async with backend_of("qwen3_moe", ranks=2, expert_parallel=2) as backend:
        first, second = backend.worker().model.blocks.modules
        second_experts = second.mlp.experts._get_fsdp_state()._fsdp_param_group
        under_way = []
        first.mlp.register_forward_pre_hook(lambda *_: under_way.append(second_experts._all_gather_result is not None))
        backend.worker().forward_backward([batch_of(MIXED)], True, unclipped())
    assert under_way == [True]


async def every_subgroup_has_the_trainers_timeout():
    async with backend_of("qwen3_moe", ranks=4, shard_size=2, context_parallel=2, expert_parallel=2) as backend:
        mesh = backend.worker()._mesh
    groups = [mesh.context_group, *mesh.weights.get_all_groups(), *mesh.experts.get_all_groups()]
    found = {group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in groups}
    assert found == {timeouts().trainer} != {dist.default_pg_timeout.total_seconds()}


async def images_on_one_rank_only():
    folder = ROOT / "qwen3_vl"
    async with backend_of("qwen3_vl") as backend:
        prompt = backend.prompts_of("policy").encode([{"role": "user", "content": "What?"}], 1)
        batch = batch_of([Sample(prompt, [11, 12, 13], images=[vision.png(0)]), Sample([5] * 30, [11, 12])])
        await backend.forward_backward(batch, unclipped())
        expected = support.plain_gradients(families.load(folder), folder, batch)
        support.assert_same_gradients(support.take_gradients(backend.worker()), expected)


async def step(backend, batch, loss=None):
    await backend.forward_backward(batch, loss or unclipped())
    return await backend.optim_step(1e-3)


async def a_step_that_is_not_finite_or_is_empty_changes_nothing_on_any_rank():
    batch = batch_of(support.uneven_samples((3, 4)))
    poisoned = batch.with_columns(advantages=np.float32([1, 1, 1, np.inf, 1, 1, 1]))
    masked = batch.with_columns(loss_mask=np.zeros(7, bool))
    async with backend_of("llama") as backend:
        before = support.weights_of(backend.worker())
        assert [(await step(backend, each))["skipped"] for each in (poisoned, masked)] == [1, 1]
        torch.testing.assert_close(support.weights_of(backend.worker()), before, atol=0, rtol=0)
        for each in (batch.with_columns(log_probs=np.full(7, -100, np.float32)), batch):
            await step(backend, each, Loss())
        after = support.weights_of(backend.worker())
    assert all(tensor.isfinite().all() and not tensor.equal(before[name]) for name, tensor in after.items())


async def what_cannot_be_spread_is_refused():
    for name, settings, cause in [
        ("llama", {"expert_parallel": 2}, "has no stacked experts"),
        ("three_experts", {"expert_parallel": 2}, "3 experts do not divide among 2 ranks"),
        ("capped", {"context_parallel": 2}, "needs a model that can be packed, but its attention caps"),
    ]:
        with pytest.raises(ValueError, match=cause):
            async with backend_of(name, ranks=2, **settings):
                pass


async def an_adapter_starts_the_same_on_any_number_of_ranks():
    async with backend_of("llama", lora={"rank": 3}) as backend:
        found = {name: each.full_tensor() for name, each in backend.worker()._trained.items()}
    if dist.get_world_size() == 4:
        torch.save(found, ROOT / f"adapter-{dist.get_rank()}.pt")
    assert all(each.any() == (".lora_A." in name) for name, each in found.items())
    torch.testing.assert_close(found, torch.load(ROOT / f"adapter-{dist.get_rank()}.pt"), atol=0, rtol=0)


def scaled(scale):
    batch = batch_of(support.uneven_samples((5, 6)))
    return batch.with_columns(advantages=scale * batch.columns["advantages"])


async def last_step(backend):
    """Momentum outweighs this gradient, so a fresh optimizer would go the other way."""
    await step(backend, scaled(-0.001))
    return support.weights_of(backend.worker())


async def saves_a_checkpoint():
    async with backend_of("qwen3_moe", ranks=4, expert_parallel=2, context_parallel=2) as backend:
        for scale in (0.01, 0.02):
            await step(backend, scaled(scale))
        worker = backend.worker()
        worker.start_saving(ROOT / "checkpoint/policy")
        torch.save(await last_step(backend), ROOT / f"expected-{dist.get_rank()}.pt")
        worker._saving.result(60)
    dist.barrier()


def continues_the_checkpoint(**settings):
    async def check():
        async with backend_of("qwen3_moe", **settings) as backend:
            await continue_checkpoint(backend, ROOT)

    return check


async def continue_checkpoint(backend, root):
    await backend.load(root / "checkpoint")
    assert backend.optimizer_steps == 2
    torch.testing.assert_close(await last_step(backend), torch.load(root / "expected-0.pt"), atol=3e-5, rtol=0)


def same_capture(name, most, elsewhere=(), transport="auto", **settings):
    """The slots must hold what a gather gives, and no rank may write more than the share `most` of it."""

    async def check():
        ranks, layout = dist.get_world_size(), SavedNames(families.load(ROOT / name).config).layout(torch.bfloat16)
        async with backend_of(name, ranks=ranks, **settings) as backend:
            model = backend.worker().model.model
            with mock.patch.dict(os.environ, BATON_SOCKET_DIR="." if dist.get_rank() in elsewhere else ""):
                capture = Capturer(1024, transport == "shared", False).capture(
                    layout, lambda able: TensorReader().read_shards(model, torch.bfloat16, able), False, lambda: None
                )
            expected = {key: each.bfloat16() for key, each in TensorReader().read(model)}
        whole = np.zeros(layout.nbytes, np.uint8)
        for key, tensor in layout.tensors(whole, aliases=False):
            tensor.copy_(expected[key])
        owner = capture.owners[dist.get_rank()]
        of_node = [each for rank in range(ranks) if capture.owners[rank] == owner for each in capture.extents[rank]]
        assert all(np.array_equal(layout.bytes_of(capture.array, e), layout.bytes_of(whole, e)) for e in of_node)
        assert sum(each.length for each in capture.own_digests) <= most * sum(e.nbytes for e in expected.values())
        return f"senders {capture.senders}"

    return check


def starts_from_pefts_adapter(name, rank, **settings):
    """With a `rank` the adapter stays beside the experts, and the ranks' shards of it make up peft's own snapshot."""

    async def check():
        start = with_adapted_experts(families.load(ROOT / name), 0)
        if dist.get_rank() == 0:
            start.save_pretrained(ROOT / f"adapter-of-{name}")
        dist.barrier()
        batch = batch_of(MIXED)
        async with backend_of(f"adapter-of-{name}", lora={"rank": rank}, **settings) as backend:
            scores = await backend.forward(batch, "policy", TEMPERATURE)
            reader = TensorReader()
            adapter = reader.read_adapter(backend.worker().model.model)
            own = list(reader.read_shards(adapter, None, range(dist.get_world_size())))
        np.testing.assert_allclose(scores, support.plain_log_probs(start, ROOT / name, batch), atol=1e-4)
        expected = TensorReader().read_adapter(start) if rank else {}
        found = {key: torch.zeros(tensor.shape) for key, tensor in expected.items()}
        for shard in own:
            found[shard.name][shard.first_row : shard.first_row + len(shard.values)] = shard.values
        for tensor in found.values():
            dist.all_reduce(tensor)
        torch.testing.assert_close(found, expected)

    return check


RECOMPUTED = {"gradient_checkpointing": True}
CHECKS = {
    4: {
        "HSDP": same_gradient("llama", ranks=4, shard_size=2),
        "context with experts": same_gradient(
            "qwen3_moe", ranks=4, context_parallel=2, expert_parallel=2, **RECOMPUTED
        ),
        "HSDP with experts and sinks": same_gradient("gpt_oss", ranks=4, shard_size=2, expert_parallel=2),
        "context over more ranks than key heads": same_gradient("qwen3", ranks=4, context_parallel=4),
        "a hybrid with experts, over more ranks than key heads": same_gradient(
            "hybrid_experts", ranks=4, context_parallel=4, expert_parallel=2, **RECOMPUTED
        ),
        "LoRA on spread experts that are sharded too": same_gradient(
            "gpt_oss", ranks=4, expert_parallel=2, lora={"rank": 3}, **RECOMPUTED
        ),
        "an adapter on spread experts": starts_from_pefts_adapter("qwen3_moe", 3, ranks=4, expert_parallel=2),
        "an adapter on fewer experts than ranks": starts_from_pefts_adapter("three_experts", 3, ranks=4),
        "an adapter merged into spread experts": starts_from_pefts_adapter("gpt_oss", 0, ranks=4, expert_parallel=2),
        "timeouts": every_subgroup_has_the_trainers_timeout,
        "capture of spread experts": same_capture("qwen3_moe", 0.26, expert_parallel=2),
        "capture by the first copy": same_capture("gpt_oss", 0.51, [2, 3], "shared", shard_size=2, expert_parallel=2),
        "capture with a rank on another node": same_capture("qwen3_moe", 1, [3], "shared"),
        "capture on two nodes": same_capture("qwen3_moe", 0.26, [3]),
        "an adapter's start": an_adapter_starts_the_same_on_any_number_of_ranks,
        "a checkpoint of context and experts": saves_a_checkpoint,
        "that checkpoint under HSDP": continues_the_checkpoint(ranks=4, shard_size=2),
    },
    2: {
        "shards": same_gradient("llama", ranks=2),
        "shards, offloaded": same_gradient("qwen3_moe", ranks=2, cpu_offload=True, **RECOMPUTED),
        "the plain path": same_gradient("llama", ranks=2, packing=False),
        "copies": same_gradient("llama", ranks=2, shard_size=1),
        "context": same_gradient("llama", ranks=2, context_parallel=2),
        "context with uneven heads": same_gradient("nine_heads", ranks=2, context_parallel=2),
        "context with windows and sinks": same_gradient("gpt_oss", ranks=2, context_parallel=2),
        "context with sinks on flash attention": on_flash(
            same_gradient("gpt_oss", ranks=2, context_parallel=2, expert_parallel=2, **RECOMPUTED)
        ),
        "context with a hybrid": same_gradient("qwen3_5", ranks=2, context_parallel=2),
        "context with a hybrid and LoRA": same_gradient(
            "hybrid_experts", ranks=2, context_parallel=2, lora={"rank": 3}, **RECOMPUTED
        ),
        "compiled, with context and experts": compiled(
            same_gradient("qwen3_moe", ranks=2, context_parallel=2, expert_parallel=2, compile=True, **RECOMPUTED)
        ),
        "routing replay, compiled, with context and experts": compiled(routes_are_replayed),
        "one sort and one exchange": recomputation_repeats_no_sort_and_no_exchange,
        "prefetched gathers": a_blocks_gathers_start_while_the_one_before_it_runs,
        "context with LoRA": same_gradient("qwen3", ranks=2, context_parallel=2, lora={"rank": 3}),
        "context with a critic": same_gradient("qwen3", critic=True, ranks=2, context_parallel=2),
        "experts": same_gradient("qwen3_moe", ranks=2, expert_parallel=2),
        "experts with LoRA": same_gradient("qwen3_moe", ranks=2, expert_parallel=2, lora={"rank": 3}),
        "experts and context with a critic": same_gradient(
            "qwen3_moe", critic=True, ranks=2, context_parallel=2, expert_parallel=2
        ),
        "capture of uneven shards": same_capture("three_experts", 0.6),
        "capture of a vision model": same_capture("qwen3_vl", 0.51, cpu_offload=True),
        "capture of a merged adapter": same_capture("qwen3", 1, lora={"rank": 3}),
        "capture of an adapter merged into experts": same_capture("qwen3_moe", 1, expert_parallel=2, lora={"rank": 3}),
        "images on one rank": images_on_one_rank_only,
        "a step that is not finite": a_step_that_is_not_finite_or_is_empty_changes_nothing_on_any_rank,
        "refusals": what_cannot_be_spread_is_refused,
        "an adapter's start": an_adapter_starts_the_same_on_any_number_of_ranks,
        "the checkpoint on two ranks": continues_the_checkpoint(ranks=2),
    },
}

if __name__ == "__main__":
    ROOT = Path(sys.argv[1])
    dist.init_process_group("gloo")
    for title, run in CHECKS[dist.get_world_size()].items():
        try:
            remark = asyncio.run(run())
        except BaseException:
            print(f"failed: {title}\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            raise
        print(f"passed: {title}; {remark or 'as expected'}\n", end="", flush=True)
    dist.destroy_process_group()
