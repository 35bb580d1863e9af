"""Names a model's weight files by their content, so that a replica notices when it would load other weights."""

import functools
import os
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import xxhash
from transformers.utils import CONFIG_NAME, cached_file

from baton.errors import BatonError, Code
from baton.model import pretrained
from baton.model.adapter import base_of
from baton.types import ModelSource
from baton.weights.snapshot.layout import PIECE_BYTES, THREADS


class WeightFiles:
    """The files stay open, so only a write into one of them changes what is read here."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._descriptors = []
        for path in sorted(set(paths), key=os.path.basename):
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._descriptors.append(descriptor)
        self.digest = self._read_digest()

    @classmethod
    def of(cls, source: ModelSource) -> Self:
        """Opens the files of a model that an engine has loaded, and so has downloaded."""
        base = base_of(source)
        paths = list(pretrained.safetensors_files(base, download=False).values())
        if not paths:
            config = cached_file(base.name, CONFIG_NAME, revision=base.revision, local_files_only=True)
            paths += map(str, Path(str(config)).parent.glob("pytorch_model*.bin"))
        if source.is_adapter:
            paths += map(str, Path(source.name).glob("adapter_model.*"))
        return cls(paths)

    def require_unchanged(self) -> None:
        if self._read_digest() != self.digest:
            raise BatonError("the model's files were overwritten after the replica started", Code.REFUSED)

    def _read_digest(self) -> str:
        digest = xxhash.xxh3_128()
        with ThreadPoolExecutor(THREADS, "baton-hash") as threads:
            for descriptor in self._descriptors:
                starts = range(0, os.fstat(descriptor).st_size, PIECE_BYTES)
                for piece in threads.map(functools.partial(_digest_of_piece, descriptor), starts):
                    digest.update(piece)
        return digest.hexdigest()


def _digest_of_piece(descriptor: int, start: int) -> bytes:
    return xxhash.xxh3_64_digest(os.pread(descriptor, PIECE_BYTES, start))
