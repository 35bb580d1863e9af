"""Bit-exact changes between two runs of bytes.

The encoding is the gaps between changed elements, then each one's XOR with its old value, both split
into byte planes and compressed with zstd. A training step moves mostly low bits, so most planes are zero.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import zstandard

from baton.weights.buffers import Bytes

# Beyond this share of changed elements, encoding costs more time than it saves.
MAX_CHANGED_SHARE = 0.2
_GAP = np.dtype("<u4")


def encode(old: Bytes, new: Bytes, itemsize: int) -> bytes | None:
    """None if sending `new` whole is better."""
    before, after = old.view(_element(itemsize)), new.view(_element(itemsize))
    differs = before != after
    count = np.count_nonzero(differs)
    if count == 0:
        return b""
    if count > MAX_CHANGED_SHARE * len(after):
        return None
    places = np.flatnonzero(differs)
    gaps = np.diff(places, prepend=0).astype(_GAP)
    encoded = zstandard.compress(_planes(gaps) + _planes(before[places] ^ after[places]), 1)
    return encoded if len(encoded) < len(new) else None


def apply(target: Bytes, encoded: Bytes, itemsize: int) -> None:
    """Turns `target` from the old bytes into the new ones. Raises ValueError if `encoded` is damaged."""
    if len(encoded) == 0:
        return
    element = _element(itemsize)
    elements = target.view(element)
    stride = _GAP.itemsize + element.itemsize
    try:
        if not 0 < zstandard.frame_content_size(encoded.data) <= len(elements) * stride:
            raise ValueError("its delta is larger than the tensor")
        planes = np.frombuffer(zstandard.decompress(encoded.data), np.uint8)
        split = len(planes) // stride * _GAP.itemsize
        places = np.cumsum(_from_planes(planes[:split], _GAP), dtype=np.int64)
        elements[places] ^= _from_planes(planes[split:], element)
    except (zstandard.ZstdError, IndexError) as error:
        raise ValueError(f"its delta is damaged: {error}") from None


def _element(itemsize: int) -> np.dtype[Any]:
    return np.dtype(f"<u{min(itemsize, 8)}")


def _planes(values: npt.NDArray[Any]) -> bytes:
    return values.view(np.uint8).reshape(-1, values.itemsize).T.tobytes()


def _from_planes(planes: Bytes, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    return np.ascontiguousarray(planes.reshape(dtype.itemsize, -1).T).reshape(-1).view(dtype)
