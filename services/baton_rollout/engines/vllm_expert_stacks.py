"""Hands a layer's experts to vLLM's loader together.

A reload runs the loader twice for each tensor, once only to count its elements. With the 18,432 matrices of
Qwen3-30B-A3B's experts, that is seconds of Python in which the replica generates nothing. The loader also takes all
of a worker's experts as one stack. It then still cuts out the worker's part, and the elements are still counted.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

_PARAMETERS = ("w13_weight", "w2_weight")
_ELSEWHERE = -1  # The place of an expert that another worker has.


class _Cut(NamedTuple):
    """The arguments of `Tensor.narrow`."""

    dim: int
    start: int
    length: int


class _Stack(torch.Tensor):
    """Matrices of one shape, seen as one tensor. It can be narrowed and copied from; any other use of its values fails.

    A real stack would copy them all on the host, out of the page-locked snapshot.
    """

    matrices: Sequence[torch.Tensor]
    cuts: Sequence[_Cut]

    @classmethod
    def of(cls, matrices: Sequence[torch.Tensor]) -> "_Stack":
        first = matrices[0]
        stack = torch.empty(len(matrices), *first.shape, dtype=first.dtype, device="meta").as_subclass(cls)
        stack.matrices = matrices
        stack.cuts = []
        return stack

    def narrow(self, dim: Any, start: Any, length: Any) -> "_Stack":
        if start == 0 and length == self.shape[dim]:
            return self
        narrowed: Any = super().narrow(dim, start, length)
        narrowed.matrices = self.matrices
        narrowed.cuts = [*self.cuts, _Cut(dim % self.ndim - self.ndim, start, length)]
        return narrowed  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.copy_ or args[0].is_meta:
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        target, stack = args
        for place, matrix in zip(target.unbind(), stack.matrices, strict=True):
            part = matrix
            for cut in stack.cuts:
                part = part.narrow(*cut)
            place.copy_(part)
        return target


class _Arrival(NamedTuple):
    """One expert's matrix, with the expert's number among those of all workers."""

    expert: int
    matrix: torch.Tensor


class _Collector:
    """Stands in for a parameter's loader, and calls it once a projection has come for each of the worker's experts."""

    def __init__(self, layer: Any, parameter: Any) -> None:
        self._parameter = parameter
        self._loader = parameter.weight_loader
        self._place_of = layer.expert_map_manager.map_global_to_local
        self._place_count = len(parameter)
        self._held: defaultdict[tuple[str, str], dict[int, _Arrival]] = defaultdict(dict)

    def __enter__(self) -> None:
        # vLLM knows its counting loader by its name, and would put a second one around a loader with another name.
        self._parameter.weight_loader = functools.update_wrapper(functools.partial(self._collect), self._loader)

    def __exit__(self, *_: object) -> None:
        self._parameter.weight_loader = self._loader

    def load_leftovers(self) -> None:
        """Loads singly what made no whole stack, so that vLLM's count shows what is missing."""
        for (weight_name, shard_id), arrivals in self._held.items():
            for expert, matrix in arrivals.values():
                self._loader(self._parameter, matrix, weight_name, shard_id, expert)

    def _collect(
        self,
        param: torch.Tensor,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> Any:
        """It has the arguments of vLLM's loader. Returns whether the expert is this worker's."""
        if loaded_weight.ndim != 2:
            return self._loader(param, loaded_weight, weight_name, shard_id, expert_id, return_success)
        place = self._place_of(expert_id)
        if place == _ELSEWHERE:
            return False
        arrivals = self._held[weight_name, shard_id]
        arrivals[place] = _Arrival(expert_id, loaded_weight)
        if len(arrivals) < self._place_count:
            return True
        del self._held[weight_name, shard_id]
        stack = _Stack.of([arrivals[place].matrix for place in range(self._place_count)])
        return self._loader(param, stack, weight_name, shard_id, expert_id, return_success)


def _takes_stacks(layer: torch.nn.Module) -> bool:
    """Only vLLM's common loader does. Some models, such as gpt-oss, have their own, and so has its load balancing."""
    if not isinstance(layer, RoutedExperts) or type(layer).weight_loader is not RoutedExperts.weight_loader:
        return False
    return not layer.moe_config.moe_parallel_config.enable_eplb


@contextlib.contextmanager
def experts_stacked(model: torch.nn.Module) -> Iterator[None]:
    """Use it around `model.load_weights`, within a reload."""
    collectors = []
    for layer in model.modules():
        if _takes_stacks(layer):
            for name, parameter in layer.named_parameters(recurse=False):
                if name in _PARAMETERS:
                    collectors.append(_Collector(layer, parameter))
    with contextlib.ExitStack() as exits:
        for collector in collectors:
            exits.enter_context(collector)
        yield
    for collector in collectors:
        collector.load_leftovers()
