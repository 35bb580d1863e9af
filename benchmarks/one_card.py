"""Measures one rank of a large layout on a single GPU, at full size and with random weights.

The other ranks do not exist. Each collective is a copy on the card, as if every peer held what this rank holds, so the
time has all of the rank's kernels and none of the network's. Tokens choose their experts at random.
"""

import contextlib
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from baton_trainer.backend import loading
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.worker import RankWorker
from baton_trainer.types import Loss, TokenBatch
from tests.support.backend import NO_COORDINATOR


@dataclass(frozen=True)
class Measured:
    """The times and the memory of a few training steps on one card."""

    seconds: list[float]
    seconds_at_peak: float
    peak_bytes: int
    recomputed_layers: int

    @property
    def mfu(self) -> float:
        return self.seconds_at_peak / statistics.median(self.seconds)


def measure(spec: BackendSpec, batch: TokenBatch, rounds: int) -> Measured:
    """Times micro-batches of the second step, when the gradients and the optimizer's moments exist."""
    with lone_rank(spec) as rank:
        one_pass = functools.partial(rank.forward_backward, [batch], True, Loss(spec.loss))
        one_pass()
        rank.optim_step(1e-6, True)
        metrics = one_pass()
        if "seconds_at_peak" not in metrics:
            raise ValueError(f"the peak FLOPs of {torch.cuda.get_device_name()} are not listed in flops.py")
        torch.cuda.reset_peak_memory_stats()
        seconds = [timed(one_pass) for _ in range(rounds)]
        recomputed = rank.model.blocks.recomputation.layers
        return Measured(seconds, metrics["seconds_at_peak"], torch.cuda.max_memory_allocated(), recomputed)


def timed(work: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


@contextlib.contextmanager
def lone_rank(spec: BackendSpec) -> Iterator[RankWorker]:
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.ExitStack() as exits:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=spec.trainer.ranks)
        exits.callback(dist.destroy_process_group)
        exits.enter_context(mock.patch.object(loading, "_SavedWeights", RandomWeights))
        exits.enter_context(mock.patch("baton.weights.ranks.all_gather", lambda value: [value]))
        exits.enter_context(mock.patch.object(dist.ProcessGroup, "set_timeout"))  # A fake group has none.
        exits.enter_context(mock.patch.object(dist, "all_to_all_single", _exchange_with_itself))
        for name in ("reduce_scatter_single", "reduce_scatter_tensor"):  # torch 2.13's name, and 2.11's.
            exits.enter_context(mock.patch.object(dist, name, _keep_own_shard, create=True))
        rank = exits.enter_context(contextlib.closing(RankWorker("policy", spec, NO_COORDINATOR)))
        capabilities = rank.capabilities(images=False)
        for remark in filter(None, [capabilities.why_not_packed, *capabilities.remarks]):
            print(f"    warning: {remark}")
        for module in rank.model.modules():
            if hasattr(module, "has_gate"):
                module.forward = _routed_at_random(module.forward, module.num_experts)
        yield rank


class RandomWeights:
    """Stands in for a model's files. The blocks add little to the embeddings, so no value overflows at any depth."""

    def __init__(self, source: Any, model: Any) -> None:
        pass

    @torch.no_grad()
    def read_into(self, tensors: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            local.normal_(mean=1.0 if "norm" in name else 0.0, std=1.0 if "embed_tokens" in name else 0.002)


def _exchange_with_itself(output: torch.Tensor, rows: torch.Tensor, *_: Any) -> None:
    output.copy_(rows)


def _keep_own_shard(output: torch.Tensor, input: torch.Tensor, **_: Any) -> None:
    output.copy_(input[: len(output)])


def _routed_at_random(forward: Callable[..., torch.Tensor], experts: int) -> Callable[..., torch.Tensor]:
    """A gathered router repeats this rank's rows, and so would favour a few experts."""

    @torch.compiler.disable
    def route(hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        return forward(hidden_states, _random_choices(*top_k_index.shape, experts), top_k_weights)

    return route


@functools.cache
def _random_choices(tokens: int, chosen: int, experts: int) -> torch.Tensor:
    return torch.rand(tokens, experts, device="cuda").topk(chosen).indices
