"""Flash attention over sequences of different lengths, with attention sinks, through the kernels inside torch."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.attention.varlen  # This defines the operators under `torch.ops.torch_attn`.
from torch.nn.attention import activate_flash_attention_impl, restore_flash_attention_impl

from baton.errors import one_line
from baton_trainer.backend.recomputation import Kept, once

log = logging.getLogger(__name__)

_MAX_HEAD_SIZE = 256
# The newer implementations that a card can run, by its major compute capability, fastest first.
_NEWER = {9: ("FA3", "FA4"), 10: ("FA4",)}
_TOLERANCE = 0.05


@dataclass(frozen=True)
class Sequences:
    """Where each sequence's queries and keys begin. A sequence's last query belongs to its last key."""

    query_offsets: torch.Tensor
    key_offsets: torch.Tensor
    max_queries: int
    max_keys: int


def has_flash_attention(query: torch.Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and query.shape[2] <= _MAX_HEAD_SIZE
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    sequences: Sequences,
    scale: float,
    window: int | None,
) -> torch.Tensor:
    """Causal attention on tensors of [tokens, heads, size]. `sinks` has one more softmax logit for each head."""
    output: torch.Tensor = _FlashAttention.apply(  # type: ignore[no-untyped-call]
        query.contiguous(), key.contiguous(), value.contiguous(), sinks, sequences, scale, window
    )
    return output


class _FlashAttention(torch.autograd.Function):
    """A sink only adds to the softmax's denominator, so with `lse` the kernel's log of that denominator:

        lse' = logaddexp(lse, sink)        output' = output * exp(lse - lse')

    Given `lse'` and `output'`, the backward kernel rebuilds the probabilities with the sink, and is exact.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        sequences: Sequences,
        scale: float,
        window: int | None,
    ) -> torch.Tensor:
        ctx.options = {
            "cu_seq_q": sequences.query_offsets,
            "cu_seq_k": sequences.key_offsets,
            "max_q": sequences.max_queries,
            "max_k": sequences.max_keys,
            "is_causal": window is None,
            "scale": scale,
            # transformers counts the token itself in a window, and flash attention does not.
            "window_size": [-1 if window is None else window - 1, 0],
        }

        def attend() -> tuple[torch.Tensor, ...]:
            output, lse, rng_state = torch.ops.torch_attn._varlen_attn(query, key, value, **ctx.options)
            if sinks is None:
                return output, lse, rng_state
            with_sinks = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
            return output.mul_((lse - with_sinks).exp().T[..., None]), with_sinks, rng_state

        results = once(Kept.ATTENTION, attend)
        ctx.save_for_backward(query, key, value, sinks, *results)
        return results[0]  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, sinks, output, lse, rng_state = ctx.saved_tensors
        gradient = gradient.contiguous()
        gradients = torch.ops.torch_attn._varlen_attn_backward(
            gradient, query, key, value, output, lse, rng_state=rng_state, **ctx.options
        )
        sink_gradient = None
        if ctx.needs_input_grad[3]:
            sink_shares = (sinks.to(lse.dtype)[:, None] - lse).exp()
            products = (gradient * output).sum(2, dtype=lse.dtype)
            sink_gradient = -(sink_shares * products.T).sum(1).to(sinks.dtype)
        return *gradients, sink_gradient, None, None, None


def activate_fastest(device: torch.device, head_size: int) -> str:
    """Switches torch to flash attention 3 or 4, if one is installed and agrees with 2. Returns the one in use."""
    if not 0 < head_size <= _MAX_HEAD_SIZE or head_size % 8:
        return "FA2"
    for name in _NEWER.get(torch.cuda.get_device_capability(device)[0], ()):
        try:
            activate_flash_attention_impl(name)
            found = _trial(device, head_size)
            restore_flash_attention_impl()
            expected = _trial(device, head_size)
            if (found - expected).norm() <= _TOLERANCE * expected.norm():
                activate_flash_attention_impl(name)
                return name
            log.warning("%s is installed but not used: its results differ from those of FA2", name)
        except ModuleNotFoundError:
            continue
        except (ImportError, RuntimeError, AssertionError, TypeError) as error:  # It does not fit this model or torch.
            restore_flash_attention_impl()
            log.warning("%s is installed but not used: %s", name, one_line(error))
    return "FA2"


def _trial(device: torch.device, head_size: int) -> torch.Tensor:
    """Returns outputs and gradients for two sequences with grouped heads, the second with a shared prefix."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(200, 4, head_size), (300, 2, head_size), (300, 2, head_size)]
    inputs = [torch.randn(shape, generator=generator).to(device, torch.bfloat16).requires_grad_() for shape in shapes]
    query_offsets = torch.tensor([0, 150, 200], dtype=torch.int32, device=device)
    key_offsets = torch.tensor([0, 150, 300], dtype=torch.int32, device=device)
    sequences = Sequences(query_offsets, key_offsets, 150, 150)
    results = []
    for window in (None, 64):
        output = flash_attention(inputs[0], inputs[1], inputs[2], None, sequences, head_size**-0.5, window)
        results += [output.detach(), *torch.autograd.grad(output.square().sum(), inputs)]
    return torch.cat([result.float().flatten() for result in results])
