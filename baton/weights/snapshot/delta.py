"""Bit-exact changes between two runs of bytes.

The encoding is the gaps between changed elements, then each one's XOR with its old value, both split
into byte planes and compressed with zstd. A training step moves mostly low bits, so most planes are zero.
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
    places: npt.NDArray[np.uint32]
    flips: npt.NDArray[Any]

    def apply(self, target: Bytes) -> None:
        """Turns the old bytes into the new ones."""
        target.view(self.flips.dtype)[self.places] ^= self.flips


def encode(old: Bytes, new: Bytes, itemsize: int) -> bytes | None:
    """The changes that turn `old` into `new`, or None if there are so many that `new` is better sent whole."""
    element, word = _element(itemsize), _element(math.gcd(len(new), 8))
    most = MAX_CHANGED_SHARE * len(new) / element.itemsize
    # Changes are few, so it is quicker to look for them in whole words first.
    before, after = old.view(word), new.view(word)
    changed = np.flatnonzero(before != after)
    if len(changed) == 0:
        return b""
    if len(changed) > most:
        return None
    word_flips = before[changed] ^ after[changed]
    found = np.flatnonzero(word_flips.view(element) != 0)
    if len(found) > most:
        return None
    per_word = word.itemsize // element.itemsize
    places, flips = changed[found // per_word] * per_word + found % per_word, word_flips.view(element)[found]
    encoded = zstandard.compress(_planes(np.diff(places, prepend=0).astype(_GAP)) + _planes(flips), 1)
    return encoded if len(encoded) < len(new) else None


def decode(encoded: Bytes, length: int, itemsize: int) -> Changes:
    """The changes to a run of `length` bytes. Raises ValueError if `encoded` is damaged."""
    element = _element(itemsize)
    if len(encoded) == 0:
        return Changes(np.empty(0, np.uint32), np.empty(0, element))
    count, stride = length // element.itemsize, _GAP.itemsize + element.itemsize
    try:
        if not 0 < zstandard.frame_content_size(encoded.data) <= count * stride:
            raise ValueError("its delta is larger than the tensor")
        planes = np.frombuffer(zstandard.decompress(encoded.data), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(f"its delta is damaged: {error}") from None
    split = len(planes) // stride * _GAP.itemsize
    places = np.cumsum(_from_planes(planes[:split], _GAP), dtype=np.uint32)
    if len(planes) % stride or places.max() >= count:
        raise ValueError("its delta is damaged")
    return Changes(places, _from_planes(planes[split:], element))


def _element(itemsize: int) -> np.dtype[Any]:
    return np.dtype(f"<u{min(itemsize, 8)}")


def _planes(values: npt.NDArray[Any]) -> bytes:
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _from_planes(planes: Bytes, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    return np.ascontiguousarray(planes.reshape(dtype.itemsize, -1).T).reshape(-1).view(dtype)
