"""Attention over a packed micro-batch, in which sequences are concatenated and a shared prefix is stored once.

Each sequence computes queries only for the tokens after its shared prefix. These queries attend causally to a copy of
the keys of that whole sequence, prefix included.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from baton_trainer.backend.device import to_device
from baton_trainer.backend.parallelism import all_to_all
from baton_trainer.types import Array

IMPLEMENTATION = "baton_packed"
_QUERY_BLOCK = 1024  # Without flash attention, a mask is built for this many queries at a time.
_HEAD_ALIGNMENT, _MAX_FLASH_HEAD_SIZE = 8, 256
# In torch 2.11, `varlen_attn` supports grouped-query attention without an `enable_gqa` argument.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class PackedLayout:
    """Says which keys each query attends to. The model's `forward` passes this object to every attention layer."""

    def __init__(
        self,
        paths: Sequence[Array],
        query_counts: Sequence[int],
        device: torch.device,
        context_group: dist.ProcessGroup | None = None,
    ) -> None:
        """`paths[i]` has the indices of sequence i's tokens in the packed input.

        Only its last `query_counts[i]` tokens need queries; the others are a prefix shared with an earlier sequence.
        """
        self.query_counts = [count for count in query_counts if count]
        paths = [path for path, count in zip(paths, query_counts, strict=True) if count]
        self.key_counts = [len(path) for path in paths]
        self.key_positions = None if self.key_counts == self.query_counts else to_device(np.concatenate(paths), device)
        self.query_offsets, self.key_offsets = (
            to_device(np.cumsum([0, *counts], dtype=np.int32), device)
            for counts in (self.query_counts, self.key_counts)
        )
        self.context_group = context_group
        # Each layer appends its sliding window size, so that a start-up check can compare them with the model's config.
        self.windows: list[int | None] = []
        self._masks: dict[tuple[int, int, int | None, bool], torch.Tensor] = {}

    def mask(self, queries: int, keys: int, window: int | None, sink: bool, like: torch.Tensor) -> torch.Tensor:
        """Masks are cached so that all layers share one tensor. `sink` adds a first column for an attention sink."""
        if (queries, keys, window, sink) not in self._masks:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=like.device).tril_(keys - queries)
            if window is not None:
                seen.triu_(keys - queries - window + 1)
            mask = torch.zeros_like(seen, dtype=like.dtype).masked_fill_(~seen, -math.inf)
            self._masks[queries, keys, window, sink] = pad(mask, (1, 0)) if sink else mask
        return self._masks[queries, keys, window, sink]


def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_layout: PackedLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size], as transformers' attention functions do."""
    if attention_mask is not None or any(options.get(name) is not None for name in ("softcap", "position_bias")):
        raise NotImplementedError("its attention caps or biases the scores")
    packed_layout.windows.append(sliding_window)
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    heads, value_size, scale = query.shape[1], value.shape[2], scaling or query.shape[2] ** -0.5
    query_size = query.shape[2] if s_aux is None else query.shape[2] + 1
    size = math.ceil(max(query_size, value_size) / _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT
    if s_aux is not None:
        # An attention sink is a learned extra softmax logit for each head. It is appended to each query vector, and an
        # extra key that is 1 in that element and 0 elsewhere reproduces it as a dot product.
        scores = (s_aux / scale).to(query.dtype)[None, :, None].expand(len(query), -1, 1)
        query = torch.cat([_pad_heads(query, size - 1), scores], 2)
    query, key, value = (_pad_heads(each, size) for each in (query, key, value))
    if (group := packed_layout.context_group) is not None:
        query, key, value = _tokens_to_heads(query, key, value, group)
    if packed_layout.key_positions is not None:
        key, value = (each.index_select(0, packed_layout.key_positions) for each in (key, value))
    if s_aux is None and has_flash_attention(query):
        output = _flash_attention(query, key, value, packed_layout, scale, sliding_window)
    else:
        output = _sdpa_by_sequence(query, key, value, packed_layout, scale, sliding_window, s_aux is not None)
    if group is not None:
        output = _heads_to_tokens(output, group)
    return output[None, :, :heads, :value_size].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, packed_attention)


def has_flash_attention(query: torch.Tensor) -> bool:
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and query.shape[2] <= _MAX_FLASH_HEAD_SIZE
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _flash_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: PackedLayout, scale: float, window: int | None
) -> torch.Tensor:
    output = varlen_attn(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        layout.query_offsets,
        layout.key_offsets,
        max(layout.query_counts),
        max(layout.key_counts),
        scale=scale,
        # transformers counts the token itself in a window, and flash attention does not.
        window_size=(-1 if window is None else window - 1, 0),
        **_GROUPED_HEADS,
    )
    assert isinstance(output, torch.Tensor)
    return output


def _sdpa_by_sequence(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    layout: PackedLayout,
    scale: float,
    window: int | None,
    sink: bool,
) -> torch.Tensor:
    dtype = query.dtype
    if query.is_cpu:  # On a CPU, attention runs in float32, since the bfloat16 kernel has a high overhead per call.
        query, key, value = (each.float() for each in (query, key, value))
    else:  # CUDA's memory-efficient kernel cannot combine a mask with grouped-query attention.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        mask = layout.mask(queries.shape[2], keys.shape[2], window, sink, queries)
        if sink:
            sink_key = pad(keys.new_ones(*keys.shape[:2], 1, 1), (keys.shape[3] - 1, 0))
            keys, values = torch.cat([sink_key, keys], 2), pad(values, (0, 0, 1, 0))
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)

    outputs = []
    for queries, keys, values in zip(
        query.split(layout.query_counts, 2),
        key.split(layout.key_counts, 2),
        value.split(layout.key_counts, 2),
        strict=True,
    ):
        count, end = queries.shape[2], keys.shape[2] - queries.shape[2]
        if end == 0 and not sink and count <= (window or count):
            outputs.append(
                scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=True)
            )
        elif count <= _QUERY_BLOCK and window is None:
            outputs.append(attend(queries, keys, values))
        else:
            for block in queries.split(_QUERY_BLOCK, 2):
                start = 0 if window is None else max(end - window + 1, 0)
                end += block.shape[2]
                outputs.append(attend(block, keys[:, :, start:end], values[:, :, start:end]))
    return torch.cat([output[0].transpose(0, 1) for output in outputs]).to(dtype)


def _pad_heads(heads: torch.Tensor, size: int) -> torch.Tensor:
    return heads if heads.shape[2] == size else pad(heads, (0, size - heads.shape[2]))


def _tokens_to_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, group: dist.ProcessGroup
) -> Sequence[torch.Tensor]:
    """The Ulysses all-to-all: turns a shard of tokens with all heads into all tokens with a shard of heads.

    Key heads are repeated, or padded with zero heads, until they divide evenly among the ranks.
    """
    ranks, per_key = group.size(), query.shape[1] // key.shape[1]
    if (repeats := math.gcd(per_key, ranks // math.gcd(ranks, key.shape[1]))) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if missing := -key.shape[1] % ranks:
        query = pad(query, (0, 0, 0, missing * per_key // repeats))
        key, value = pad(key, (0, 0, 0, missing)), pad(value, (0, 0, 0, missing))
    parts = [each.unflatten(1, (ranks, -1)).transpose(0, 1) for each in (query, key, value)]
    received = all_to_all(torch.cat(parts, 2).flatten(0, 1), group)
    # Query, key and value are copied, so that no view keeps all of `received` alive until the backward pass.
    return [each.contiguous() for each in received.split([part.shape[2] for part in parts], 1)]


def _heads_to_tokens(output: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    return all_to_all(output, group).view(group.size(), -1, *output.shape[1:]).transpose(0, 1).flatten(1, 2)
