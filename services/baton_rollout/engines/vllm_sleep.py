"""Keeps through a sleep the tensors that a model holds as plain attributes, which no reload brings back."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch


class LooseTensors:
    """Host copies of all that `models` hold on `device`, but for their parameters, buffers and KV cache."""

    def __init__(self, models: Iterable[torch.nn.Module], device: torch.device) -> None:
        modules = [module for model in models for module in model.modules()]
        skipped = set[int]()
        for module in modules:
            # The KV cache is large, and has no memory yet when the copies are written back.
            others = [*module.parameters(recurse=False), *module.buffers(recurse=False), vars(module).get("kv_cache")]
            skipped.update(_address(tensor) for tensor in _tensors_in(others))
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        for tensor in _tensors_in(modules):
            if tensor.device.type == device.type and _address(tensor) not in skipped:
                skipped.add(_address(tensor))
                # The whole storage is copied, since views of it may overlap.
                memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                self._copies.append((memory, memory.to("cpu", copy=True)))

    def restore(self) -> None:
        """Call this before the reload, which computes some of them anew from the weights."""
        for memory, copy in self._copies:
            memory.copy_(copy)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors_in(roots: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Looks through containers, modules, and vLLM's own objects, such as a layer's kernel."""
    pending = list(roots)
    seen = set[int]()
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, dict):
            pending.extend(value.values())
        elif isinstance(value, list | tuple):
            pending.extend(value)
        elif isinstance(value, torch.nn.Module) or _is_vllms_helper(value):
            pending.extend(getattr(value, "__dict__", {}).values())


def _is_vllms_helper(value: Any) -> bool:
    home = type(value).__module__
    return home.startswith("vllm.") and not home.startswith("vllm.config")
