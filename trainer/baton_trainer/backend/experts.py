"""A mixture's experts as grouped matrix products, on this rank alone or spread over several.

Each token is copied once for each expert that it chose, and such a copy is called a row. Rows are sorted by expert
once. Every later move is a gather, so no pass needs atomic additions, and results are the same each time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from baton.model import expert_lora
from baton_trainer.backend.blocks import Blocks
from baton_trainer.backend.compiling import MIN_TOKENS, fused, uncompiled
from baton_trainer.backend.device import local_shard
from baton_trainer.backend.exchange import exchanged
from baton_trainer.backend.recomputation import Kept, once


@dataclass(frozen=True)
class _Exchange:
    """How sorted rows reach the ranks that own their experts."""

    group: dist.ProcessGroup
    sent: list[int]  # Row counts by rank.
    received: list[int]
    # Rows arrive by rank, and are computed by expert. Each of these gathers one order from the other.
    by_expert: torch.Tensor
    by_rank: torch.Tensor


@dataclass(frozen=True)
class _Routes:
    """How a layer's tokens are sorted by expert, and sent to the ranks that hold those experts."""

    order: torch.Tensor  # For each sorted row, its index in the flattened [tokens, choices].
    places: torch.Tensor  # For each of [tokens, choices], its sorted row.
    ends: torch.Tensor  # For each of this rank's experts, where its rows end.
    exchange: _Exchange | None
    compiles: bool

    def to_experts(self, rows: torch.Tensor) -> torch.Tensor:
        if self.exchange is None:
            return rows
        arrived = exchanged(rows, self.exchange.group, self.exchange.sent, self.exchange.received)
        if len(arrived) < MIN_TOKENS:
            return pad(arrived[self.exchange.by_expert], (0, 0, 0, MIN_TOKENS - len(arrived)))
        return arrived.index_select(0, self.exchange.by_expert)

    def from_experts(self, rows: torch.Tensor) -> torch.Tensor:
        if self.exchange is None:
            return rows
        leaving = rows.index_select(0, self.exchange.by_rank)
        return exchanged(leaving, self.exchange.group, self.exchange.received, self.exchange.sent)

    def spread(self, tokens: torch.Tensor) -> torch.Tensor:
        """Returns the rows of this rank's experts."""
        return self.to_experts(tokens.index_select(0, self.order // self.places.shape[1]))

    def collect(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns the sum of each token's rows. It is the transpose of `spread`, so each is the other's gradient."""
        return fused(_sum_by_token, self.compiles)(self.from_experts(rows.contiguous()), self.places)

    def once(self, compute: Callable[[], tuple[torch.Tensor, ...]]) -> tuple[torch.Tensor, ...]:
        return compute() if self.exchange is None else once(Kept.EXCHANGE, compute)


def _sum_by_token(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    total = rows[places[:, 0]].float()
    for choice in range(1, places.shape[1]):
        total = total + rows[places[:, choice]]
    return total.to(rows.dtype)


class _Dispatch(torch.autograd.Function):
    """Takes the tokens and their routing weights, and returns both for the rows of this rank's experts."""

    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, weights: torch.Tensor, routes: _Routes) -> tuple[torch.Tensor, ...]:
        ctx.routes = routes
        return routes.once(lambda: (routes.spread(tokens), routes.to_experts(weights.reshape(-1, 1)[routes.order])))

    @staticmethod
    def backward(ctx: Any, of_rows: torch.Tensor, of_weights: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        routes = ctx.routes
        return routes.collect(of_rows), routes.from_experts(of_weights)[routes.places, 0], None


class _Combine(torch.autograd.Function):
    """Brings the experts' outputs back to their tokens."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, routes: _Routes) -> torch.Tensor:
        ctx.routes = routes
        [tokens] = routes.once(lambda: (routes.collect(rows),))
        # The model may add to its result in place, which must not change the one that is kept.
        return tokens if routes.exchange is None else tokens.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.routes.spread(gradient), None


class GroupedExperts:
    """Stands in for the `forward` of one layer's experts. With a `group`, each of its ranks owns an equal share."""

    def __init__(self, module: Any, group: dist.ProcessGroup | None, blocks: Blocks) -> None:
        self._module = module
        self._group = group
        self._blocks = blocks

    @uncompiled
    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        module = self._module
        [routes] = once(Kept.ROUTES, lambda: (self._routes(top_k_index),))
        tokens = hidden_states.to(module.down_proj.dtype)
        rows, weights = _Dispatch.apply(tokens, top_k_weights.float(), routes)  # type: ignore[no-untyped-call]

        first, last = expert_lora.matrix_names(module)
        inner = self._product(rows, first, routes.ends)
        if module.has_bias:
            # A product with this table adds each row's bias, and sums the bias's gradient in float32.
            owners = _owner_table(routes.ends, len(rows)).to(rows.dtype)
            inner = inner.addmm_(owners, self._local(f"{first}_bias"))
        # The routing weights come before the last product, so the backward pass needs none of the returned rows.
        inner = fused(_activate, routes.compiles)(inner, weights, module)
        outputs = self._product(inner, last, routes.ends)
        if module.has_bias:
            outputs = outputs.addmm_((owners * weights).to(rows.dtype), self._local("down_proj_bias"))
        return _Combine.apply(outputs, routes).to(hidden_states.dtype)  # type: ignore[no-any-return,no-untyped-call]

    def _local(self, name: str) -> torch.Tensor:
        return local_shard(getattr(self._module, name))

    def _product(self, rows: torch.Tensor, matrix: str, ends: torch.Tensor) -> torch.Tensor:
        weight = self._local(matrix)
        result = expert_lora.grouped_product(rows, weight if self._module.is_transposed else weight.mT, ends)
        scale = expert_lora.scales_of(self._module).get(matrix)
        if scale:
            down, up = expert_lora.factor_names(matrix)
            result += expert_lora.low_rank_product(rows, (self._local(down), self._local(up)), ends, scale)
        return result

    def _routes(self, top_k_index: torch.Tensor) -> _Routes:
        choices, order = top_k_index.flatten().sort(stable=True)
        experts = torch.arange(self._module.num_experts, device=choices.device)
        ends = torch.searchsorted(choices, experts, right=True)
        exchange = None
        if self._group is not None:
            exchange, ends = _plan_exchange(ends.diff(prepend=ends.new_zeros(1)), self._group)
        return _Routes(order, _inverse(order).view(top_k_index.shape), ends.int(), exchange, self._blocks.compiles)


def _plan_exchange(outgoing: torch.Tensor, group: dist.ProcessGroup) -> tuple[_Exchange, torch.Tensor]:
    """Takes this rank's row count for each expert. Also returns where each of its own experts' rows will end."""
    incoming = exchanged(outgoing, group).view(group.size(), -1)  # [ranks, this rank's experts]
    # An uneven all-to-all needs its sizes on the host. This is the layer's only host synchronization.
    sent, received = torch.stack([outgoing.view_as(incoming), incoming]).sum(2).tolist()
    rows = sum(received)
    # The rows that one rank sends for one expert stay together, so each such run only shifts.
    counts = incoming.T.flatten()
    arrival_starts = (incoming.flatten().cumsum(0).view_as(incoming) - incoming).T.flatten()
    shifts = arrival_starts - (counts.cumsum(0) - counts)
    by_expert = torch.arange(rows, device=counts.device) + shifts.repeat_interleave(counts, output_size=rows)
    ends = incoming.sum(0).cumsum(0)
    if rows < MIN_TOKENS:  # The last expert also takes the rows of zeros that `to_experts` adds.
        ends[-1:].fill_(MIN_TOKENS)
    return _Exchange(group, sent, received, by_expert, _inverse(by_expert)), ends


def _inverse(permutation: torch.Tensor) -> torch.Tensor:
    indices = torch.arange(len(permutation), device=permutation.device)
    return torch.empty_like(permutation).scatter_(0, permutation, indices)


def _owner_table(ends: torch.Tensor, rows: int) -> torch.Tensor:
    """Returns [rows, experts], true where the expert computes the row."""
    indices = torch.arange(rows, device=ends.device)[:, None]
    return (pad(ends[:-1], (1, 0)) <= indices) & (indices < ends)


def _activate(inner: torch.Tensor, weights: torch.Tensor, module: Any) -> torch.Tensor:
    activated: torch.Tensor = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    return (activated * weights).to(inner.dtype)
