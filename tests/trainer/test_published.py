"""Today's families as they are published: each trains, updates with parity and exports, in full and with LoRA."""

import json
import math
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch

from baton import Sample
from baton.model import pretrained
from baton.model.prompts import PromptEncoder
from baton.weights.capturing.sources import TensorReader
from baton_rollout.config import ReplicaConfig
from baton_trainer.run.export import export, find_checkpoint
from tests.support import backend as support
from tests.support import families, models, parity, vision
from tests.support.in_process import Job
from tests.support.lone_replica import lone_replica
from tests.support.published import PUBLISHED, tensors_in
from tests.support.runs import write_config
from tests.support.services import Fleet

TOKENS = list(range(40, 70))
FULL = ["optimizer.learning_rate=3e-3"]
LORA = ["optimizer.learning_rate=2e-2", "trainer.lora.rank=4"]
MEAN_GAPS = {"float32": parity.TOLERANCE, "bfloat16": 0.05}


def distance(model, other):
    return (parity.log_probs(model, [0], TOKENS) - parity.log_probs(other, [0], TOKENS)).abs().mean()


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def exported(job, base):
    """Exports the run, checks the folder against the one that the run began with, and returns it."""
    folder = job.run_dir / "export"
    export(find_checkpoint(job.run_dir, "last"), folder, "auto", adapter=False)
    before = tensors_in(base)
    for saved in (folder, job.run_dir / "model"):
        after = tensors_in(saved)
        assert {name: after[name].shape for name in after} == {name: before[name].shape for name in before}
        assert not list(saved.glob("consolidated*"))  # vLLM would serve these untrained weights.
        for name in before:
            if name.startswith("mtp.") or name.endswith(("e_score_correction_bias", "eh_proj.weight", "layer_scalar")):
                assert torch.equal(after[name].float(), before[name].float()), name
    return str(folder)


def samples_with_images(prompts):
    samples = []
    for images in ([vision.png(0)], [vision.png(1), vision.png(2, 64, 128)]):
        prompt = prompts.encode([{"role": "user", "content": "Look:" + "<image> and" * len(images)}], len(images))
        samples += [Sample(prompt, reply, images=images) for reply in ([11, 12, 13], [11, 14])]
    return samples


@pytest.mark.parametrize("family", PUBLISHED)
async def test_the_gradient_is_the_plain_one(family, tmp_path):
    folder = PUBLISHED[family](tmp_path)
    async with support.backend_of(folder, gradient_checkpointing=True) as backend:
        metrics = await support.check_against_plain(backend, folder, support.batch_of(support.grouped_samples()))
        shares_prefixes = metrics["tokens/computed"] < metrics["tokens/total"] / 2
        assert shares_prefixes == (not family.startswith("nemotron_h"))
        prompts = backend.prompts_of("policy")
        if prompts.processor:
            await support.check_against_plain(backend, folder, support.batch_of(samples_with_images(prompts)))


@pytest.mark.parametrize("settings", [FULL, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", PUBLISHED)
async def test_it_trains_and_exports_and_a_replica_takes_the_result(family, settings, tmp_path):
    folder = PUBLISHED[family](tmp_path / "model")
    config = write_config(tmp_path, folder, method="sft", steps=1, data={"train": "chats.jsonl"}, batch={"prompts": 1})
    chat = [{"role": "user", "content": "Who runs next?"}, {"role": "assistant", "content": "The one with the baton."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"prompt": chat}))
    job = await Job(None, config, *settings).run()
    before = families.load(folder)
    after = families.load(exported(job, folder))
    assert distance(after, families.load(job.run_dir / "model")) < 1e-5
    assert distance(after, before) > 10 * parity.TOLERANCE
    if settings is LORA:
        export(find_checkpoint(job.run_dir, "last"), tmp_path / "adapter", "auto", adapter=True)
        assert distance(after, peft.PeftModel.from_pretrained(before, tmp_path / "adapter")) < 1e-4
    async with lone_replica(folder, ReplicaConfig(engine="transformers", dtype="float32")) as lone:
        await lone.update(after)
        assert vision.text_gap(await lone.generate([0, *TOKENS], max_tokens=12), after) < parity.TOLERANCE


@pytest.mark.parametrize("kind", ["gptj", "falcon"])
async def test_the_weights_of_a_model_with_attention_code_of_its_own_can_be_read_after_the_probe(kind, tmp_path):
    async with support.backend_of(families.save_odd(kind, tmp_path)) as backend:
        found = dict(TensorReader().read(backend.worker().model.model))
    torch.testing.assert_close(found, tensors_in(tmp_path), rtol=0, atol=0)


async def test_lora_leaves_out_the_layers_that_peft_refuses_unless_they_are_named(tmp_path):
    folder = PUBLISHED["nemotron_h"](tmp_path)
    async with support.backend_of(folder, lora={"rank": 4}) as backend:
        modules = backend.worker().model.named_modules()
        adapted = {name.rpartition(".")[2] for name, module in modules if hasattr(module, "lora_A")}
    assert adapted == {"in_proj", "q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj"}
    with pytest.raises(Exception, match=r"trainer\.lora\.targets: peft cannot adapt this model's 'out_proj'"):
        async with support.backend_of(folder, lora={"rank": 4, "targets": ["in_proj", "out_proj"]}):
            pass


async def test_mambas_time_steps_have_no_floor_that_the_config_lacks(tmp_path):
    """With a floor of 1 the plain model is far off. Without one, it computes what vLLM does."""
    folder = PUBLISHED["nemotron_h"](tmp_path)
    expected = models.load(folder, time_step_min=1e-30)
    change_config(folder, time_step_min=1.0, time_step_max=2.0)
    assert distance(models.load(folder), expected) > 5 * parity.TOLERANCE
    assert distance(pretrained.load_model(folder, torch.float32), expected) < 1e-5
    async with support.backend_of(folder) as backend:
        await support.check_against_plain(backend, folder, support.batch_of(support.grouped_samples()), expected)


@pytest.mark.parametrize("rows", [576, 192])
def test_fp8_weights_with_a_smaller_last_block_are_refused(rows, tmp_path):
    """DeepSeek-V3 has 576. With 192, transformers would scale a quarter of a block wrongly, and say nothing."""
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = models.save_tiny("qwen3", tmp_path, intermediate_size=rows)
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    name = "model.layers.0.mlp.up_proj.weight"
    tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    tensors[f"{name}_scale_inv"] = torch.rand(math.ceil(rows / 128), 1)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config=quantization)
    with pytest.raises(ValueError, match=rf"cannot dequantize {name}, whose shape \[{rows}, 64\].*a bfloat16 copy"):
        pretrained.load_model(folder, dequantize=True)


def test_the_placeholders_of_every_medium_are_never_sampled(tmp_path):
    prompts = PromptEncoder(PUBLISHED["gemma4"](tmp_path))
    banned = prompts.tokenizer.convert_ids_to_tokens(sorted(prompts.placeholder_ids))
    assert set(banned) == {"<|image|>", "<|video|>", "<|audio|>"}


async def _train_with_a_replica(family, base, settings, folder):
    """Returns the export of three steps, in each of which the replica agreed with the trainer."""
    # vLLM's CPU build has no kernel for experts without a gate, and none for linear attention in float32.
    engine = "transformers" if family == "nemotron_h_moe" else "vllm"
    dtype = "bfloat16" if family == "qwen3_5_moe" else "float32"
    before = families.load(base)
    has_tower = hasattr(before.config, "vision_config")
    folder.mkdir()
    data = {"train": "train.jsonl"}
    # Its attention is causal within an image, where that of Gemma 4's mixture looks both ways.
    if has_tower and family != "gemma4_moe":
        data = vision.write_rows_with_images(folder / "images.parquet")
    config = write_config(folder, base, data=data, steps=3, max_staleness=0, sampling={"max_tokens": 16})
    flags = [f"--dtype={dtype}"]
    if settings is LORA:
        flags.append("--lora-rank=4")
    if has_tower:
        flags.append("--vllm=skip_mm_profiling=true")
    with Fleet(folder, base, engine, {"BATON_HEARTBEAT_SECONDS": "30"}).with_replicas(1, *flags) as fleet:
        job = await Job(fleet, config, *settings, f"update.lossy_merge={dtype == 'bfloat16'}").run()
        log = fleet.replicas["r0"].log
    assert "restarting the engine" not in log
    if settings is LORA and engine == "vllm" and not torch.cuda.is_available():  # There, experts cannot run with LoRA.
        assert ("vLLM cannot run this model with LoRA" in log) == any(".experts." in name for name in tensors_in(base))
    gaps = [row["logprob_gap/mean"] for row in job.rows()]
    print(f"mean gaps on {engine}: {gaps}")
    assert len(gaps) == 3
    assert max(gaps) < MEAN_GAPS[dtype]
    result = exported(job, base)
    assert distance(families.load(result), before) > 3 * MEAN_GAPS[dtype]
    return result


@pytest.mark.long
@pytest.mark.vllm
@pytest.mark.parametrize("family", PUBLISHED)
async def test_a_replica_follows_the_trainer_and_starts_from_its_export(family, tmp_path):
    folder = PUBLISHED[family](tmp_path / "model")
    merged = await _train_with_a_replica(family, folder, LORA, tmp_path / "lora")
    await _train_with_a_replica(family, merged, FULL, tmp_path / "full")
