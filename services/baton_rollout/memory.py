"""An estimate of what a replica needs on each of its GPUs, from the model's config alone."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from baton.model import pretrained
from baton.types import GB
from baton_rollout.config import ReplicaConfig

DEFAULT_SHARE = 0.92  # vLLM's default `gpu_memory_utilization`.
# On a GPU of at least this size that is no A100, vLLM runs 1,024 requests at once and not 256.
_LARGE_CARD = 70 * GB
# Allowances for the CUDA context, graphs and activations, and for the sampler's copies of each request's logits.
_CONTEXT = 1.5 * GB
_LOGIT_COPIES = 8
_CACHE_SIZES = ("kv_cache_memory_bytes", "num_gpu_blocks_override")
_CACHING_KINDS = ("full_attention", "chunked_attention", "sliding_attention", "hybrid")
# The tokens of a block are a multiple of these, under ordinary and under latent attention.
_BLOCK_ALIGNMENT = 16
_LATENT_BLOCK_ALIGNMENT = 128


@dataclass(frozen=True)
class Card:
    """A GPU. One without a name is taken for an H100's kind."""

    memory: float
    name: str = ""

    @property
    def default_batch(self) -> int:
        return 1024 if self.memory >= _LARGE_CARD and "a100" not in self.name.lower() else 256


@dataclass(frozen=True)
class ServedSizes:
    """A model's sizes in tensor elements, which no setting changes. Reading them builds the model without weights."""

    config: Any
    # Each counts the tensors of each size. Quantization shrinks the decoder's `matrices`, and not the `others`.
    matrices: Counter[int]
    others: Counter[int]
    largest_layer: int
    recurrent_layers: int
    # What a recurrent layer keeps for a request, however long it is.
    convolution_state: int
    recurrent_state: int

    @classmethod
    def of(cls, config: Any) -> Self:
        with torch.device("meta"):
            model = pretrained.model_class(config)._from_config(copy.deepcopy(config))
        decoder = model.get_decoder()
        in_matrices: set[nn.Parameter] = set()
        for module in decoder.modules():
            if not isinstance(module, nn.Embedding | nn.Conv1d) and module is not model.get_output_embeddings():
                in_matrices.update(weight for weight in module.parameters(recurse=False) if weight.ndim > 1)
        recurrent = [module for module in decoder.modules() if _convolutions_of(module)]
        return cls(
            config=config,
            matrices=Counter(weight.numel() for weight in in_matrices),
            others=Counter(weight.numel() for weight in model.parameters() if weight not in in_matrices),
            largest_layer=max(map(_layer_size, model.modules())),
            recurrent_layers=len(recurrent),
            convolution_state=max(map(_convolution_state, recurrent), default=0),
            recurrent_state=max(map(_recurrent_state, recurrent), default=0),
        )


@dataclass(frozen=True)
class LayerCache:
    """The KV cache of one layer, on one GPU."""

    bytes_per_token: float
    window: int | None  # The most tokens that it keeps.


@dataclass(frozen=True)
class StateBlocks:
    """How vLLM cuts a hybrid's cache. A block holds a request's state, or some tokens' keys, for a group of layers."""

    size: float
    tokens: int
    per_request: int  # The blocks that a request's states take.

    @classmethod
    def of(cls, sizes: ServedSizes, caches: list[LayerCache], options: dict[str, Any], itemsize: int) -> Self:
        text = sizes.config.get_text_config()
        of_model = getattr(text, "mamba_ssm_dtype", None) or getattr(text, "mamba_ssm_cache_dtype", None)
        stated = options.get("mamba_ssm_cache_dtype") or of_model
        state_itemsize = 2 if stated in ("bfloat16", "float16") else 4  # Some models' default is float32.
        state = sizes.convolution_state * itemsize + sizes.recurrent_state * state_itemsize
        page = state / (options["tensor_parallel_size"] * options.get("pipeline_parallel_size", 1))
        tokens = 1
        group = sizes.recurrent_layers
        if caches:
            # The state is padded to the size of a whole number of tokens.
            per_token = max(cache.bytes_per_token for cache in caches)
            alignment = _LATENT_BLOCK_ALIGNMENT if getattr(text, "kv_lora_rank", None) else _BLOCK_ALIGNMENT
            tokens = alignment * math.ceil(page / (alignment * per_token))
            page = tokens * per_token
            fewer, more = sorted([len(caches), sizes.recurrent_layers])
            group = more if more < 1.5 * fewer else fewer
        # For the prefix cache, a request keeps a second state.
        copies = 1 if options.get("enable_prefix_caching") is False else 2
        return cls(page * group, tokens, copies * math.ceil(sizes.recurrent_layers / group))


@dataclass(frozen=True)
class ReplicaMemory:
    """All sizes are bytes for one GPU."""

    weights: float
    reload: float  # An update builds each layer anew beside the old one, outside vLLM's share of the GPU.
    asleep: float  # The weights' copy in host memory.
    caches: tuple[LayerCache, ...]
    states: StateBlocks | None
    vocabulary: int
    batch_limit: int | None
    has_graphs: bool
    # True if vLLM's options set the KV cache's size or offload weights, so that this estimate does not apply.
    is_manual: bool
    adapter: float = 0  # The room for a LoRA adapter.

    @classmethod
    def of(cls, sizes: ServedSizes, settings: ReplicaConfig) -> Self:
        options = settings.vllm_options
        itemsize = 4 if settings.dtype == "float32" else 2
        tensor = options["tensor_parallel_size"]
        pipeline = options.get("pipeline_parallel_size", 1)
        matrix_itemsize = _matrix_itemsize(sizes.config, settings, itemsize)
        weights = 0.0
        asleep = 0.0
        for tensors, element in ((sizes.matrices, matrix_itemsize), (sizes.others, itemsize)):
            for elements, count in tensors.items():
                size = max(elements * element / tensor, 1)
                weights += count * size / pipeline
                asleep += count * 2 ** math.ceil(math.log2(size)) / pipeline  # torch rounds page-locked memory up.
        # A layer is loaded whole before it is quantized.
        reload_itemsize = itemsize + (matrix_itemsize if matrix_itemsize < itemsize else 0)
        caches = _layer_caches(sizes.config.get_text_config(), options, itemsize)
        return cls(
            weights=weights,
            reload=sizes.largest_layer * reload_itemsize / tensor,
            asleep=asleep,
            caches=tuple(caches),
            states=StateBlocks.of(sizes, caches, options, itemsize) if sizes.recurrent_layers else None,
            vocabulary=sizes.config.get_text_config().vocab_size,
            batch_limit=options.get("max_num_seqs"),
            has_graphs=not options.get("enforce_eager"),
            is_manual=any("offload" in name or name in _CACHE_SIZES for name in options),
        )

    def cache_for(self, tokens: int) -> float:
        """Returns what one request of so many tokens takes."""
        size = 0.0
        if self.states is not None:
            size = self.states.per_request * self.states.size
            tokens = self.states.tokens * math.ceil(tokens / self.states.tokens)
        return size + sum(cache.bytes_per_token * min(tokens, cache.window or tokens) for cache in self.caches)

    def minimum(self, context: int) -> float:
        """vLLM refuses to start unless the weights and the KV cache of one full context fit."""
        return self.weights + self.cache_for(context)

    def states_for(self, batch: int) -> float:
        """With CUDA graphs, vLLM refuses to start a hybrid whose cache has fewer blocks than its batch has requests."""
        return batch * self.states.size if self.states is not None and self.has_graphs else 0

    def batch_size(self, card: Card) -> int:
        return self.batch_limit or card.default_batch

    def working(self, card: Card) -> float:
        return self.adapter + _CONTEXT + _LOGIT_COPIES * 4 * self.vocabulary * self.batch_size(card)


def _matrix_itemsize(model: Any, settings: ReplicaConfig, itemsize: int) -> float:
    method = settings.quantized_as
    stored = getattr(model, "quantization_config", None)
    if not (method or stored):
        return itemsize
    # Any other is counted as half a byte, the least possible, so that a model that fits is never refused.
    return 1 if "fp8" in str(method or stored) else 0.5


def _layer_caches(text: Any, options: dict[str, Any], itemsize: int) -> list[LayerCache]:
    cache_itemsize = 1 if str(options.get("kv_cache_dtype")).startswith("fp8") else itemsize
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    # A model's last layers may read the caches of earlier ones.
    caching_layers = len(kinds) - (getattr(text, "num_kv_shared_layers", None) or 0)
    caches = []
    for index, kind in enumerate(kinds[:caching_layers]):
        if kind in _CACHING_KINDS:
            layer = text.per_layer_config[index] if text.is_heterogeneous else text
            window = getattr(layer, "sliding_window", None) if kind == "sliding_attention" else None
            width = _cache_width(layer, options["tensor_parallel_size"])
            caches.append(LayerCache(width * cache_itemsize / options.get("pipeline_parallel_size", 1), window))
    return caches


def _cache_width(layer: Any, tensor_parallel_size: int) -> int:
    """Returns the elements that one GPU caches for a token, in a layer with the config `layer`."""
    # Multi-head latent attention caches one vector per token, which is not split across GPUs.
    if getattr(layer, "kv_lora_rank", None):
        return int(layer.kv_lora_rank + layer.qk_rope_head_dim)
    heads = getattr(layer, "num_attention_heads", None) or 1
    own_heads = max((getattr(layer, "num_key_value_heads", None) or heads) // tensor_parallel_size, 1)
    return int(2 * own_heads * (getattr(layer, "head_dim", None) or layer.hidden_size // heads))


def _layer_size(module: nn.Module) -> int:
    """Returns the weights that vLLM loads as one layer. It joins up to three of a module's linear layers into one."""
    own = sum(weight.numel() for weight in module.parameters(recurse=False))
    linear = [child for child in module.children() if isinstance(child, nn.Linear)]
    by_input = Counter[int]()
    for layer in linear:
        by_input[layer.in_features] += layer.weight.numel()
    return max([own, *by_input.values()])


def _convolutions_of(module: nn.Module) -> list[nn.Conv1d]:
    """Linear attention and Mamba both start with a convolution over the last tokens, for each channel apart."""
    return [child for child in module.children() if isinstance(child, nn.Conv1d) and child.groups > 1]


def _convolution_state(layer: nn.Module) -> int:
    return sum(conv.in_channels * (conv.kernel_size[0] - 1) for conv in _convolutions_of(layer))


def _recurrent_state(layer: nn.Module) -> int:
    """The state has a vector for each channel of the layer's values."""
    output = getattr(layer, "out_proj", None) or getattr(layer, "o_proj", None)
    lengths = [getattr(layer, name, 0) for name in ("head_k_dim", "ssm_state_size", "head_dim")]
    return int(getattr(output, "in_features", 0) * next(filter(None, lengths), 0))
