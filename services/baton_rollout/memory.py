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
_CONTEXT, _LOGIT_COPIES = 1.5 * GB, 8
_CACHE_SIZES = ("kv_cache_memory_bytes", "num_gpu_blocks_override")


@dataclass(frozen=True)
class ReplicaMemory:
    """All sizes are bytes on one GPU."""

    weights: float
    windows: tuple[int | None, ...]  # For each layer that has a KV cache, the most tokens that it keeps.
    per_token: float  # KV cache bytes per token and layer.
    vocabulary: int
    batch_limit: int | None
    # True if vLLM's options set the KV cache's size or offload weights, so that this estimate does not apply.
    is_manual: bool

    @classmethod
    def of(cls, model: Any, settings: ReplicaConfig, weights: int | None = None) -> Self:
        """`model` is a transformers config, and `weights` is its parameter count, if known."""
        weights = weights or SavedNames(model).layout(torch.bfloat16).nbytes // 2
        text, options = model.get_text_config(), settings.vllm_options
        itemsize = 4 if settings.dtype == "float32" else 2
        tensor, pipeline = options["tensor_parallel_size"], options.get("pipeline_parallel_size", 1)
        heads = getattr(text, "num_attention_heads", None) or 1
        # Multi-head latent attention caches one vector per token, which is not split across GPUs.
        if latent := getattr(text, "kv_lora_rank", None):
            width = latent + text.qk_rope_head_dim
        else:
            own_heads = max((getattr(text, "num_key_value_heads", None) or heads) // tensor, 1)
            width = 2 * own_heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
        window = getattr(text, "sliding_window", None)
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        known = {"full_attention": None, "chunked_attention": None, "sliding_attention": window}
        cache_itemsize = 1 if str(options.get("kv_cache_dtype")).startswith("fp8") else itemsize
        is_quantized = options.get("quantization") or getattr(model, "quantization_config", None)
        return cls(
            # A quantized weight is counted as half a byte, the least possible, so a model that fits is never refused.
            weights=weights * (0.5 if is_quantized else itemsize) / (tensor * pipeline),
            windows=tuple(known[kind] for kind in kinds if kind in known),
            per_token=width * cache_itemsize / pipeline,
            vocabulary=text.vocab_size,
            batch_limit=options.get("max_num_seqs"),
            is_manual=any("offload" in name or name in _CACHE_SIZES for name in options),
        )

    def cache_for(self, tokens: int) -> float:
        return self.per_token * sum(min(tokens, window or tokens) for window in self.windows)

    def minimum(self, context: int) -> float:
        """vLLM refuses to start unless the weights and the KV cache of one full context fit."""
        return self.weights + self.cache_for(context)

    def batch_size(self, card: float) -> int:
        return self.batch_limit or (1024 if card >= _LARGE_CARD else 256)

    def working(self, card: float) -> float:
        return _CONTEXT + _LOGIT_COPIES * 4 * self.vocabulary * self.batch_size(card)
