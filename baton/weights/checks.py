"""Checks of a publisher's tensors against the served model's layout. Each refusal names the tensor."""

from collections.abc import Iterable

import torch

from baton.errors import BatonError, Code
from baton.weights.layout import Extent, Layout


class TensorNames:
    """The tensors that have been given so far."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._given: dict[str, int] = {}

    def admit(self, name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> int:
        """Returns its index in the layout. `tensor` may be only a part of one that has this shape."""
        if name not in self._layout.index:
            raise _refusal(name, f"is not in the served model, whose names are like {self._layout.specs[0].name!r}")
        if name in self._given:
            raise _refusal(name, "was given twice")
        index = self._given[name] = self._layout.index[name]
        spec = self._layout.specs[index]
        if shape != spec.shape:
            raise _refusal(name, f"has shape {list(shape)}, but the served model has {list(spec.shape)}")
        if tensor.is_floating_point() != spec.dtype.is_floating_point:
            raise _refusal(name, f"is {tensor.dtype}, but the served model has {spec.dtype}")
        if tensor.is_meta:
            raise _refusal(name, "is on the meta device and has no values")
        return index

    def broken_tie(self, name: str) -> BatonError:
        twin = next(other for other, index in self._given.items() if index == self._given[name])
        return _refusal(name, f"differs from {twin!r}, but the served model ties the two")


def require_all(layout: Layout, extents: Iterable[Extent]) -> None:
    if missing := [layout.specs[index].name for index in layout.gaps(extents)]:
        raise _refusal(missing[0], f"is missing, and {len(missing) - 1} more" if len(missing) > 1 else "is missing")


def not_finite(name: str, dtype: torch.dtype) -> BatonError:
    return _refusal(name, f"holds NaN or infinity as {dtype}")


def _refusal(name: str, problem: str) -> BatonError:
    return BatonError(f"tensor {name!r} {problem}", Code.REFUSED)
