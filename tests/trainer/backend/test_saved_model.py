"""What is saved and sent has the names, shapes and bits of the checkpoint that was loaded."""

import functools
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton.cluster.group import WorkerFailure
from baton.model import pretrained
from baton.types import ModelSource
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.capturing.sources import TensorReader
from baton_rollout.config import ReplicaConfig
from baton_rollout.served_model import ServedModel
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.loading import load_sharded
from baton_trainer.run.export import export
from tests.support import families, models, parity, vision
from tests.support.backend import NO_COORDINATOR, backend_of, unclipped, uneven_samples, unmasked_batch_of
from tests.support.local_rank import in_process
from tests.support.lone_replica import lone_replica

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
EXPERTS = "model.language_model.layers.0.mlp.experts.down_proj"
DRAFT = "mtp.layers.0.up_proj.weight"


def tensors_in(folder):
    return {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}


def store(folder, tensors):
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, Path(folder, "model.safetensors"), {"format": "pt"})


def change_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def save_mixed(kind, folder, in_float32):
    """In bfloat16, but for the tensors whose names end with `in_float32`."""
    families.save_odd(kind, folder)
    tensors = {}
    for name, tensor in tensors_in(folder).items():
        tensors[name] = 7 + 0.2 * torch.rand(tensor.shape) if name.endswith(in_float32) else tensor.bfloat16()
    store(folder, tensors)
    return str(folder)


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    return save_mixed("glm4_moe", tmp_path_factory.mktemp("biased"), "correction_bias")


@pytest.fixture(scope="module")
def transposed(tmp_path_factory):
    """Qwen3-VL-MoE, whose published checkpoints have the experts as [experts, in, out]."""
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = {"rope_parameters": rope, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    folder = tmp_path_factory.mktemp("transposed")
    vision.save_tiny_qwen("qwen3_vl_moe", folder, text, {"deepstack_visual_indexes": [0]})
    tensors = vision.load(folder).state_dict()
    store(folder, {name: tensor.mT if ".experts." in name else tensor for name, tensor in tensors.items()})
    return str(folder)


async def saved_and_exported(backend, folder, learning_rate=0.0):
    """Takes a step. Returns the folders of the run's model and of an export."""
    await backend.forward_backward(unmasked_batch_of(uneven_samples((5, 9))), unclipped())
    await backend.optim_step(learning_rate)
    await backend.save_model(folder / "saved")
    await (await backend.save(folder / "checkpoint", {}))
    export(Checkpoint.read(folder / "checkpoint"), folder / "exported", "auto", adapter=False)
    return folder / "saved", folder / "exported"


def snapshot_of(backend, folder, dtype):
    """The tensors that a replica of `folder` would be sent."""
    layout = ServedModel.read(folder, ReplicaConfig(dtype=dtype)).layout
    reader = TensorReader({spec.name: spec.shape for spec in layout.specs})
    shards = reader.read_shards(backend.worker().model.model, layout.float_dtype, [0])
    return {shard.name: shard.values.to(layout.specs[layout.index[shard.name]].dtype) for shard in shards}


@pytest.mark.parametrize(
    ("kind", "in_float32", "lora_rank"),
    [("glm4_moe", "correction_bias", 0), ("minimax_m2", "correction_bias", 0), ("qwen3_next", "A_log", 4)],
)
async def test_float32_tensors_among_bfloat16_ones_keep_every_bit(tmp_path, kind, in_float32, lora_rank):
    base = save_mixed(kind, tmp_path / "base", in_float32)
    expected = tensors_in(base)
    precise = {name: tensor for name, tensor in expected.items() if name.endswith(in_float32)}
    async with backend_of(base, dtype="bfloat16", lora={"rank": lora_rank}, packing=False) as backend:
        # Newer transformers runs GLM's router in float32, so that is how it is served.
        torch.testing.assert_close(snapshot_of(backend, base, "bfloat16"), expected, atol=0, rtol=0, check_dtype=False)
        for folder in await saved_and_exported(backend, tmp_path, learning_rate=1e-2):
            found = tensors_in(folder)
            assert found.keys() == expected.keys()
            assert precise
            assert_same({name: found[name] for name in precise}, precise)


async def test_the_embedded_engine_routes_by_the_unrounded_bias(tmp_path):
    """MiniMax's class does not list its bias. In bfloat16 these values would all be equal.

    Over 150 seeds, the largest gap of a response is at most 0.032, and with a rounded bias at least 0.52.
    """
    base = save_mixed("minimax_m2", tmp_path, "correction_bias")
    tensors = tensors_in(base)
    for name in filter(lambda name: name.endswith("correction_bias"), tensors):
        tensors[name] = 4096 + torch.tensor([0.0, 2.0, 4.0, 6.0])
    store(base, tensors)
    plain = models.load(base)
    async with lone_replica(base, ReplicaConfig(engine="transformers", dtype="bfloat16")) as replica:
        first = await replica.generate([5, 6, 7], max_tokens=24, seed=0)
        await replica.update(plain)
        second = await replica.generate([5, 6, 7], max_tokens=24, seed=1)
    for response in (first, second):
        parity.assert_parity(response, {0: plain, 1: plain}, tolerance=0.1)


async def test_the_check_stops_a_trainer_that_rounds_a_bias(biased):
    load = functools.partial(load_sharded, keep_precise=lambda model, names: model.bfloat16() and [])
    with pytest.raises(WorkerFailure, match=f"'{BIAS}' is float32 there, and was rounded to bfloat16"):
        async with backend_of(biased, in_process(NO_COORDINATOR, load=load), dtype="bfloat16"):
            pass


async def test_experts_that_are_stored_transposed_are_sent_and_saved_so(transposed, tmp_path):
    expected = tensors_in(transposed)
    assert expected[EXPERTS].shape == (4, 48, 64)
    async with backend_of(transposed, packing=False) as backend:
        assert_same(snapshot_of(backend, transposed, "float32"), expected)
        for folder in await saved_and_exported(backend, tmp_path):
            assert_same(tensors_in(folder), expected)


async def test_the_check_stops_a_trainer_that_ignores_the_stored_layout(transposed):
    load = functools.partial(load_sharded, saved_names=lambda config, stored: SavedNames(config))
    with pytest.raises(
        WorkerFailure, match=rf"'{EXPERTS}' has shape \[4, 48, 64\] there, and would have \[4, 64, 48\]"
    ):
        async with backend_of(transposed, in_process(NO_COORDINATOR, load=load)):
            pass


async def test_the_check_stops_a_trainer_that_would_save_values_in_another_order(llama):
    class Mirrored(SavedNames):
        def convert(self, tensors):
            converted = super().convert(tensors)
            return {name: tensor.flip(0) if "k_proj" in name else tensor for name, tensor in converted.items()}

    load = functools.partial(load_sharded, saved_names=Mirrored)
    with pytest.raises(WorkerFailure, match=r"k_proj\.weight' has other values there, or has them in another order"):
        async with backend_of(llama, in_process(NO_COORDINATOR, load=load)):
            pass


async def test_a_head_that_the_config_ties_and_the_files_do_not_is_refused(tmp_path):
    base = models.save_tiny("qwen3", tmp_path)
    change_config(base, tie_word_embeddings=True)
    with pytest.raises(WorkerFailure, match=r"'lm_head\.weight' differs from .* set tie_word_embeddings to false"):
        async with backend_of(base):
            pass


def save_without_prefix(folder):
    families.save_odd("gpt2", folder)
    store(folder, {name.removeprefix("transformer."): tensor for name, tensor in tensors_in(folder).items()})


def save_with_stacked_experts(folder):
    models.save_tiny("qwen3_moe", folder)
    store(folder, models.load(folder).state_dict())


@pytest.mark.parametrize("save", [save_without_prefix, save_with_stacked_experts])
async def test_other_names_than_save_pretrained_writes_are_kept(tmp_path, save):
    save(tmp_path / "base")
    expected = tensors_in(tmp_path / "base")
    async with backend_of(tmp_path / "base", packing=False) as backend:
        assert_same(snapshot_of(backend, str(tmp_path / "base"), "float32"), expected)
        for folder in await saved_and_exported(backend, tmp_path):
            assert_same(tensors_in(folder), expected)


async def test_unloaded_tensors_and_other_files_are_carried_over_but_no_stale_weights(tmp_path):
    base = Path(models.save_tiny("llama", tmp_path / "base"))
    expected = tensors_in(base)
    save_file({f"old.{name}": tensor for name, tensor in expected.items()}, base / "consolidated.safetensors")
    expected["lm_head.weight"] = expected["model.embed_tokens.weight"].clone()  # It is tied, and stored all the same.
    expected[DRAFT] = torch.randn(8, 8).bfloat16()
    store(base, expected)
    carried = ["LICENSE", "notes/use.md", "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    for name in ("LICENSE", "notes/use.md", "pytorch_model.bin", "original/model.pth", "original/params.json"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(name)
    async with backend_of(base, packing=False) as backend:
        for folder in await saved_and_exported(backend, tmp_path):
            assert_same(tensors_in(folder), expected)
            for name in carried:
                assert (folder / name).read_bytes() == (base / name).read_bytes()
            left_behind = {path.name for path in base.iterdir()} - {path.name for path in folder.iterdir()}
            assert left_behind == {"consolidated.safetensors", "pytorch_model.bin", "original"}


async def test_an_fp8_base_is_saved_dequantized_under_a_config_that_says_so(tmp_path):
    base = models.save_tiny("qwen3", tmp_path / "base")
    expected = tensors_in(base) | {DRAFT: torch.randn(64, 32)}
    stored = dict(expected)
    for name in filter(lambda name: name.endswith("_proj.weight"), expected):
        stored[name] = (100 * expected[name]).to(torch.float8_e4m3fn)
        scales = torch.rand(expected[name].shape[0] // 32, expected[name].shape[1] // 32) / 50
        stored[f"{name}_scale_inv"] = scales
        expected[name] = stored[name].float() * torch.kron(scales, torch.ones(32, 32))
    store(base, stored)
    change_config(base, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    async with backend_of(base, packing=False) as backend:
        for folder in await saved_and_exported(backend, tmp_path):
            torch.testing.assert_close(tensors_in(folder), expected)
            assert "quantization_config" not in (folder / "config.json").read_text()


def test_a_quantization_that_cannot_be_undone_is_refused(tmp_path):
    base = models.save_tiny("qwen3", tmp_path)
    change_config(base, quantization_config={"quant_method": "awq", "bits": 4})
    with pytest.raises(ValueError, match="quantized with awq, which cannot be trained; set model to"):
        pretrained.load_model(ModelSource(base), dequantize=True)


async def test_a_merged_adapter_loses_nothing_unless_a_dtype_is_asked_for(tmp_path):
    base = save_mixed("qwen2", tmp_path / "base", "nothing")
    before = tensors_in(base)
    lora = {"rank": 4, "targets": ["v_proj"]}
    async with backend_of(base, dtype="bfloat16", lora=lora, packing=False) as backend:
        folders = await saved_and_exported(backend, tmp_path, learning_rate=1e-5)
        adapter = TensorReader().read_adapter(backend.worker().model.model)
        layer = "model.layers.0.self_attn.v_proj"
        change = adapter[f"{layer}.lora_B.weight"].full_tensor() @ adapter[f"{layer}.lora_A.weight"].full_tensor()
    for folder in folders:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        kept = loaded[f"{layer}.weight"] - before[f"{layer}.weight"].float()
        assert (kept - change).norm() < 0.01 * change.norm()
        untrained = {name: tensor for name, tensor in tensors_in(folder).items() if "v_proj.weight" not in name}
        assert_same(untrained, {name: before[name] for name in untrained})
    remark = export(Checkpoint.read(tmp_path / "checkpoint"), tmp_path / "rounded", "bfloat16", adapter=False)
    assert "rounding to bfloat16 loses" in remark
    assert tensors_in(tmp_path / "rounded")[f"{layer}.weight"].dtype == torch.bfloat16
