"""Tests for one bare GPU: torch, transformers and Baton's light dependencies, with no Ray, vLLM or network.

Results are checked on tiny models. Speed is printed and never asserted, for a model of 0.6 billion weights on a GPU
and a tiny one on a CPU.
"""

import contextlib
import os
import sys
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers

from baton.runtime.device import join_default_group
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.worker import RankWorker
from baton_trainer.config import TrainerConfig
from tests.support import models, real_sizes
from tests.support.backend import NO_COORDINATOR

transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def device():
    """bfloat16 rounds, so a GPU gets wider tolerances: for the mean gap of log-probabilities, and for gradients."""
    if torch.cuda.is_available():
        return SimpleNamespace(is_gpu=True, dtype="bfloat16", gap=0.05, gradient_error=0.15, tokens=16_384)
    return SimpleNamespace(is_gpu=False, dtype="float32", gap=1e-4, gradient_error=1e-4, tokens=512)


@pytest.fixture(autouse=True)
def _helpers_find_baton(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def timed_model(device, tmp_path_factory):
    sizes = real_sizes.SIZES["Qwen/Qwen3-0.6B"][1] | {"initializer_range": 0.02} if device.is_gpu else {}
    return models.save_tiny("qwen3", tmp_path_factory.mktemp("timed"), **sizes)


@pytest.fixture
def rank_of(device):
    """Starts the trainer's real rank, with FSDP, in this process."""
    if not dist.is_initialized():
        join_default_group(dist.HashStore(), 0, 1)
    with contextlib.ExitStack() as exits:

        def start(folder, **settings):
            spec = BackendSpec(folder, TrainerConfig(dtype=device.dtype, **settings))
            rank = exits.enter_context(contextlib.closing(RankWorker("policy", spec, NO_COORDINATOR)))
            capabilities = rank.capabilities(images=False)
            assert capabilities.why_not_packed is None
            assert rank.model.blocks.compiles == (capabilities.packs and spec.trainer.compiles(device.is_gpu))
            return rank

        yield start


@pytest.fixture
def rate(device):
    """Prints how much the block got through in a second."""

    @contextlib.contextmanager
    def rate(name, amount, unit):
        wait = torch.cuda.synchronize if device.is_gpu else lambda: None
        wait()
        began = time.perf_counter()
        yield
        wait()
        where = torch.cuda.get_device_name() if device.is_gpu else "the CPU"
        print(f"\n  {name}: {amount / (time.perf_counter() - began):,.2f} {unit} on {where}")

    return rate
