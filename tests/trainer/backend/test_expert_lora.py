"""LoRA on a mixture's experts: the trainer, its exports, the embedded engine and peft compute one function."""

import json
from unittest import mock

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from baton import BatonError
from baton.model import expert_lora, pretrained
from baton.types import ModelSource
from baton.weights.capturing.sources import TensorReader
from baton_rollout.config import ReplicaConfig
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.lora import targets_for
from baton_trainer.backend.sizes import ModelSize
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.starting_adapter import require_continuable
from baton_trainer.config import LoraConfig, TrainerConfig, TrainingConfig
from baton_trainer.run.export import export
from baton_trainer.run.resumed_defaults import keep_adapted_layers
from tests.support import backend as support
from tests.support import families, models, parity, vision
from tests.support.adapters import MIXTURES, with_adapted_experts
from tests.support.backend import TEMPERATURE, backend_of, unclipped
from tests.support.checks import PROMPT
from tests.support.lone_replica import lone_replica
from tests.support.published import PUBLISHED, tensors_in

BATCH = support.batch_of(support.uneven_samples((5, 9)))
EMBEDDED = ReplicaConfig(engine="transformers", dtype="float32")
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def assert_scores_like(model, folder, scores):
    np.testing.assert_allclose(scores, support.plain_log_probs(model, folder, BATCH), atol=1e-4)


async def save_checkpoint(backend, folder):
    await (await backend.save(folder, {}))
    return Checkpoint.read(folder)


@pytest.mark.parametrize("kind", MIXTURES)
async def test_the_trainer_its_exports_and_a_replica_agree_with_peft(kind, tmp_path):
    folder = MIXTURES[kind](tmp_path / "base")
    base = families.load(folder)
    settings = {"spec": {"needs_reference": True}, "lora": {"rank": 3}, "gradient_checkpointing": True}
    async with backend_of(folder, **settings) as backend, lone_replica(folder, EMBEDDED) as replica:
        in_peft, _ = support.shake_new_weights(backend.worker(), base)
        assert list(support.expert_factors(in_peft))
        assert_scores_like(base, folder, await backend.forward(BATCH, "reference", TEMPERATURE))
        await support.check_against_plain(backend, folder, BATCH, in_peft)
        scores = await backend.forward(BATCH, temperature=TEMPERATURE)
        await backend.save_model(tmp_path / "saved")
        checkpoint = await save_checkpoint(backend, tmp_path / "checkpoint")
        await replica.adapt(backend.worker().model.model)
        response = await replica.generate(PROMPT, max_tokens=6)
        assert vision.text_gap(response, in_peft) < parity.TOLERANCE
        trained = sum(weight.numel() for weight in backend.worker().model.parameters() if weight.requires_grad)
    layers = LoraConfig(rank=3, targets=checkpoint.lora_targets())
    assert ModelSize.of(base.config).adapter(layers) == trained
    export(checkpoint, tmp_path / "merged", "auto", adapter=False)
    export(checkpoint, tmp_path / "adapter", "auto", adapter=True)
    for merged in (tmp_path / "saved", tmp_path / "merged"):
        assert tensors_in(merged).keys() == tensors_in(folder).keys()
        assert_scores_like(families.load(merged), folder, scores)
    assert_scores_like(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), folder, scores)
    assert_scores_like(pretrained.load_model(str(tmp_path / "adapter"), torch.float32), folder, scores)


async def test_peft_loads_an_export_with_many_layers_that_are_named_like_the_experts_matrices(tmp_path):
    """From 20 layers on, peft shortens their names, and it takes a bare `down_proj` to mean the experts too."""
    folder = models.save_tiny("qwen3_moe", tmp_path / "base", num_hidden_layers=5, mlp_only_layers=[0, 1])
    async with backend_of(folder, lora={"rank": 2}) as backend:
        support.shake_new_weights(backend.worker(), models.load(folder))
        scores = await backend.forward(BATCH, temperature=TEMPERATURE)
        checkpoint = await save_checkpoint(backend, tmp_path / "checkpoint")
    export(checkpoint, tmp_path / "adapter", "auto", adapter=True)
    assert_scores_like(peft.PeftModel.from_pretrained(models.load(folder), tmp_path / "adapter"), folder, scores)


@pytest.mark.parametrize(
    ("kind", "rank", "settings"),
    [
        ("apart", 0, {}),
        ("transposed, interleaved, with biases", 0, {}),
        ("apart", 4, {"rank_pattern": {"gate_up_proj": 4}, "alpha_pattern": {"down_proj": 2}, "use_rslora": True}),
        ("transposed, interleaved, with biases", 3, {"matrices": ["gate_up_proj"], "linear": []}),
    ],
)
async def test_a_run_starts_from_pefts_adapter_on_experts(kind, rank, settings, tmp_path):
    folder = MIXTURES[kind](tmp_path / "base")
    start = with_adapted_experts(families.load(folder), 0, **settings)
    start.save_pretrained(tmp_path / "start")
    require_continuable(ModelSource(str(tmp_path / "start")), LoraConfig(rank=rank))
    async with backend_of(tmp_path / "start", lora={"rank": rank}) as backend:
        assert_scores_like(start, folder, await backend.forward(BATCH, temperature=TEMPERATURE))
        if not rank:
            return
        await backend.forward_backward(BATCH, unclipped())
        await backend.optim_step(1e-2)
        scores = await backend.forward(BATCH, temperature=TEMPERATURE)
        checkpoint = await save_checkpoint(backend, tmp_path / "checkpoint")
    export(checkpoint, tmp_path / "adapter", "auto", adapter=True)
    assert_scores_like(peft.PeftModel.from_pretrained(families.load(folder), tmp_path / "adapter"), folder, scores)
    before = safetensors.torch.load_file(tmp_path / "start/adapter_model.safetensors")
    after = safetensors.torch.load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert after.keys() == before.keys()
    assert not any(after[name].equal(before[name]) for name in before)


async def test_a_replica_serves_pefts_adapters_on_experts_through_sleep_and_updates(qwen3_moe, tmp_path):
    base = models.load(qwen3_moe)
    first = with_adapted_experts(base, 0)
    first.save_pretrained(tmp_path)
    second = with_adapted_experts(base, 1, matrices=["down_proj"], linear=[])
    async with lone_replica(str(tmp_path), EMBEDDED) as lone:
        async with lone.asleep():
            pass
        parity.assert_parity(await lone.generate(PROMPT, max_tokens=6), {0: first})
        await lone.adapt(second)
        response = await lone.generate(PROMPT, max_tokens=6)
        parity.assert_parity(response, {1: second})
        parity.assert_no_parity(response, base)
        await lone.update(first)  # Merged.
        parity.assert_parity(await lone.generate(PROMPT, max_tokens=6), {2: first})
        other = with_adapted_experts(models.tiny_model("qwen3_moe", num_experts=2), 0)
        with pytest.raises(BatonError, match=r"adapter of .*experts\.gate_up_proj' does not fit"):
            await lone.adapt(other)


def test_an_adapter_for_other_experts_is_refused(qwen3_moe, tmp_path):
    with_adapted_experts(models.tiny_model("qwen3_moe", moe_intermediate_size=32), 0).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": qwen3_moe}))
    with pytest.raises(ValueError, match=r"the adapter of .*experts.* does not fit the base model"):
        require_continuable(ModelSource(str(tmp_path)), LoraConfig())


class Operations(TorchDispatchMode):
    """Counts the matrix products, and notes the shapes of the new tensors that any operation makes."""

    def __init__(self):
        super().__init__()
        self.products = 0
        self.shapes = set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        self.products += operation.overloadpacket.__name__.endswith("mm")
        if isinstance(result, torch.Tensor) and not operation.is_view:
            self.shapes.add(tuple(sorted(result.shape)))
        return result


async def test_more_experts_take_no_more_products_and_no_stack_is_copied(tmp_path):
    products = []
    for experts in (4, 32):
        folder = models.save_tiny("qwen3_moe", tmp_path / str(experts), num_experts=experts, moe_intermediate_size=48)
        async with backend_of(folder, lora={"rank": 3}) as backend:
            await backend.forward_backward(BATCH, unclipped())  # FSDP makes its buffers in the first pass.
            with Operations() as operations:
                backend.worker().forward_backward([BATCH], True, unclipped())
        products.append(operations.products)
        assert (experts, 64, 96) not in operations.shapes
        assert (experts, 48, 64) not in operations.shapes
    assert products[0] == products[1] > 0


def test_a_card_without_grouped_products_computes_the_same():
    rows = torch.randn(10, 16)
    matrices = torch.randn(4, 16, 8)
    ends = torch.tensor([3, 3, 10, 10], dtype=torch.int32)
    with mock.patch.object(expert_lora, "can_group", return_value=False):
        one_by_one = expert_lora.grouped_product(rows, matrices, ends)
    torch.testing.assert_close(one_by_one, expert_lora.grouped_product(rows, matrices, ends))


async def test_only_the_adapted_tensors_of_an_export_are_float32(qwen3_moe):
    async with backend_of(qwen3_moe, lora={"rank": 2, "targets": ["v_proj", "experts"]}) as backend:
        adapted = TensorReader().adapted_names(backend.worker().model.model)
    assert adapted == {name for name in tensors_in(qwen3_moe) if ".experts." in name or ".v_proj." in name}


def test_the_default_is_every_layer_that_vllm_can_adapt(qwen3_moe, tmp_path):
    assert targets_for(ModelSource(qwen3_moe), LoraConfig(rank=2)) == [*ATTENTION, "experts"]
    latent = targets_for(ModelSource(PUBLISHED["deepseek_v3"](tmp_path)), LoraConfig(rank=2))
    assert {"kv_a_proj_with_mqa", "q_b_proj", "experts"} < set(latent)
    assert "kv_b_proj" not in latent


def test_experts_are_refused_as_a_target_of_a_dense_model(llama):
    with pytest.raises(ValueError, match=r"trainer\.lora\.targets: the model has no 'experts'; it has q_proj"):
        targets_for(ModelSource(llama), LoraConfig(rank=2, targets=["experts"]))


@pytest.mark.parametrize("format_version", [pytest.param(1, marks=pytest.mark.long), 2, 3])
async def test_a_checkpoint_keeps_layers_that_are_not_the_default(format_version, tmp_path):
    """Formats 1 and 2 took every linear layer and no experts, and recorded only that the key was unset."""
    folder = PUBLISHED["deepseek_v3"](tmp_path / "base")
    default = targets_for(ModelSource(folder), LoraConfig(rank=2))
    linear = {*default, "kv_b_proj"} - {"experts"}
    async with backend_of(folder, lora={"rank": 2, "targets": sorted(linear)}) as backend:
        support.shake_new_weights(backend.worker(), families.load(folder))
        scores = await backend.forward(BATCH, temperature=TEMPERATURE)
        checkpoint = await save_checkpoint(backend, tmp_path / "checkpoint")
    if format_version < 3:
        path = checkpoint.folder / "checkpoint.json"
        index = json.loads(path.read_text())
        keys = ["models", "freeze_vision", "notes", *(["dtype", "files"] if format_version == 2 else [])]
        unset = {"format_version": format_version, "lora": {"rank": 2, "alpha": None, "targets": None}}
        path.write_text(json.dumps({key: index[key] for key in keys} | unset))
        checkpoint = Checkpoint.read(checkpoint.folder)
    assert set(checkpoint.lora_targets()) == linear

    with pytest.raises(ValueError, match=r"adapter on other layers .* set trainer\.lora\.targets to \[.*kv_b_proj"):
        checkpoint.require_compatible(BackendSpec(folder, TrainerConfig(lora={"rank": 2})))
    config = TrainingConfig(model=folder, run_dir=tmp_path, trainer={"lora": {"rank": 2}})
    keep_adapted_layers(config, checkpoint)
    checkpoint.require_compatible(BackendSpec(folder, config.trainer))
    export(checkpoint, tmp_path / "adapter", "auto", adapter=True)
    assert_scores_like(peft.PeftModel.from_pretrained(families.load(folder), tmp_path / "adapter"), folder, scores)
