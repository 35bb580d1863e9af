"""Checks on a running fleet."""

import pytest
import torch

from baton import RolloutClient
from baton.weights.capturing.sources import TensorReader
from tests.support.parity import assert_parity
from tests.support.services import assert_same_bits, held_tensors

PROMPT = [0, 50, 60, 70]
IN_BUCKETS = ["gloo", "grpc", pytest.param("nccl", marks=pytest.mark.gpu(3))]
TRANSPORTS = [*IN_BUCKETS, "shared"]
COLLECTIVE = "nccl" if torch.cuda.device_count() >= 4 else "gloo"


def generate(service, max_tokens=12):
    """Seeded, because in 16 bits the gap to a reference depends on which tokens are drawn."""
    sampling_params = {"max_tokens": max_tokens, "ignore_eos": True, "seed": 0}
    return RolloutClient(service.grpc).generate_batch([PROMPT], sampling_params)[0]


def assert_serves(replica, version, model):
    """The store holds the model bit for bit, and the engine has parity with it."""
    assert_parity(generate(replica), {version: model})
    if version:
        assert_same_bits(held_tensors(replica), dict(TensorReader().read(model)))


def outcomes(report):
    replicas = report["replicas"] if isinstance(report, dict) else map(vars, report.replicas)
    return {replica["id"]: replica["outcome"] for replica in replicas}
