"""`model` may be a peft adapter's folder."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch

from baton.model import pretrained
from baton.types import ModelSource
from baton_rollout.config import ReplicaConfig
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.starting_adapter import require_continuable
from baton_trainer.config import LoraConfig
from baton_trainer.run.export import export
from tests.support import models, parity
from tests.support.adapted_engines import DTYPE, TOLERANCE
from tests.support.backend import TEMPERATURE, backend_of, plain_log_probs, unclipped, uneven_samples, unmasked_batch_of
from tests.support.checks import PROMPT
from tests.support.lone_replica import lone_replica

BATCH = unmasked_batch_of(uneven_samples((5, 9)))


def save_adapter(base, folder, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **settings)
    peft.get_peft_model(models.load(base), config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def tuned(llama, tmp_path_factory):
    """It has no tokenizer, and each kind of layer has its own rank and scale."""
    unusual = {"use_rslora": True, "lora_alpha": 2, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 1}}
    return save_adapter(llama, tmp_path_factory.mktemp("tuned"), **unusual)


def with_adapter(base, folder):
    return peft.PeftModel.from_pretrained(models.load(base), folder).eval()


def assert_scores_like(model, base, scores):
    np.testing.assert_allclose(scores, plain_log_probs(model, base, BATCH), atol=1e-4)


@pytest.mark.parametrize("rank", [0, 4])
async def test_a_run_starts_from_the_adapter_and_keeps_it_as_its_reference(llama, tuned, tmp_path, rank):
    start = with_adapter(llama, tuned)
    async with backend_of(tuned, spec={"needs_reference": True}, lora={"rank": rank}) as backend:
        before = await backend.forward(BATCH, temperature=TEMPERATURE)
        await backend.forward_backward(BATCH, unclipped())
        await backend.optim_step(1e-2)
        after = await backend.forward(BATCH, temperature=TEMPERATURE)
        reference = await backend.forward(BATCH, "reference", TEMPERATURE)
        await backend.save_model(tmp_path / "saved")
        await (await backend.save(tmp_path / "checkpoint", {}))
    assert_scores_like(start, llama, before)
    assert_scores_like(start, llama, reference)
    assert abs(after - before).max() > 0.01
    checkpoint = Checkpoint.read(tmp_path / "checkpoint")
    export(checkpoint, tmp_path / "exported", "auto", adapter=False)
    for folder in (tmp_path / "saved", tmp_path / "exported"):
        assert not ModelSource(str(folder)).is_adapter
        assert_scores_like(models.load(folder), str(folder), after)
    if rank:
        export(checkpoint, tmp_path / "adapter", "auto", adapter=True)
        assert_scores_like(pretrained.load_model(str(tmp_path / "adapter")), llama, after)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])])
async def test_a_replica_serves_the_adapter_until_an_update_replaces_it(llama, tuned, engine):
    async with lone_replica(tuned, ReplicaConfig(engine=engine, dtype=DTYPE)) as replica:
        response = await replica.generate(PROMPT, max_tokens=8)
        parity.assert_parity(response, {0: with_adapter(llama, tuned)}, tolerance=TOLERANCE)
        parity.assert_no_parity(response, models.load(llama), TOLERANCE)
        await replica.update(models.load(llama))
        parity.assert_parity(await replica.generate(PROMPT, max_tokens=8), {1: models.load(llama)}, tolerance=TOLERANCE)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"rank": 8}, "trainer.lora.rank: .* that adapter's rank, 4"),
        ({"rank": 4, "alpha": 8}, "trainer.lora.alpha: .* whose alpha is 2"),
        ({"rank": 4, "targets": ["k_proj"]}, "trainer.lora.targets: .* adapts q_proj, v_proj"),
    ],
)
def test_lora_settings_that_describe_another_adapter_are_refused(tuned, lora, message):
    with pytest.raises(ValueError, match=message):
        require_continuable(ModelSource(tuned), LoraConfig(**lora))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"use_dora": True}, "sets use_dora"), ({"modules_to_save": ["norm"]}, r"has tensor '.*norm\.weight'")],
)
def test_an_adapter_that_is_more_than_plain_lora_is_refused(llama, tmp_path, settings, message):
    with pytest.raises(ValueError, match=f"its adapter {message}, .* merge_and_unload"):
        require_continuable(ModelSource(save_adapter(llama, tmp_path, **settings)), LoraConfig())


def test_an_adapter_whose_base_is_gone_names_the_entry_to_correct(tuned, tmp_path):
    settings_file = shutil.copytree(tuned, tmp_path / "moved") / "adapter_config.json"
    settings = json.loads(settings_file.read_text()) | {"base_model_name_or_path": str(tmp_path / "gone")}
    settings_file.write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="correct base_model_name_or_path"):
        pretrained.load_config(str(settings_file.parent))
