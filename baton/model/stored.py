"""The tensors in a model's safetensors files, described from the files' headers."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Self

import torch
from safetensors import safe_open

from baton.model import pretrained
from baton.types import ModelSource

Shapes = Mapping[str, tuple[int, ...]]


class StoredTensors:
    """It is empty for a model that has no safetensors."""

    def __init__(self, files: Mapping[str, str]) -> None:
        """`files` maps each tensor's name to its file."""
        self.files = dict(files)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}  # In safetensors' spelling, such as BF16.
        for path in sorted(set(files.values())):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118  The file is not iterable.
                    if files.get(name) == path:
                        header = file.get_slice(name)
                        self.shapes[name] = tuple(header.get_shape())
                        self.dtypes[name] = header.get_dtype()

    @classmethod
    def of(cls, source: ModelSource, download: bool = True) -> Self:
        files = pretrained.safetensors_files(source, download)
        with pretrained.reading(source, "weights"):
            return cls(files)

    @functools.cached_property
    def precise(self) -> frozenset[str]:
        """The tensors that the publisher kept in float32, where most of the model has fewer bits."""
        elements = Counter[str]()
        for name, dtype in self.dtypes.items():
            elements[dtype] += math.prod(self.shapes[name])
        if 2 * elements["F32"] >= elements.total():
            return frozenset()
        return frozenset(name for name, dtype in self.dtypes.items() if dtype == "F32")

    def read(self, name: str) -> torch.Tensor:
        """Returns a view of the memory-mapped file, so only the pages that are used are read."""
        with safe_open(self.files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor
