"""An estimate of what a replica needs on each of its GPUs, from the model's config alone."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from baton.types import GB
from baton.weights.capturing.saved_names import SavedNames
from baton_rollout.config import ReplicaConfig

DEFAULT_SHARE = 0.92  # vLLM's default `gpu_memory_utilization`.
# On a GPU of at least this size, vLLM runs 1,024 requests at once and not 256.
_LARGE_CARD = 70 * GB
# Allowances for the CUDA context, graphs and activations, and for the sampler's copies of each request's logits.
_CONTEXT = 1.5 * GB
_LOGIT_COPIES = 8
_CACHE_SIZES = ("kv_cache_memory_bytes", "num_gpu_blocks_override")
_CACHING_KINDS = ("full_attention", "chunked_attention", "sliding_attention")


@dataclass(frozen=True)
class LayerCache:
    """The KV cache of one layer, on one GPU."""

    bytes_per_token: float
    window: int | None  # The most tokens that it keeps.


@dataclass(frozen=True)
class ReplicaMemory:
    """All sizes are bytes on one GPU."""

    weights: float
    caches: tuple[LayerCache, ...]
    vocabulary: int
    batch_limit: int | None
    # True if vLLM's options set the KV cache's size or offload weights, so that this estimate does not apply.
    is_manual: bool
    adapter: float = 0  # The room for a LoRA adapter.

    @classmethod
    def of(cls, model: Any, settings: ReplicaConfig, weights: int | None = None) -> Self:
        """`model` is a transformers config, and `weights` is its parameter count, if known."""
        weights = weights or SavedNames(model).layout(torch.bfloat16).nbytes // 2
        text = model.get_text_config()
        options = settings.vllm_options
        itemsize = 4 if settings.dtype == "float32" else 2
        tensor = options["tensor_parallel_size"]
        pipeline = options.get("pipeline_parallel_size", 1)
        cache_itemsize = 1 if str(options.get("kv_cache_dtype")).startswith("fp8") else itemsize
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        # A model's last layers may read the caches of earlier ones.
        caching_layers = len(kinds) - (getattr(text, "num_kv_shared_layers", None) or 0)
        caches = []
        for index, kind in enumerate(kinds[:caching_layers]):
            if kind in _CACHING_KINDS:
                layer = text.per_layer_config[index] if text.is_heterogeneous else text
                window = getattr(layer, "sliding_window", None) if kind == "sliding_attention" else None
                caches.append(LayerCache(_cache_width(layer, tensor) * cache_itemsize / pipeline, window))
        is_quantized = options.get("quantization") or getattr(model, "quantization_config", None)
        return cls(
            # A quantized weight is counted as half a byte, the least possible, so a model that fits is never refused.
            weights=weights * (0.5 if is_quantized else itemsize) / (tensor * pipeline),
            caches=tuple(caches),
            vocabulary=text.vocab_size,
            batch_limit=options.get("max_num_seqs"),
            is_manual=any("offload" in name or name in _CACHE_SIZES for name in options),
        )

    def cache_for(self, tokens: int) -> float:
        return sum(cache.bytes_per_token * min(tokens, cache.window or tokens) for cache in self.caches)

    def minimum(self, context: int) -> float:
        """vLLM refuses to start unless the weights and the KV cache of one full context fit."""
        return self.weights + self.cache_for(context)

    def batch_size(self, card: float) -> int:
        return self.batch_limit or (1024 if card >= _LARGE_CARD else 256)

    def working(self, card: float) -> float:
        return self.adapter + _CONTEXT + _LOGIT_COPIES * 4 * self.vocabulary * self.batch_size(card)


def _cache_width(layer: Any, tensor_parallel_size: int) -> int:
    """Returns the elements that one GPU caches for a token, in a layer with the config `layer`."""
    # Multi-head latent attention caches one vector per token, which is not split across GPUs.
    if getattr(layer, "kv_lora_rank", None):
        return int(layer.kv_lora_rank + layer.qk_rope_head_dim)
    heads = getattr(layer, "num_attention_heads", None) or 1
    own_heads = max((getattr(layer, "num_key_value_heads", None) or heads) // tensor_parallel_size, 1)
    return int(2 * own_heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads))
