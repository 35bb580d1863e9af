"""The estimated times of generation and training, against counts that were made in other ways."""

import pytest

from baton.model import pretrained
from baton.types import GB, ModelSource
from baton_launcher.planning.costs import CardRates, ServingCosts, TrainingCosts
from baton_rollout.config import ReplicaConfig
from baton_rollout.memory import Card, ReplicaMemory, ServedSizes
from baton_trainer.backend.sizes import ModelSize
from tests.support import real_sizes

H100 = CardRates.of(Card(80 * GB, "NVIDIA H100 80GB HBM3"))


def config_of(name, folder):
    return pretrained.load_config(ModelSource(real_sizes.save_config(name, folder)))


def serving(name, folder, tensor_parallel=1):
    config = config_of(name, folder)
    memory = ReplicaMemory.of(ServedSizes.of(config), ReplicaConfig(tensor_parallel_size=tensor_parallel))
    return ServingCosts(ModelSize.of(config), memory, tensor_parallel, H100)


@pytest.mark.parametrize(
    ("name", "ranks", "expert_parallel", "recomputed", "counted"),
    [
        ("Qwen/Qwen3-8B", 8, 1, 15 / 36, 2.41),
        ("Qwen/Qwen3-30B-A3B", 16, 8, 47 / 48, 2.51),
        ("openai/gpt-oss-20b", 8, 1, 17 / 24, 1.43),
        ("Qwen/Qwen3.5-9B", 8, 1, 17 / 32, 2.01),
    ],
)
def test_training_takes_what_the_mfu_benchmark_counts(name, ranks, expert_parallel, recomputed, counted, tmp_path):
    size = ModelSize.of(config_of(name, tmp_path))
    costs = TrainingCosts(size, ranks, H100, recomputed, expert_parallel=expert_parallel)
    assert costs.training_seconds(ranks * 16_384, 16_384) == pytest.approx(counted, rel=0.15)


def test_a_decode_step_reads_the_weights_and_the_cache(tmp_path):
    costs = serving("Qwen/Qwen3-8B", tmp_path)
    assert 15.1e9 / H100.memory_bytes < costs.decode_seconds(1, 100) < 0.008
    cache_bytes = 300_000 * 36 * 2 * 1024 * 2
    slower = costs.decode_seconds(64, 300_064) - costs.decode_seconds(64, 64)
    assert slower == pytest.approx(cache_bytes / H100.memory_bytes)


def test_a_hybrid_slows_less_with_its_context(tmp_path):
    hybrid = serving("Qwen/Qwen3.5-9B", tmp_path)
    dense = serving("Qwen/Qwen3-8B", tmp_path)
    assert hybrid.decode_seconds(64, 64) > dense.decode_seconds(64, 64)
    assert hybrid.decode_seconds(64, 500_000) < dense.decode_seconds(64, 500_000) / 2


def test_a_mixture_reads_only_the_experts_that_are_chosen(tmp_path):
    costs = serving("Qwen/Qwen3-30B-A3B", tmp_path)
    all_weights = 60e9 / H100.memory_bytes
    assert costs.decode_seconds(1, 1) < all_weights / 4
    assert costs.decode_seconds(128, 128) > all_weights


def test_tensor_parallelism_is_faster_but_not_in_proportion(tmp_path):
    one = serving("Qwen/Qwen3-8B", tmp_path)
    two = serving("Qwen/Qwen3-8B", tmp_path, tensor_parallel=2)
    assert 1.5 < one.decode_seconds(64, 300_000) / two.decode_seconds(64, 300_000) < 2
    assert 1.5 < one.prefill_seconds(4000) / two.prefill_seconds(4000) < 2


def test_a_prefill_in_two_parts_takes_as_long_as_in_one(tmp_path):
    costs = serving("openai/gpt-oss-20b", tmp_path)
    in_parts = costs.prefill_seconds(6000) + costs.prefill_seconds(2000, cached=6000)
    assert in_parts == pytest.approx(costs.prefill_seconds(8000), rel=1e-3)


def test_a_card_that_is_not_listed_is_judged_by_its_size():
    assert CardRates.of(Card(80 * GB)) == H100
    assert CardRates.of(Card(24 * GB, "NVIDIA L4")) == CardRates.of(Card(24 * GB, "NVIDIA GeForce RTX 4090"))
