"""Replicas that quantize each snapshot to FP8. The same weights give the same bits, however they were loaded."""

import pytest
import torch

from baton import BatonError
from baton_rollout.config import ReplicaConfig
from tests.support import families, models, parity
from tests.support.adapters import with_adapted_experts
from tests.support.lone_replica import lone_replica
from tests.support.runs import train, write_config
from tests.support.services import Fleet

pytestmark = [pytest.mark.card, pytest.mark.vllm]
PROMPT = [0, *range(50, 58)]
CARELESS = "tests.card.careless_workers"
FP8 = {"engine": "vllm", "dtype": "bfloat16", "quantization": "fp8"}


def in_fp8(folder, **settings):
    return lone_replica(folder, ReplicaConfig(**FP8 | settings))


async def respond(lone):
    return await lone.generate(PROMPT, max_tokens=8, temperature=0)


def gap(response, model):
    expected = parity.log_probs(model, PROMPT, response.token_ids)
    return float((expected - torch.tensor(response.log_probs)).abs().mean())


async def assert_serves(lone, model, other, largest_gap=0.25):
    """Returns the log-probs, which are further from `model` than bfloat16's, and much further from `other`."""
    response = await respond(lone)
    assert 0.015 < gap(response, model) < min(largest_gap, gap(response, other) / 3)
    return response.log_probs


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("glm4_moe", marks=pytest.mark.long)])
async def test_updates_and_both_levels_of_sleep(family, tmp_path):
    folder = families.save_glm4_moe(tmp_path) if family == "glm4_moe" else families.FAMILIES[family](tmp_path)
    base = models.load(folder)
    newer = models.perturbed(base, 1, only="proj")
    async with in_fp8(folder, sleep_mode=True) as lone:
        at_start = await assert_serves(lone, base, newer)
        async with lone.asleep():
            pass
        assert (await respond(lone)).log_probs == at_start
        await lone.update(newer)
        updated = await assert_serves(lone, newer, base)
        async with lone.asleep():
            pass
        assert (await respond(lone)).log_probs == updated
        await lone.update(base, interrupt="keep")
        assert (await respond(lone)).log_probs == at_start


@pytest.mark.long
async def test_a_restarted_engine_quantizes_the_last_update(llama):
    base = models.load(llama)
    newer = models.perturbed(base, 1, only="proj")
    async with in_fp8(llama) as lone:
        await lone.update(newer)
        updated = await assert_serves(lone, newer, base)
        await lone.kill_vllm_and_wait_for_the_next()
        assert (await respond(lone)).log_probs == updated


async def test_the_reload_at_the_start_is_checked_on_the_quantized_weights(qwen3_moe):
    with pytest.raises(ValueError, match=r"did not load model\.layers\.1\.mlp\.experts.*w2_weight and 1 more"):
        async with in_fp8(qwen3_moe, vllm={"worker_cls": f"{CARELESS}.SwapsTwoExperts"}):
            pass


@pytest.mark.long
async def test_an_update_without_one_experts_matrix_is_refused(qwen3_moe):
    async with in_fp8(qwen3_moe, vllm={"worker_cls": f"{CARELESS}.DropsAnExpert"}) as lone:
        with pytest.raises(BatonError, match=r"did not load model\.layers\.1\.mlp\.experts"):
            await lone.update(models.load(qwen3_moe))


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"enable_expert_parallel": True}], ids=["split", "spread"])
async def test_two_workers_each_take_their_part_of_the_experts(qwen3_moe, options, tmp_path):
    """FP8's own noise could hide a lost part, so an update must give the very log-probs of a start on its weights."""
    newer = models.perturbed(models.load(qwen3_moe), 1, only="experts")
    newer.save_pretrained(tmp_path)
    models.tiny_tokenizer().save_pretrained(tmp_path)
    async with in_fp8(str(tmp_path), tensor_parallel_size=2, vllm=options) as lone:
        from_files = await respond(lone)
    async with in_fp8(qwen3_moe, tensor_parallel_size=2, vllm=options) as lone:
        assert (await respond(lone)).log_probs != from_files.log_probs
        await lone.update(newer)
        assert (await respond(lone)).log_probs == from_files.log_probs
    assert gap(from_files, newer) < 0.25


@pytest.mark.long
async def test_an_adapter_is_applied_in_16_bits_over_the_quantized_weights(qwen3_moe):
    base = models.load(qwen3_moe)
    adapted = with_adapted_experts(base, 0, linear=["q_proj", "o_proj"], lora_alpha=45)
    on_experts = with_adapted_experts(base, 1, linear=[], lora_alpha=90)
    whole = models.perturbed(base, 2, only="proj")
    async with in_fp8(qwen3_moe, dtype="float16", lora_rank=8, sleep_mode=True) as lone:
        await lone.adapt(adapted)
        first = await assert_serves(lone, adapted, base)
        await lone.update(whole)
        await assert_serves(lone, whole, base)
        await lone.adapt(on_experts)
        await assert_serves(lone, on_experts, base, largest_gap=0.4)  # So large an adapter magnifies the rounding.
        await lone.adapt(adapted)
        async with lone.asleep():
            pass
        assert (await respond(lone)).log_probs == first


@pytest.mark.long
def test_a_run_needs_one_key(qwen3_moe, tmp_path):
    batch = {"prompts": 2, "group_size": 4}
    run = train(write_config(tmp_path, qwen3_moe, rollout=FP8, batch=batch, steps=4), "data.validation=null")
    assert "rollouts: quantized to fp8; tokens get importance weights of at most 2 (batch.anchor: trainer)" in run.log
    rows = run.rows()
    assert [row["replicas/quarantined"] + row["groups/dropped"] for row in rows] == [0] * 4
    assert all(row["update/bytes"] > 0 and row["routes/recorded"] == 1 for row in rows)
    assert all(0.01 < row["logprob_gap/numerical"] < row["logprob_gap/numerical_limit"] / 2 for row in rows)
    assert rows[0]["ratio/first"] == pytest.approx(1, abs=parity.TOLERANCE)


@pytest.mark.long
def test_a_run_learns_from_the_fleet_that_it_joins_that_replicas_quantize(llama, tmp_path):
    batch = {"prompts": 1, "group_size": 4, "replica_tolerance": None}
    with Fleet(tmp_path, llama, "vllm").with_replicas(1, "--dtype=bfloat16", "--quantization=fp8") as fleet:
        config = write_config(tmp_path, llama, coordinator=fleet.address, batch=batch, steps=1)
        run = train(config, "data.validation=null", "trainer.dtype=bfloat16")
    assert "rollouts: quantized to fp8; tokens get importance weights" in run.log
