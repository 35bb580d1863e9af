"""Each family of models is served with parity, before and after an update."""

import asyncio

import pytest
import torch

from baton.types import ModelSource
from baton_launcher.config.overrides import parse_overrides
from baton_rollout.config import ReplicaConfig
from tests.support import engines, families, models, parity, vision
from tests.support.lone_replica import lone_replica

# They differ in length and in when they end, and most are longer than the sliding windows.
PROMPTS = [[0, 40], [0, *range(50, 70)], [0, *range(50, 70)], [0, *range(100, 141)]]
QUICK = ("qwen3_5", "gemma3_vision")  # These two need code of their own in Baton.
TOLERANCES = {"float32": parity.TOLERANCE, "float16": 0.03, "bfloat16": 0.15}


@pytest.fixture(autouse=True)
def _no_second_try(monkeypatch):
    """An engine that dies fails the test at once, and is not started eight times."""
    monkeypatch.setattr("baton.serving.dispatcher.MAX_FAILED_ATTEMPTS", 1)


async def _largest_gap(lone, model, **processor_options):
    requests = [lone.generate(prompt, max_tokens=12 + len(prompt), seed=seed) for seed, prompt in enumerate(PROMPTS)]
    early = [asyncio.create_task(request) for request in requests]
    await asyncio.wait(early, return_when=asyncio.FIRST_COMPLETED)
    late = await lone.generate([0, 7, 8], max_tokens=12, seed=0)  # It joins a running batch.
    gaps = [vision.text_gap(response, model) for response in [late, *await asyncio.gather(*early)]]
    if processor := lone.served.prompts.processor:
        images = [vision.png(0), vision.png(1, 64, 64)]
        fields = {"messages": [{"role": "user", "content": "what?"}], "images": images}
        response = await lone.generate(fields, max_tokens=12, seed=0)
        gaps.append(vision.gap(response, lambda _: model, processor, "what?", images, **processor_options))
    return max(gaps)


async def _check(source, config, model, **processor_options):
    tolerance = TOLERANCES[config.dtype]
    async with lone_replica(source, config) as lone:
        if config.sleep_mode:
            await lone.sleep_and_wake()  # vLLM keeps a copy of version 0.
        assert await _largest_gap(lone, model, **processor_options) < tolerance
        await lone.update(newer := models.perturbed(model, seed=1))
        if config.sleep_mode:
            await lone.sleep_and_wake()  # It discards any later one.
        assert await _largest_gap(lone, newer, **processor_options) < tolerance
        assert vision.text_gap(await lone.generate(PROMPTS[1], max_tokens=24, seed=0), model) > 3 * tolerance


@pytest.mark.also_on_card
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in families.FAMILIES]
)
async def test_on_the_embedded_engine(family, tmp_path):
    folder = families.FAMILIES[family](tmp_path)
    await _check(folder, ReplicaConfig(engine="transformers", dtype="float32"), families.load(folder))


@pytest.mark.long
@pytest.mark.vllm
@pytest.mark.parametrize("family", families.SERVED_FAMILIES)
async def test_on_vllm(family, tmp_path):
    folder = families.SERVED_FAMILIES[family](tmp_path)
    settings = parse_overrides(families.ENGINE_SETTINGS[family])["rollout"] | {"engine": "vllm"}
    settings["vllm"] = engines.VLLM_OPTIONS | settings.get("vllm", {})
    # Without token types, transformers attends causally within an image, as vLLM does on a CPU.
    causal = {"return_mm_token_type_ids": False} if family == "gemma3_vision" and not torch.cuda.is_available() else {}
    await _check(folder, ReplicaConfig(**settings), families.load(folder), **causal)


@pytest.mark.card
@pytest.mark.vllm
@pytest.mark.parametrize("family", families.SERVED_FAMILIES)
async def test_on_the_simulated_card_and_through_both_levels_of_sleep(family, tmp_path):
    folder = families.SERVED_FAMILIES[family](tmp_path)
    dtype = "float16" if family == "qwen3_5" else "float32"  # Its CUDA kernels take no float32.
    await _check(folder, ReplicaConfig(engine="vllm", dtype=dtype, sleep_mode=True), families.load(folder))


@pytest.mark.also_on_card
@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])])
async def test_a_model_with_its_own_code(engine, tmp_path):
    folder = models.save_remote_code(tmp_path / "gain")
    config = ReplicaConfig(engine=engine, dtype="float32", vllm=engines.VLLM_OPTIONS)
    await _check(ModelSource(folder, trust_remote_code=True), config, models.load(folder, trust_remote_code=True))


@pytest.mark.also_on_card
@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])])
async def test_overridden_rope_settings(engine, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": models.CONTEXT // 4}
    options = engines.VLLM_OPTIONS | {"hf_overrides": {"rope_scaling": yarn}}
    folder = models.save_tiny("qwen3", tmp_path, rope_parameters=rope)
    config = ReplicaConfig(engine=engine, dtype="float32", vllm=options)
    await _check(folder, config, models.tiny_model("qwen3", rope_parameters=rope | yarn))
