"""Attention over a packed micro-batch, in which sequences are concatenated and a shared prefix is stored once.

Each sequence computes queries only for the tokens after its shared prefix. These queries attend causally to a copy of
the keys of that whole sequence, prefix included.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from baton_trainer.backend.compiling import uncompiled
from baton_trainer.backend.exchange import heads_to_tokens, tokens_to_heads
from baton_trainer.backend.flash import flash_attention, has_flash_attention
from baton_trainer.backend.packed_layout import PackedLayout

IMPLEMENTATION = "baton_packed"
_QUERY_BLOCK = 1024  # Without flash attention, a mask is built for this many queries at a time.
# A CPU's kernel takes keys in tiles of 512, of which a short sequence masks a large part. Small blocks leave that out.
_SHORT_KEYS = 2048
_SHORT_QUERY_BLOCK = 96
_HEAD_ALIGNMENT = 8


class UnsupportedAttention(Exception):
    """The model asks for something that packed attention does not compute."""


@uncompiled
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
    """Takes [1, heads, tokens, size] and returns [1, tokens, heads, size], as transformers' attention functions do.

    `s_aux` holds attention sinks: a learned extra softmax logit for each head.
    """
    if attention_mask is not None or any(options.get(name) is not None for name in ("softcap", "position_bias")):
        raise UnsupportedAttention("its attention caps or biases the scores")
    packed_layout.windows.append(sliding_window)
    sinks = s_aux
    heads = query.shape[1]
    value_size = value.shape[3]
    scale = scaling or query.shape[3] ** -0.5
    size = math.ceil(max(query.shape[3], value_size) / _HEAD_ALIGNMENT) * _HEAD_ALIGNMENT
    # `squeeze` has a free backward pass, where indexing would fill a tensor with zeros and copy into it.
    query, key, value = (_pad_heads(tensor.squeeze(0).transpose(0, 1), size) for tensor in (query, key, value))

    group = packed_layout.context_group
    if group is not None:
        query, key, value = tokens_to_heads(_with_even_heads(query, key, value, group), group)
        if sinks is not None:
            sinks = pad(sinks, (0, query.shape[1] * group.size() - heads)).chunk(group.size())[group.rank()]
    if packed_layout.key_positions is not None:
        key = key.index_select(0, packed_layout.key_positions)
        value = value.index_select(0, packed_layout.key_positions)

    if has_flash_attention(query):
        output = flash_attention(query, key, value, sinks, packed_layout.sequences, scale, sliding_window)
    else:
        output = _sdpa_by_sequence(query, key, value, sinks, packed_layout, scale, sliding_window)

    if group is not None:
        output = heads_to_tokens(output, group)
    if output.shape[1:] != (heads, value_size):
        output = output[:, :heads, :value_size]
    return output.contiguous()[None], None


AttentionInterface.register(IMPLEMENTATION, packed_attention)


def _sdpa_by_sequence(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sinks: torch.Tensor | None,
    layout: PackedLayout,
    scale: float,
    window: int | None,
) -> torch.Tensor:
    dtype = query.dtype
    sink = sinks is not None
    if sinks is not None:
        # A sink's logit is appended to each query vector. An extra key that is 1 in that element and 0 elsewhere
        # reproduces it as a dot product.
        size = query.shape[2] + _HEAD_ALIGNMENT
        logits = (sinks / scale).to(dtype)[None, :, None].expand(len(query), -1, 1)
        query = torch.cat([_pad_heads(query, size - 1), logits], 2)
        key = _pad_heads(key, size)
        value = _pad_heads(value, size)
    if query.is_cpu:  # On a CPU, attention runs in float32, since the bfloat16 kernel has a high overhead per call.
        query, key, value = (tensor.float() for tensor in (query, key, value))
    else:  # CUDA's memory-efficient kernel cannot combine a mask with grouped-query attention.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))

    def attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        mask = layout.mask(queries.shape[2], keys.shape[2], window, sink, queries)
        if sink:
            sink_key = pad(keys.new_ones(*keys.shape[:2], 1, 1), (keys.shape[3] - 1, 0))
            keys = torch.cat([sink_key, keys], 2)
            values = pad(values, (0, 0, 1, 0))
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)

    outputs = []
    for queries, keys, values in zip(
        query.split(layout.query_counts, 2),
        key.split(layout.key_counts, 2),
        value.split(layout.key_counts, 2),
        strict=True,
    ):
        count = queries.shape[2]
        end = keys.shape[2] - count
        is_short_on_cpu = queries.is_cpu and keys.shape[2] <= _SHORT_KEYS
        if end == 0 and not sink and count <= (window or count) and not is_short_on_cpu:
            outputs.append(
                scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale, enable_gqa=True)
            )
            continue
        for block in queries.split(_SHORT_QUERY_BLOCK if is_short_on_cpu else _QUERY_BLOCK, 2):
            start = 0 if window is None else max(end - window + 1, 0)
            end += block.shape[2]
            if end - start == keys.shape[2]:  # A slice's backward pass would copy the whole of it.
                outputs.append(attend(block, keys, values))
            else:
                outputs.append(attend(block, keys[:, :, start:end], values[:, :, start:end]))
    return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs]).to(dtype)


def _pad_heads(heads: torch.Tensor, size: int) -> torch.Tensor:
    return heads if heads.shape[2] == size else pad(heads, (0, size - heads.shape[2]))


def _with_even_heads(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, group: dist.ProcessGroup
) -> list[torch.Tensor]:
    """Repeats the key heads, or adds heads of zeros, until they divide evenly among the ranks."""
    ranks = group.size()
    queries_per_key = query.shape[1] // key.shape[1]
    repeats = math.gcd(queries_per_key, ranks // math.gcd(ranks, key.shape[1]))
    if repeats > 1:
        key = key.repeat_interleave(repeats, 1)
        value = value.repeat_interleave(repeats, 1)
    missing = -key.shape[1] % ranks
    if missing:
        query = pad(query, (0, 0, 0, missing * queries_per_key // repeats))
        key = pad(key, (0, 0, 0, missing))
        value = pad(value, (0, 0, 0, missing))
    return [query, key, value]
