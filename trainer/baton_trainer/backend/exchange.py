"""Differentiable all-to-all exchanges, for context and expert parallelism."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def exchanged(
    rows: torch.Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> torch.Tensor:
    """An all-to-all with no gradient. `sent` and `received` are row counts by rank, equal by default."""
    output = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(output, rows.contiguous(), received, sent, group)
    return output


class _EvenExchange(torch.autograd.Function):
    """An all-to-all of equal parts. Its backward pass is the same exchange."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return exchanged(rows, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return exchanged(gradient, ctx.group), None


def tokens_to_heads(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> list[torch.Tensor]:
    """The Ulysses all-to-all: turns a shard of tokens with all heads into all tokens with a shard of heads.

    Each tensor is [tokens, heads, size], and its heads must divide among the ranks.
    """
    ranks = group.size()
    parts = [tensor.reshape(len(tensor), ranks, -1).transpose(0, 1) for tensor in tensors]
    received = _EvenExchange.apply(torch.cat(parts, 2).flatten(0, 1), group)  # type: ignore[no-untyped-call]
    pieces = received.split([part.shape[2] for part in parts], 1)
    # Each piece is copied, so that no view keeps all of `received` alive until the backward pass.
    return [piece.contiguous().unflatten(1, (-1, like.shape[2])) for piece, like in zip(pieces, tensors, strict=True)]


def heads_to_tokens(output: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Reverses `tokens_to_heads`."""
    received: torch.Tensor = _EvenExchange.apply(output, group)  # type: ignore[no-untyped-call]
    return received.view(group.size(), -1, *output.shape[1:]).transpose(0, 1).flatten(1, 2)
