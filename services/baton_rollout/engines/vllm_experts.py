"""Hands a layer's experts to vLLM's loader together.

A reload runs the loader twice for each tensor, once only to count its elements. With the 18,432 matrices of
Qwen3-30B-A3B's experts, that is seconds of Python in which the replica generates nothing. The loader also takes all
of a worker's experts as one stack. It then still cuts out the worker's part, and its elements are still counted.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

_PARAMETERS = ("w13_weight", "w2_weight")


class _Stack(torch.Tensor):
    """Matrices of one shape, seen as one tensor. It can be narrowed and copied from; any other use of its values fails.

    A real stack would copy them all on the host, out of the page-locked snapshot.
    """

    matrices: Sequence[torch.Tensor]

    @classmethod
    def of(cls, matrices: Sequence[torch.Tensor]) -> "_Stack":
        first = matrices[0]
        stack = torch.empty(len(matrices), *first.shape, dtype=first.dtype, device="meta").as_subclass(cls)
        stack.matrices = matrices
        return stack

    def narrow(self, dim: Any, start: Any, length: Any) -> "_Stack":
        if length == self.shape[dim]:
            return self
        return _Stack.of([matrix.narrow(dim - 1, start, length) for matrix in self.matrices])

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.copy_ and not args[0].is_meta:
            target, stack = args
            for place, matrix in zip(target.unbind(), stack.matrices, strict=True):
                place.copy_(matrix)
            return target
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class _Collector:
    """Stands in for the loader of one parameter, and calls it once it has a projection of all the worker's experts."""

    def __init__(self, layer: Any, parameter: Any) -> None:
        self.loader: Callable[..., Any] = parameter.weight_loader
        self._parameter = parameter
        # An expert's place in the parameter is -1 if another worker has it.
        self._places = list(range(len(parameter))) if layer.expert_map is None else layer.expert_map.tolist()
        # For each projection, the expert and the matrix that have come for each place.
        self._held: defaultdict[tuple[str, str], dict[int, tuple[int, torch.Tensor]]] = defaultdict(dict)
