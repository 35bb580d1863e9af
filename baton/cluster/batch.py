"""Named columns of equal length, which a worker group cuts into a share for each rank."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch


class Batch:
    """Each column is a tensor, an array or a list. `len` counts rows."""

    def __init__(self, **columns: Any) -> None:
        for name, column in columns.items():
            if not isinstance(column, torch.Tensor | np.ndarray | list) or getattr(column, "ndim", 1) == 0:
                raise ValueError(f"column {name!r} must be a tensor, an array or a list, with an entry for each row")
        if len(set(map(len, columns.values()))) > 1:
            lengths = {name: len(column) for name, column in columns.items()}
            raise ValueError(f"the columns differ in length: {lengths}")
        self.columns = columns

    def __len__(self) -> int:
        return next(map(len, self.columns.values()), 0)

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def __repr__(self) -> str:
        return f"Batch({len(self)} rows of {', '.join(self.columns)})"

    def split(self, count: int) -> list[Self]:
        """Returns `count` consecutive batches. The first ones take any extra rows, and the last may be empty."""
        size, extra = divmod(len(self), count)
        edges = [index * size + min(index, extra) for index in range(count + 1)]
        return [
            type(self)(**{name: _own(column[start:end]) for name, column in self.columns.items()})
            for start, end in itertools.pairwise(edges)
        ]

    @classmethod
    def join(cls, batches: Sequence["Batch"]) -> Self:
        """Concatenates the rows. Empty batches are ignored, so their columns and types need not match."""
        filled = [batch for batch in batches if len(batch)] or list(batches[:1])
        if len({frozenset(batch.columns) for batch in filled}) > 1:
            raise ValueError(f"the batches have different columns: {filled}")
        names = filled[0].columns if filled else ()
        return cls(**{name: _concat([batch[name] for batch in filled]) for name in names})


def _own(part: Any) -> Any:
    """Copies a tensor slice, since pickling a view would send the whole underlying storage."""
    return part.clone() if isinstance(part, torch.Tensor) else part


def _concat(parts: list[Any]) -> Any:
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [row for part in parts for row in part]
