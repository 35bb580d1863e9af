"""The transformers engine's running batch: one KV cache, padded on the left, that rows join and leave."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.cache_utils import DynamicLayer, LinearAttentionLayer

from baton.model.mixtures import RouteRecorder
from baton.model.prompts import Expanded, PromptEncoder
from baton.runtime import phases
from baton_rollout.engines import PromptScore

_SCORE_CHUNK = 256  # Prompts are scored in chunks, since all their logits would take gigabytes.
# cuDNN's attention is left out: it builds a plan for each new shape, and every decoding step has a new one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class KvBatch:
    """`add`, `add_with_images` and `step` each run one forward pass, and return each of its rows' last logits."""

    def __init__(self, model: Any, recorder: RouteRecorder) -> None:
        self._model = model
        self._recorder = recorder
        # For each row of the last pass, where its own positions lie in that pass's flattened input.
        self._last_positions: list[slice] = []
        self._cache = self._empty_cache()
        self._mask = torch.zeros(0, 0, dtype=torch.long, device=model.device)
        # Each row's offset from token index to position id, since an image may use fewer position ids than tokens.
        self._shifts = self._mask.new_zeros(0, 1)

    def add(self, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        """Appends a row for each prompt, and returns their logits. Equal prompts are computed once."""
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        width = max(map(len, distinct))
        token_ids = self._mask.new_tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in distinct])
        mask = self._mask.new_tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in distinct])
        cache = self._empty_cache()
        logits = self._forward(token_ids, mask, cache, position_ids=(mask.cumsum(-1) - 1).clamp(min=0))
        rows = self._mask.new_tensor([distinct[tuple(prompt)] for prompt in prompts])
        cache.reorder_cache(rows)
        self._last_positions = []
        for prompt in prompts:
            end = (distinct[tuple(prompt)] + 1) * width
            self._last_positions.append(slice(end - len(prompt), end))
        self._append(cache, mask[rows], self._mask.new_zeros(len(rows), 1))
        return logits[rows]

    def add_with_images(self, prompt: Expanded, encoder: PromptEncoder) -> torch.Tensor:
        token_ids = self._mask.new_tensor([prompt.token_ids])
        cache = self._empty_cache()
        mask = torch.ones_like(token_ids)
        logits = self._forward(token_ids, mask, cache, **encoder.image_inputs([prompt], token_ids))
        self._last_positions = [slice(len(prompt.token_ids))]
        shift = getattr(self._model.base_model, "rope_deltas", None)
        self._append(cache, mask, self._mask.new_zeros(1, 1) if shift is None else shift.long().view(1, 1))
        return logits

    @sdpa_kernel(_ATTENTION_KERNELS)
    def score(self, prompt: Sequence[int], top: int) -> list[PromptScore]:
        token_ids = self._mask.new_tensor(prompt)
        cache = self._empty_cache()
        scores = list[PromptScore]()
        for start in range(0, len(prompt) - 1, _SCORE_CHUNK):
            targets = token_ids[start + 1 : start + 1 + _SCORE_CHUNK, None]
            inputs = token_ids[None, start : start + len(targets)]
            log_probs = self._model(inputs, past_key_values=cache, use_cache=True).logits[0].float().log_softmax(-1)
            own = log_probs.gather(1, targets)
            best = log_probs.topk(top)
            likeliest = []
            for best_ids, best_log_probs in zip(best.indices.tolist(), best.values.tolist(), strict=True):
                likeliest.append(list(zip(best_ids, best_log_probs, strict=True)))
            scores += map(PromptScore, own[:, 0].tolist(), (log_probs >= own).sum(1).tolist(), likeliest)
        return scores

    def _append(self, cache: Any, mask: torch.Tensor, shifts: torch.Tensor) -> None:
        if len(self._mask):
            for old, new in zip(self._cache.layers, cache.layers, strict=True):
                _prepend_rows(old, new)
        self._cache = cache
        self._mask = _stack(self._mask, mask, -1)
        self._shifts = torch.cat([self._shifts, shifts])

    def step(self, last_tokens: Sequence[int]) -> torch.Tensor:
        phases.reach("decoding step")
        positions = self._mask.sum(-1, keepdim=True) + self._shifts
        self._mask = pad(self._mask, (0, 1), value=1)
        token_ids = self._mask.new_tensor(last_tokens)[:, None]
        self._last_positions = [slice(row, row + 1) for row in range(len(last_tokens))]
        return self._forward(token_ids, self._mask, self._cache, position_ids=positions)

    def last_routes(self) -> list[NDArray[Any]] | None:
        """Returns for each row of the last pass its experts, as [positions, layers, choices], if it has any."""
        routes = self._recorder.last_routes()
        if routes is None:
            return None
        on_host = routes.numpy(force=True)
        return [on_host[positions] for positions in self._last_positions]

    def keep(self, rows: Sequence[int]) -> None:
        if not rows:
            self._cache = self._empty_cache()
            self._mask = self._mask[:0, :0]
            self._shifts = self._shifts[:0]
            return
        index = self._mask.new_tensor(rows)
        width = int(self._mask[index].sum(-1).max())
        self._mask = self._mask[index, -width:]
        self._shifts = self._shifts[index]
        self._cache.reorder_cache(index)
        for layer in self._cache.layers:
            if _has_keys(layer):
                layer.keys = layer.keys[:, :, -width:]
                layer.values = layer.values[:, :, -width:]

    def _empty_cache(self) -> Any:
        """Returns a cache in which sliding-window layers also keep every position, so all lengths match."""
        cache = DynamicCache(config=self._model.config)
        if not any(isinstance(layer, LinearAttentionLayer) for layer in cache.layers):
            return DynamicCache()
        cache.layers = [layer if isinstance(layer, LinearAttentionLayer) else DynamicLayer() for layer in cache.layers]
        return cache

    @sdpa_kernel(_ATTENTION_KERNELS)
    def _forward(self, token_ids: torch.Tensor, mask: torch.Tensor, cache: Any, **inputs: Any) -> torch.Tensor:
        output = self._model(
            input_ids=token_ids, attention_mask=mask, past_key_values=cache, use_cache=True, logits_to_keep=1, **inputs
        )
        logits: torch.Tensor = output.logits[:, -1]
        return logits


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _prepend_rows(old: Any, new: Any) -> None:
    if _has_keys(new):
        new.keys = _stack(old.keys, new.keys, -2)
        new.values = _stack(old.values, new.values, -2)
    if isinstance(new, LinearAttentionLayer):  # Linear-attention states have a fixed size and need no padding.
        for before, states in ((old.conv_states, new.conv_states), (old.recurrent_states, new.recurrent_states)):
            states.update({key: torch.cat([before[key], state]) for key, state in states.items() if state is not None})


def _stack(upper: torch.Tensor, lower: torch.Tensor, time_axis: int) -> torch.Tensor:
    width = max(upper.shape[time_axis], lower.shape[time_axis])
    inner = (0, 0) * (-time_axis - 1)
    return torch.cat([pad(part, (*inner, width - part.shape[time_axis], 0)) for part in (upper, lower)])


_GROUPED = "baton_grouped"
_sdpa = AttentionInterface()["sdpa"]


def speed_up_decoding(model: Any) -> None:
    """Installs an attention function that reads each KV head once for all the query heads that share it."""
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible() and not model.config.sub_configs:
        AttentionInterface.register(_GROUPED, _attend)
        AttentionMaskInterface.register(_GROUPED, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_GROUPED)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> Any:
    rows, heads, length, size = query.shape
    heads_differ = options.get("position_bias") is not None or (
        attention_mask is not None and attention_mask.shape[1] > 1
    )
    if length > 1 or heads_differ:
        return _sdpa(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, size)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None
