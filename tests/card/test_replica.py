"""What only vLLM's GPU worker shows. The engine contract and the families run on the card from `tests/rollout`."""

import importlib.metadata
from pathlib import Path

import peft
import pytest
import torch

from baton import FleetClient, WeightPublisher
from baton_rollout.config import ReplicaConfig
from tests.support import checks, models, parity
from tests.support.lone_replica import lone_replica
from tests.support.services import Fleet

pytestmark = [pytest.mark.card, pytest.mark.vllm]
PINS = Path(__file__).parents[2] / "requirements/constraints.txt"
PROMPT = [0, *range(50, 70)]
FLOAT16_TOLERANCE = 0.03


@pytest.mark.parametrize("package", ["vllm", "torch", "transformers"])
def test_the_card_runs_the_images_versions(package):
    assert f"{package}=={importlib.metadata.version(package)}" in PINS.read_text().splitlines()


async def test_a_sleep_that_discards_the_weights_is_noticed_unless_a_load_follows(qwen3):
    """This also shows that the card runs what a GPU does: the scheduler is a step ahead of the worker."""
    async with lone_replica(qwen3, ReplicaConfig(engine="vllm", dtype="float32", sleep_mode=True)) as lone:
        assert lone.engine._llm.vllm_config.scheduler_config.async_scheduling
        await lone.engine.sleep()
        await lone.engine.wake(None)
        parity.assert_parity(await lone.generate(PROMPT, max_tokens=4), {0: models.load(qwen3)})
        await lone.update(models.perturbed(models.load(qwen3), 1))
        await lone.engine.sleep()
        with pytest.raises(Exception, match=r"the sleep lost .*model\.layers\.0\.mlp\.down_proj\.weight"):
            await lone.engine.wake(None)


def _adapted(folder, seed):
    torch.manual_seed(seed)
    model = peft.get_peft_model(models.load(folder), peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            parameter.data.normal_(0, 0.05)
    return model.eval()


@pytest.mark.slow
def test_adapters_and_whole_models_take_turns_with_sleeps_between(qwen3, tmp_path):
    base = models.load(qwen3)
    flags = ["--dtype=float16", "--lora-rank=8", "--sleep-mode"]  # CUDA's LoRA kernels take no float32.
    with (
        Fleet(tmp_path, qwen3, "vllm", {"BATON_HEARTBEAT_SECONDS": "30"}).with_replicas(1, *flags) as fleet,
        WeightPublisher(fleet.address) as publisher,
    ):
        replica = fleet.replicas["r0"]
        control = FleetClient(fleet.address)

        def gap_to(model):
            return max(parity.gaps(checks.generate(replica), lambda _: model))

        whole_bytes = sum(parameter.numel() * 2 for parameter in base.parameters())
        for model in (_adapted(qwen3, 1), models.perturbed(base, 2), _adapted(qwen3, 3)):
            report = publisher.update_weights(model)
            assert (report.bytes_sent < whole_bytes / 2) == isinstance(model, peft.PeftModel)
            assert gap_to(model) < FLOAT16_TOLERANCE < gap_to(base) / 3
            control.sleep()
            control.wake()
            assert gap_to(model) < FLOAT16_TOLERANCE
        control.sleep()
        newest = _adapted(qwen3, 4)
        publisher.update_weights(newest)
        control.wake()
        assert gap_to(newest) < FLOAT16_TOLERANCE
        assert "restarting the engine" not in replica.log


@pytest.mark.long
async def test_two_workers_take_an_update_and_a_sleep(qwen3_moe):
    config = ReplicaConfig(engine="vllm", dtype="float32", sleep_mode=True, tensor_parallel_size=2)
    newer = models.perturbed(models.load(qwen3_moe), 1)
    async with lone_replica(qwen3_moe, config) as lone:
        await lone.update(newer)
        await lone.sleep_and_wake()
        parity.assert_parity(await lone.generate(PROMPT, max_tokens=8), {1: newer})
