"""Packed attention, a training step and offload, on the trainer's real rank."""

import gc
from unittest import mock

import numpy as np
import pytest
import torch

from baton import Sample
from baton_trainer.backend import attention
from baton_trainer.backend.memory import ModelSize, Samples, rank_memory
from tests.support import backend, models

TINY = {
    "dense": ("qwen3", {}),
    "sliding window": ("qwen3", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
    "experts": ("qwen3_moe", {"num_experts_per_tok": 4}),  # All are used, so rounding cannot change the routing.
}


def scored(batch, column):
    return column[batch.columns["loss_mask"]]


def local_gradients(rank):
    found = {name: each.grad.to_local().cpu() for name, each in rank.model.named_parameters()}
    rank.model.zero_grad()
    return found


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "plain"])
@pytest.mark.parametrize("name", TINY)
def test_each_path_has_the_log_probs_and_gradient_of_float32_on_the_cpu(name, packed, device, rank_of, tmp_path):
    folder = models.save_tiny(TINY[name][0], tmp_path, **TINY[name][1])
    rank, model = rank_of(folder, gradient_checkpointing=True), models.load(folder)
    batch = backend.batch_of([*backend.grouped_samples(), *backend.conversation(), *backend.uneven_samples()])
    assert rank.capabilities(images=False).obstacle is None
    with mock.patch.object(attention, "varlen_attn", wraps=attention.varlen_attn) as flash_attention:
        log_probs = rank.forward([batch], packed, backend.TEMPERATURE, False)
    assert flash_attention.called == (packed and device.is_gpu and torch.cuda.get_device_capability() >= (8, 0))
    assert np.abs(scored(batch, log_probs - backend.plain_log_probs(model, folder, batch))).mean() < device.gap

    rank.forward_backward([batch], packed, backend.unclipped())
    found, expected = local_gradients(rank), backend.plain_gradients(model, folder, batch)
    found, expected = (torch.cat([each[name].flatten() for name in sorted(expected)]) for each in (found, expected))
    assert (found - expected).norm() < device.gradient_error * expected.norm()


def rewarded(rank, tokens):
    """One group of eight whose every token has a positive advantage, and its log-probabilities before any step."""
    chance, length = np.random.default_rng(0), tokens // 9
    prompt, *responses = chance.integers(3, 250, (9, length)).tolist()
    batch = backend.batch_of([Sample(prompt, each) for each in responses])
    before = rank.forward([batch], True, backend.TEMPERATURE, False)
    return batch.with_columns(log_probs=before, advantages=np.ones_like(before)), before


def step(rank, batch):
    metrics = rank.forward_backward([batch], True, backend.unclipped())
    assert np.isfinite(rank.optim_step(1e-5, apply=True))
    return metrics


@pytest.mark.parametrize("cpu_offload", [False, True])
def test_steps_raise_what_is_rewarded(cpu_offload, device, rank_of, timed_model, rate):
    rank = rank_of(timed_model, gradient_checkpointing=True, cpu_offload=cpu_offload)
    batch, before = rewarded(rank, device.tokens)
    tokens = step(rank, batch)["tokens/computed"]
    with rate(f"training{' with cpu_offload' * cpu_offload}", 3 * tokens, "tokens a second"):
        for _ in range(3):
            step(rank, batch)
    assert scored(batch, rank.forward([batch], True, backend.TEMPERATURE, False) - before).mean() > 1e-3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only CUDA's allocator keeps a peak")
def test_the_estimate_is_within_15_percent_of_the_allocators_peak(device, rank_of, timed_model):
    gc.collect()
    others = torch.cuda.memory_allocated()
    rank = rank_of(timed_model, gradient_checkpointing=True, micro_batch_tokens=device.tokens)
    batch, _ = rewarded(rank, device.tokens)
    step(rank, batch)
    torch.cuda.reset_peak_memory_stats()
    rank.forward_backward([batch, batch], True, backend.unclipped())
    samples = Samples(device.tokens // 9, device.tokens // 9, group_size=8, groups=1)
    estimate = rank_memory(ModelSize.of(rank.model.model.config), "policy", rank._spec, samples, itemsize=2)
    assert estimate.state + estimate.working == pytest.approx(torch.cuda.max_memory_allocated() - others, rel=0.15)


def test_offload_frees_the_state_and_brings_back_the_same(device, rank_of, timed_model, rate):
    rank = rank_of(timed_model, gradient_checkpointing=True)
    batch, _ = rewarded(rank, device.tokens)
    step(rank, batch)
    weights = [each.to_local() for each in rank.model.parameters()]
    moments = [each["exp_avg_sq"].to_local() for each in rank._optimizer.state.values()]
    expected, size = [each.to("cpu", copy=True) for each in weights + moments], 3 * sum(each.nbytes for each in weights)
    rank.offload(), rank.onload()  # The first turn page-locks host memory.
    before = torch.cuda.memory_allocated()
    with rate("offload", size / 1e9, "GB/s"):
        rank.offload()
    assert not any(each.untyped_storage().nbytes() for each in weights + moments)
    assert not device.is_gpu or before - torch.cuda.memory_allocated() >= size
    with rate("bringing back", size / 1e9, "GB/s"):
        rank.onload()
    assert all(each.cpu().equal(kept) for each, kept in zip(weights + moments, expected, strict=True))
    step(rank, batch)
