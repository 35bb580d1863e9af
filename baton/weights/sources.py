"""Whole tensors from whatever a trainer has, one layer at a time.

Reading a sharded model is collective: every rank must iterate to the end.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from baton.errors import BatonError, Code
from baton.weights import lora

NamedTensor = tuple[str, torch.Tensor]
Weights = nn.Module | Mapping[str, torch.Tensor] | Iterable[NamedTensor]

_WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_LAYER = re.compile(r"(.*?\.\d+)\.")


def is_one_shot(weights: Weights) -> bool:
    return isinstance(weights, Iterator)


class TensorReader:
    def __init__(self) -> None:
        self._converter: tuple[Any, Any] | None = None

    def read(self, weights: Weights, dtype: torch.dtype | None = None) -> Iterator[NamedTensor]:
        """Shards are cast to `dtype`, if given, before they are gathered."""
        if isinstance(weights, nn.Module):
            yield from self._read_module(weights, dtype)
            return
        for item in weights.items() if isinstance(weights, Mapping) else weights:
            if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], torch.Tensor)):
                raise BatonError(f"expected (name, tensor) pairs, got {type(item).__name__}", Code.REFUSED)
            yield _plain_name(item[0]), _whole(item[1], dtype)

    def _read_module(self, wrapped: nn.Module, dtype: torch.dtype | None) -> Iterator[NamedTensor]:
        module = _unwrap(wrapped)
        layers = _fsdp1_layers(module) if FullyShardedDataParallel.fsdp_modules(module) else _layers(module)
        config = getattr(module, "config", None) if hasattr(module, "save_pretrained") else None
        adapters = lora.scales(module, _plain_name)
        for layer in layers:
            # An adapter is merged before any rounding, or a small change would vanish.
            tensors = {_plain_name(name): _whole(tensor, None if adapters else dtype) for name, tensor in layer}
            tensors = lora.merged(tensors, adapters) if adapters else tensors
            yield from (self._saved_names(config).convert(tensors) if config else tensors).items()

    def _saved_names(self, config: Any) -> Any:
        from baton.weights.saved_names import SavedNames  # transformers is slow to import.

        if self._converter is None or self._converter[0] is not config:
            self._converter = config, SavedNames(config)
        return self._converter[1]


def _plain_name(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


def _unwrap(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        elif hasattr(type(module), "get_base_model"):  # peft
            module = module.get_submodule("base_model.model")
        else:
            return module


def _whole(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    shard: Any = tensor.to(tensor.device_mesh.device_type, wanted)  # An offloaded shard gathers on its mesh.
    whole: torch.Tensor = shard.full_tensor()
    return whole


def _layers(module: nn.Module) -> Iterator[Iterable[NamedTensor]]:
    distinct: dict[int, NamedTensor] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor):
            distinct.setdefault(id(tensor), (name, tensor))

    def layer_of(item: NamedTensor) -> str:
        match = _LAYER.match(item[0])
        return match[1] if match else lora.owner_of(item[0])

    for _, layer in itertools.groupby(distinct.values(), layer_of):
        yield layer


def _fsdp1_layers(root: nn.Module) -> Iterator[Iterable[NamedTensor]]:
    """One FSDP unit at a time. Copies, because a unit is sharded again before its tensors are sent."""
    seen: set[int] = set()

    def own_tensors(module: nn.Module, prefix: str) -> Iterator[NamedTensor]:
        if not isinstance(module, FullyShardedDataParallel):
            buffers = {n: b for n, b in module._buffers.items() if n not in module._non_persistent_buffers_set}
            for name, tensor in (module._parameters | buffers).items():
                if tensor is not None and id(tensor) not in seen and name != "_flat_param":
                    seen.add(id(tensor))
                    yield prefix + name, tensor.detach().clone()
        for name, child in module._modules.items():
            if child is not None and not isinstance(child, FullyShardedDataParallel):
                yield from own_tensors(child, f"{prefix}{name}.")

    for path, unit in list(root.named_modules()):
        prefix = f"{path}." if path else ""
        seen.clear()
        if isinstance(unit, FullyShardedDataParallel):
            with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
                layer = list(own_tensors(unit, prefix))
            yield layer
        elif unit is root:
            yield list(own_tensors(unit, prefix))
