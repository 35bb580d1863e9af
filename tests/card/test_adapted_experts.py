"""vLLM applies the trainer's adapter on experts as peft does. Its LoRA kernels take only 16-bit numbers."""

import pytest
import torch

from baton import BatonError
from baton_rollout.config import ReplicaConfig
from tests.support import backend as support
from tests.support import families, models, vision
from tests.support.adapters import MIXTURES, with_adapted_experts
from tests.support.lone_replica import lone_replica
from tests.support.published import PUBLISHED

pytestmark = [pytest.mark.card, pytest.mark.vllm]
PROMPT = [0, *range(50, 58)]
TOLERANCE = 0.02
FAMILIES = MIXTURES | {name: PUBLISHED[name] for name in ("glm4_moe", "deepseek_v3", "gemma4_moe", "qwen3_5_moe")}
del FAMILIES["without a gate"]  # vLLM runs Nemotron only with a Mamba layer, and the card has no kernels for those.


def on_the_card(folder, **settings):
    return lone_replica(
        folder, ReplicaConfig(engine="vllm", dtype="float16", max_model_len=64, lora_rank=8, **settings)
    )


async def assert_serves(lone, model, other):
    """`other` differs from `model` by what must not be lost."""
    response = await lone.generate(PROMPT, max_tokens=4, temperature=1.0, seed=0)
    gap = vision.text_gap(response, model)
    print(f"gap {gap:.4f}, and {vision.text_gap(response, other):.4f} to the other model")
    assert gap < min(TOLERANCE, vision.text_gap(response, other) / 3)


@torch.no_grad()
def without_its_experts_factors(model):
    for _, (_, up), _ in support.expert_factors(model):
        model.get_parameter(up).zero_()
    return model


@pytest.mark.parametrize(
    "kind", [kind if kind == "apart" else pytest.param(kind, marks=pytest.mark.long) for kind in FAMILIES]
)
async def test_it_applies_the_trainers_default_adapter(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")  # Nor has it one for latent attention.
    folder = FAMILIES[kind](tmp_path)
    async with support.backend_of(folder, lora={"rank": 3}) as backend, on_the_card(folder) as lone:
        in_peft, _ = support.shake_new_weights(backend.worker(), families.load(folder))
        linear_only, _ = support.shake_new_weights(backend.worker(), families.load(folder))
        await lone.adapt(backend.worker().model.model)
        await assert_serves(lone, in_peft, without_its_experts_factors(linear_only))


@pytest.mark.long
async def test_an_adapters_folder_sleep_whole_weights_and_other_adapters_take_turns(tmp_path):
    """With this many experts, vLLM takes one kernel for the prompt and another for each later token."""
    base = models.load(models.save_tiny("qwen3_moe", tmp_path / "base", num_experts=16))
    first = with_adapted_experts(base, 0, linear=[])
    first.save_pretrained(tmp_path / "adapter")
    one_matrix = with_adapted_experts(base, 1, matrices=["down_proj"], linear=[], r=8, lora_alpha=48)
    no_experts = with_adapted_experts(base, 2, matrices=[])
    whole = models.perturbed(base, 3, only="experts")
    async with on_the_card(str(tmp_path / "adapter"), sleep_mode=True) as lone:
        await assert_serves(lone, first, base)
        await lone.adapt(one_matrix)
        async with lone.asleep():
            pass
        await assert_serves(lone, one_matrix, base)
        await lone.update(whole)
        await assert_serves(lone, whole, base)
        await lone.adapt(first)
        await assert_serves(lone, first, base)
        await lone.adapt(no_experts)
        await assert_serves(lone, no_experts, first)


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"enable_expert_parallel": True}], ids=["split", "spread"])
async def test_two_workers_each_take_their_part(qwen3_moe, options):
    base = models.load(qwen3_moe)
    adapted = with_adapted_experts(base, 0, linear=[])
    async with on_the_card(qwen3_moe, tensor_parallel_size=2, vllm=options) as lone:
        await lone.adapt(adapted)
        await assert_serves(lone, adapted, base)


@pytest.mark.long
async def test_a_replica_without_room_for_experts_refuses_them_and_names_the_keys(qwen3_moe):
    base = models.load(qwen3_moe)
    linear_only = with_adapted_experts(base, 0, matrices=[])
    async with on_the_card(qwen3_moe, lora_experts=False) as lone:
        await lone.adapt(linear_only)
        await assert_serves(lone, linear_only, base)
        with pytest.raises(BatonError, match=r"rollout\.lora_experts is false .* trainer\.lora\.targets"):
            await lone.adapt(with_adapted_experts(base, 1))


@pytest.mark.long
async def test_it_is_applied_beside_fp8_experts(qwen3_moe):
    base = models.load(qwen3_moe)
    adapted = with_adapted_experts(base, 0, linear=[], lora_alpha=90)
    async with on_the_card(qwen3_moe, quantization="fp8") as lone:
        await lone.adapt(adapted)
        response = await lone.generate(PROMPT, max_tokens=4, seed=0)
    assert vision.text_gap(response, adapted) < vision.text_gap(response, base) / 3
