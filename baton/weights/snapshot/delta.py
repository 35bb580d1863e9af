"""Encodes the difference between an old and a new byte array, without loss.

The encoding is the gaps between changed elements, then each one's XOR with its old value, both split into byte planes
(all first bytes, all second bytes...) and compressed with zstd. Training changes mostly low bits, so most planes are 0.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import zstandard

from baton.weights.snapshot.buffers import Bytes

# Beyond this share of changed elements, encoding costs more time than it saves.
MAX_CHANGED_SHARE = 0.2
_GAP = np.dtype("<u4")


class Changes(NamedTuple):
    """The elements of a piece that changed: their indices, and the XOR of their old and new bits."""

    indices: npt.NDArray[np.uint32]
    xors: npt.NDArray[Any]

    def apply(self, target: Bytes) -> None:
        target.view(self.xors.dtype)[self.indices] ^= self.xors


def encode(old: Bytes, new: Bytes, itemsize: int) -> bytes | None:
    element = _element(itemsize)
    word = _element(math.gcd(len(new), 8))
    limit = MAX_CHANGED_SHARE * len(new) / element.itemsize
    # Changes are sparse, so comparing words of up to 8 bytes first is faster.
    before = old.view(word)
    after = new.view(word)
    changed = np.flatnonzero(before != after)
    if len(changed) == 0:
        return b""
    if len(changed) > limit:
        return None
    word_xors = before[changed] ^ after[changed]
    found = np.flatnonzero(word_xors.view(element) != 0)
    if len(found) > limit:
        return None
    per_word = word.itemsize // element.itemsize
    indices = changed[found // per_word] * per_word + found % per_word
    xors = word_xors.view(element)[found]
    encoded = zstandard.compress(_planes(np.diff(indices, prepend=0).astype(_GAP)) + _planes(xors), 1)
    return encoded if len(encoded) < len(new) else None


def decode(encoded: Bytes, length: int, itemsize: int) -> Changes:
    """Raises ValueError if `encoded` is not a valid delta for `length` bytes."""
    element = _element(itemsize)
    if len(encoded) == 0:
        return Changes(np.empty(0, np.uint32), np.empty(0, element))
    count = length // element.itemsize
    stride = _GAP.itemsize + element.itemsize
    try:
        if not 0 < zstandard.frame_content_size(encoded.data) <= count * stride:
            raise ValueError("its delta is larger than the tensor")
        planes = np.frombuffer(zstandard.decompress(encoded.data), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(f"its delta is damaged: {error}") from None
    split = len(planes) // stride * _GAP.itemsize
    indices = np.cumsum(_from_planes(planes[:split], _GAP), dtype=np.uint32)
    if len(planes) % stride or indices.max() >= count:
        raise ValueError("its delta is damaged")
    return Changes(indices, _from_planes(planes[split:], element))


def _element(itemsize: int) -> np.dtype[Any]:
    return np.dtype(f"<u{min(itemsize, 8)}")


def _planes(values: npt.NDArray[Any]) -> bytes:
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _from_planes(planes: Bytes, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    return np.ascontiguousarray(planes.reshape(dtype.itemsize, -1).T).reshape(-1).view(dtype)
