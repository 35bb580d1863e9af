"""Compiled blocks, head and experts, against one plain transformers pass for each sample."""

import logging

import numpy as np
import pytest
import torch

from baton import Sample
from baton.cluster.group import WorkerFailure
from baton_trainer.backend import head
from tests.support import backend as support
from tests.support import families, models
from tests.support.backend import TEMPERATURE, backend_of, batch_of, check_against_plain, unclipped
from tests.support.compiling import compiling

MIXED = support.grouped_samples() + support.conversation() + support.uneven_samples()
# Inductor builds C++ on a CPU, which takes most of a minute for each model. The other backend traces the same graphs.


@pytest.fixture(autouse=True)
def _several_slices(monkeypatch):
    monkeypatch.setattr(head, "COMPILED_SLICE_WIDTH", 128)


def random_micro_batches(count):
    """Lengths include 1 and each of the model's widths. Every other micro-batch shares a prompt."""
    chance = np.random.default_rng(0)
    lengths = [64, 50, 1, 2, 32, 128, 4, 320, *chance.integers(3, 400, count - 8)]
    for number, length in enumerate(lengths):
        responses = chance.integers(3, 250, (1 + number % 2, length)).tolist()
        yield batch_of([Sample([9] * (1 + number % 2), response) for response in responses])


@pytest.mark.parametrize(
    ("family", "compiler"),
    [
        pytest.param("qwen3", "inductor", marks=pytest.mark.slow),
        *((family, "aot_eager") for family in ("gpt_oss", "qwen3_5", "qwen3_moe")),
        *(pytest.param(family, "inductor", marks=pytest.mark.long) for family in ("gpt_oss", "qwen3_5", "qwen3_moe")),
    ],
)
async def test_it_has_the_plain_gradient_and_compiles_nothing_as_lengths_change(family, compiler, tmp_path):
    folder = families.FAMILIES[family](tmp_path)
    with compiling(compiler) as graphs:
        async with backend_of(folder, compile=True, gradient_checkpointing=True) as backend:
            at_start = graphs()
            for batch in random_micro_batches(20):
                await backend.forward_backward(batch, unclipped())
            assert graphs() == at_start > 0
            backend.worker().model.zero_grad()
            await check_against_plain(backend, folder, batch_of(MIXED), entropy_bonus=0.1)


@pytest.mark.long
async def test_a_mixtures_layers_share_their_graphs(tmp_path):
    counts = []
    for layers in (2, 4):
        folder = models.save_tiny("qwen3_moe", tmp_path / str(layers), num_hidden_layers=layers)
        with compiling("eager") as graphs:
            before = graphs()
            async with backend_of(folder, compile=True):
                counts.append(graphs() - before)
    assert counts[0] == counts[1] > 0


async def test_an_adapter_can_be_turned_off_and_on_in_compiled_blocks(qwen3):
    batch = batch_of(support.conversation())
    with compiling("aot_eager"):
        async with backend_of(qwen3, spec={"needs_reference": True}, compile=True, lora={"rank": 4}) as backend:
            adapted, _ = support.shake_new_weights(backend.worker(), models.load(qwen3))
            await check_against_plain(backend, qwen3, batch, adapted)
            reference = await backend.forward(batch, "reference", TEMPERATURE)
            np.testing.assert_allclose(reference, support.plain_log_probs(models.load(qwen3), qwen3, batch), atol=1e-4)
            await check_against_plain(backend, qwen3, batch, adapted)


def broken(graph, inputs, **options):
    raise RuntimeError("no C++ compiler was found")


def miscompiling(graph, inputs, **options):
    return lambda *arguments: [part.flip(-1) if torch.is_tensor(part) else part for part in graph(*arguments)]


@pytest.mark.parametrize(("compiler", "cause"), [(broken, "no C.. compiler"), (miscompiling, "hidden states are off")])
async def test_the_probe_runs_the_compiled_code(compiler, cause, llama):
    with compiling(compiler), pytest.raises(WorkerFailure, match=f"{cause}.*set trainer.compile to false"):
        async with backend_of(llama, compile=True):
            pass


async def test_auto_goes_on_uncompiled_if_compiling_fails_and_says_so(llama, monkeypatch, caplog):
    monkeypatch.setattr(support.TrainerConfig, "compiles", lambda config, on_gpu: True)
    with compiling(broken), caplog.at_level(logging.WARNING, "baton_trainer"):
        async with backend_of(llama) as backend:
            await check_against_plain(backend, llama, batch_of(MIXED))
    assert "the policy is not compiled" in caplog.text
