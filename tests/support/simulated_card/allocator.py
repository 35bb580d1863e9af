"""Stands in for the allocator behind vLLM's sleep, and spoils the memory that the real one would give back."""

import contextlib
import dataclasses
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

SPOILED = 0xFF  # As a float of any width this is NaN, and as an integer -1.
_WOKEN_BY_NAME = ("weights", "kv_cache")  # Any wake brings back the other tags.


@dataclasses.dataclass
class _Allocation:
    """One storage on the card, and its copy on the host while it sleeps."""

    storage: weakref.ref
    tag: str
    is_asleep: bool = False
    copy: torch.UntypedStorage | None = None


class SleepAllocator:
    """It discards each storage on its own, where the real one keeps any that shares a segment with a kept one."""

    def __init__(self):
        self._allocations = {}
        self._tag = None

    def get_current_usage(self):
        return sum(storage.nbytes() for _, storage in self._living())

    def tag_of(self, tensor):
        """Returns the pool that holds `tensor`, or None."""
        storage = tensor.untyped_storage()
        allocation = self._allocations.get(id(storage))
        return allocation.tag if allocation and allocation.storage() is storage else None

    def add(self, tensor):
        storage = tensor.untyped_storage()
        self._allocations[id(storage)] = _Allocation(weakref.ref(storage), self._tag)

    @contextlib.contextmanager
    def use_memory_pool(self, tag=None):
        outer_tag = self._tag
        self._tag = tag or "default"
        try:
            with _Watcher(self) if outer_tag is None else contextlib.nullcontext():
                yield
        finally:
            self._tag = outer_tag

    def sleep(self, offload_tags=(), discardable=()):
        for allocation, storage in self._living():
            if allocation.is_asleep:
                continue
            is_discarded = allocation.tag == "weights" and storage.data_ptr() in discardable
            if allocation.tag in offload_tags and not is_discarded:
                allocation.copy = storage.clone()
            storage.fill_(SPOILED)
            allocation.is_asleep = True

    def wake_up(self, tags=None):
        for allocation, storage in self._living():
            if tags is None or allocation.tag in tags or allocation.tag not in _WOKEN_BY_NAME:
                if allocation.copy is not None:
                    storage.copy_(allocation.copy)
                allocation.copy = None
                allocation.is_asleep = False

    def _living(self):
        for allocation in list(self._allocations.values()):
            storage = allocation.storage()
            if storage is not None:
                yield allocation, storage


class _Watcher(TorchDispatchMode):
    """Tells the allocator of each new tensor that was asked for on the card, or computed from one that is there."""

    def __init__(self, allocator):
        super().__init__()
        self._allocator = allocator

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        inputs = _tensors_in((args, kwargs))
        device = kwargs.get("device")
        is_on_card = device.index is not None if device else any(map(self._allocator.tag_of, inputs))
        if is_on_card:
            old_storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
            for tensor in _tensors_in(result):
                if tensor.untyped_storage().data_ptr() not in old_storages:
                    self._allocator.add(tensor)
        return result


def _tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and not value.is_meta]
