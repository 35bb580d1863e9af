"""Reads a module or (name, tensor) pairs one layer at a time, as whole tensors or as this rank's shards.

Reading a sharded model is collective: every rank must iterate to the end.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from baton.errors import BatonError, Code
from baton.weights import ranks
from baton.weights.capturing import lora

NamedTensor = tuple[str, torch.Tensor]
Weights = nn.Module | Mapping[str, torch.Tensor] | Iterable[NamedTensor]

_WRAPPER_NAMES = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_LAYER = re.compile(r"(.*?\.\d+)\.")


class Shard(NamedTuple):
    """Consecutive rows of a tensor. `shape` is the shape of the whole tensor."""

    name: str
    values: torch.Tensor
    shape: tuple[int, ...]
    first_row: int

    @classmethod
    def whole(cls, name: str, tensor: torch.Tensor) -> "Shard":
        return cls(name, tensor, tuple(tensor.shape), 0)


class TensorReader:
    """Reads a model's tensors under their saved names, whatever wraps or shards it."""

    def __init__(self, stored: Mapping[str, tuple[int, ...]] | None = None, names: Any = None) -> None:
        """Tensors get the names and shapes in `stored`, or those that `names`, a `SavedNames`, gives them."""
        self._stored = stored or {}
        self._names = names
        self._converter: tuple[Any, Any] | None = None

    def read(
        self, weights: Weights, dtype: torch.dtype | None = None, loss: lora.MergeLoss | None = None
    ) -> Iterator[NamedTensor]:
        """Yields whole tensors on every rank. Shards are cast to `dtype`, if given, before they are gathered.

        LoRA adapters are merged into the base weights, and `loss` records the merge's rounding error.
        """
        for layer, names, adapters in self._layers_of(weights):
            yield from _gathered(layer, names, adapters, dtype, loss).items()

    def read_shards(
        self, weights: Weights, dtype: torch.dtype | None, writers: Collection[int], loss: lora.MergeLoss | None = None
    ) -> Iterator[Shard]:
        """Yields each part of the weights on exactly one of the ranks in `writers`, which must include rank 0.

        A tensor is gathered to rank 0 if it has a shard on a rank outside `writers`, or can only be converted whole.
        """
        for layer, names, adapters in self._layers_of(weights):
            yield from _shards(layer, names, adapters, dtype, writers, loss)

    def read_base_shards(self, weights: Weights, dtype: torch.dtype | None) -> Iterator[Shard]:
        for layer, names, adapters in self._layers_of(weights):
            yield from _shards(lora.base_of(layer, adapters), names, {}, dtype, range(ranks.world_size()), None)

    def read_adapter(self, weights: Weights) -> dict[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        if not isinstance(weights, nn.Module):
            return found
        adapted = lora.adapters_in(_unwrap(weights).named_modules(), _plain_name)
        if not any(weight.changes for weight in adapted.values()):
            return found
        for layer, names, adapters in self._layers_of(weights):
            base = lora.base_of(layer, adapters)
            saved_names = names.renamings(base) if names else {name: name for name in base}
            found |= lora.adapter_of(layer, adapters, saved_names, functools.partial(_whole, dtype=None))
        return found

    def adapted_names(self, model: nn.Module) -> set[str]:
        """Returns the saved names of the tensors that `read` merges a LoRA adapter into."""
        found: set[str] = set()
        for layer, names, adapters in self._layers_of(model):
            weights = {}
            for name, tensor in lora.base_of(layer, adapters).items():
                weights[name] = torch.empty(tensor.shape, device="meta")
            adapted = lora.changed(weights, adapters)
            if not adapted:
                continue
            stacks = {name: weights[name] for name, weight in adapted.items() if weight.experts}
            found.update(names.convert(stacks))
            linear = adapted.keys() - stacks.keys()
            renamed = names.renamings(weights)
            if linear <= renamed.keys():
                found.update(renamed[name] for name in linear)
            else:  # An adapted tensor is split or joined, so it may be in any tensor of its layer.
                found.update(names.convert(weights))
        return found

    def _layers_of(self, weights: Weights) -> Iterator[tuple[dict[str, Any], Any, Any]]:
        if not isinstance(weights, nn.Module):
            for item in weights.items() if isinstance(weights, Mapping) else weights:
                if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[1], torch.Tensor)):
                    raise BatonError(f"expected (name, tensor) pairs, got {type(item).__name__}", Code.REFUSED)
                yield {self._name_of_pair(item[0]): item[1]}, None, None
            return
        module = _unwrap(weights)
        parts = dict(module.named_modules())
        has_fsdp1 = any(isinstance(part, FullyShardedDataParallel) for part in parts.values())
        layers = _fsdp1_layers(module) if has_fsdp1 else _layers(module)
        config = getattr(module, "config", None) if hasattr(module, "save_pretrained") else None
        names = self._names or (self._saved_names(config) if config else None)
        adapters = lora.adapters_in(parts.items(), _plain_name)
        for layer in layers:
            yield {_plain_name(name): tensor for name, tensor in layer}, names, adapters

    def _name_of_pair(self, given: str) -> str:
        """Some checkpoints, such as GPT-2's, lack the first part of the names that `save_pretrained` writes."""
        name = _plain_name(given)
        shorter = name.partition(".")[2]
        return shorter if name not in self._stored and shorter in self._stored else name

    def _saved_names(self, config: Any) -> Any:
        from baton.weights.capturing.saved_names import SavedNames  # This imports transformers, which is slow.

        if self._converter is None or self._converter[0] is not config:
            self._converter = config, SavedNames(config, self._stored)
        return self._converter[1]


@functools.cache
def _plain_name(name: str) -> str:
    return _WRAPPER_NAMES.sub("", name)


def _unwrap(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        elif hasattr(type(module), "get_base_model"):
            module = module.get_submodule("base_model.model")
        else:
            return module


def _shards(
    layer: dict[str, Any],
    names: Any,
    adapters: Any,
    dtype: torch.dtype | None,
    writers: Collection[int],
    loss: lora.MergeLoss | None,
) -> Iterator[Shard]:
    sharded = {name: tensor for name, tensor in layer.items() if _can_stay_sharded(tensor, writers) and not adapters}
    renamed = names.renamings(layer) if names and sharded else {name: name for name in sharded}
    for name, tensor in sharded.items():
        if name in renamed or (names and (names.swaps_within_rows(name) or names.splits_experts(name, tensor.shape))):
            del layer[name]
            if ranks.rank() in _holders(tensor.device_mesh, tensor.placements):
                yield from _own_shards(name, tensor, renamed.get(name), names)
    wholes = _gathered(layer, names, adapters, dtype, loss)
    yield from (Shard.whole(name, whole) for name, whole in wholes.items() if ranks.is_leader())


def _gathered(
    layer: dict[str, Any], names: Any, adapters: Any, dtype: torch.dtype | None, loss: lora.MergeLoss | None
) -> dict[str, torch.Tensor]:
    # With a LoRA adapter, tensors are not cast to `dtype` before the merge, since rounding could erase a small update.
    tensors = {name: _whole(tensor, None if adapters else dtype) for name, tensor in layer.items()}
    tensors = lora.merged(tensors, adapters, loss) if adapters else tensors
    return names.convert(tensors) if names and tensors else tensors


@functools.lru_cache(maxsize=16)
def _holders(mesh: DeviceMesh, placements: tuple[Placement, ...]) -> frozenset[int]:
    """Returns the ranks whose shards together form one full copy of a tensor.

    The set is empty unless the tensor is replicated or split by rows. It is cached, since listing a mesh's ranks is
    slow.
    """
    if any(placement.is_partial() or getattr(placement, "dim", 0) for placement in placements):
        return frozenset()
    first_copy = tuple(0 if placement.is_replicate() else slice(None) for placement in placements)
    return frozenset(mesh.mesh[first_copy].flatten().tolist())


def _can_stay_sharded(tensor: torch.Tensor, writers: Collection[int]) -> bool:
    if not isinstance(tensor, DTensor):
        return False
    # If ranks hold copies of a tensor on separate device meshes, only the mesh with rank 0 writes its copy.
    holders = _holders(tensor.device_mesh, tensor.placements)
    return 0 in holders and holders.issubset(writers)


def own_rows(tensor: torch.Tensor) -> range:
    """Returns the range of dimension 0 that this rank holds."""
    if not isinstance(tensor, DTensor):
        return range(len(tensor))
    return _rows(tensor.device_mesh, tensor.placements, tensor.shape)


@functools.lru_cache(maxsize=256)
def _rows(mesh: DeviceMesh, placements: tuple[Placement, ...], shape: torch.Size) -> range:
    sizes, offsets = compute_local_shape_and_global_offset(shape, mesh, placements) if shape else ([0], [0])
    return range(offsets[0], offsets[0] + sizes[0])


def _own_shards(name: str, tensor: DTensor, saved_name: str | None, names: Any) -> Iterator[Shard]:
    """Yields this rank's rows of a tensor.

    `saved_name` is None for a stack of MoE experts that is stored transposed, or with a tensor for each expert.
    """
    with torch.no_grad():
        first = own_rows(tensor).start
        local = tensor.to_local().detach()
    if saved_name is not None:
        yield Shard(saved_name, local, tuple(tensor.shape), first)
    elif names.swaps_within_rows(name):
        [(stored_name, rows)] = names.convert({name: local}).items()
        yield Shard(stored_name, rows, (len(tensor), *rows.shape[1:]), first)
    elif len(local):
        for expert_name, expert in names.convert_experts(name, local, first):
            yield Shard.whole(expert_name, expert)


def _whole(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    wanted = dtype if dtype and tensor.is_floating_point() else tensor.dtype
    shard: Any = tensor.to(tensor.device_mesh.device_type, wanted)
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
    """Yields copies of each FSDP unit's tensors, because the unit is resharded before the caller reads them."""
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
