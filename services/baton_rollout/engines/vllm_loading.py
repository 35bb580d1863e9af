"""Loading a snapshot into a vLLM worker's model, and proving that it replaced every parameter.

vLLM reloads a layer once its weight loaders have been given all of it. For a layer that got less it at most logs a
warning, and serves the old weights or uninitialized memory.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import layerwise, meta
from vllm.model_executor.model_loader.reload.utils import get_layer_tensors, get_tensor_load_numel

Tensors = Iterable[tuple[str, torch.Tensor]]


@contextlib.contextmanager
def without_lora_wrappers(model: torch.nn.Module) -> Iterator[None]:
    """Removes vLLM's LoRA wrappers for a while, since they change the parameter names that loaders look up."""
    wrapped = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, BaseLinearLayerWithLoRA | FusedMoEWithLoRA)
    ]
    for parent, name, wrapper in wrapped:
        setattr(parent, name, wrapper.base_layer)
    try:
        yield
    finally:
        for parent, name, wrapper in wrapped:
            setattr(parent, name, wrapper)


def reload(model: Any, reload_weights: Callable[..., None], tensors: Tensors) -> list[str]:
    """Returns the parameters that were not fully replaced. If there are any, the model is unusable."""
    if getattr(getattr(model, "config", None), "model_type", None) == "gpt_oss":
        tensors = _for_gpt_oss(tensors)
    # vLLM does not track writes to its `SKIP_TENSORS`, so they are filled with NaN here. Any that still holds NaN after
    # the load was missed.
    in_place = {}
    for name, parameter in model.named_parameters():
        if name.rpartition(".")[2] in meta.SKIP_TENSORS and parameter.is_floating_point():
            in_place[name] = parameter.data.fill_(torch.nan)
    # A tied LM head needs no load, since it is the same tensor as the embeddings.
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    load_weights = model.load_weights
    unloaded = list[str]()

    def load_and_count(weights: Tensors) -> Any:
        loaded = load_weights(weights)
        # Incomplete parameters are collected now, because vLLM then clears its counts of the elements that it loaded.
        unloaded.extend(name for name in _incomplete_parameters(model) if name not in tied)
        return loaded

    model.load_weights = load_and_count
    try:
        reload_weights(weights_iterator=tensors, is_checkpoint_format=True)
    finally:
        del model.load_weights
    flags = torch.stack([tensor.isnan().any() for tensor in in_place.values()]).tolist() if in_place else []
    return unloaded + [name for name, has_nan in zip(in_place, flags, strict=True) if has_nan]


def _incomplete_parameters(model: torch.nn.Module) -> Iterator[str]:
    for path, layer in model.named_modules():
        info = layerwise.get_layerwise_info(layer)
        # Skip fully loaded layers, and attention layers: published weights never include their KV cache scales.
        if not info.can_load() or layerwise.is_deferred_attention_layer(layer):
            continue
        given = {name for name, _ in info.loaded_weights}
        wanted = given | {name for name, _ in layer.named_parameters(recurse=False) if name not in meta.SKIP_TENSORS}
        # An embedding arrives whole, but looks incomplete because vLLM pads the vocabulary.
        if given and isinstance(layer, VocabParallelEmbedding):
            continue
        if info.load_numel < sum(get_tensor_load_numel(get_layer_tensors(layer)[name]) for name in wanted):
            yield from (f"{path}.{name}" for name in sorted(wanted - given or wanted))


def _for_gpt_oss(tensors: Tensors) -> Tensors:
    """vLLM's reload would lose gpt-oss's attention sinks and stacked experts, which bypass its weight loaders.

    So the experts are split into single tensors, which do use the loaders, and the sinks are written in place.
    """
    meta.SKIP_TENSORS.add("sinks")
    meta.SKIP_LOAD_TENSORS.add("sinks")

    def split() -> Tensors:
        for name, tensor in tensors:
            owner, _, kind = name.rpartition(".")
            if owner.endswith(".experts"):
                yield from ((f"{owner}.{number}.{kind}", expert) for number, expert in enumerate(tensor))
            else:
                yield name, tensor

    return split()
