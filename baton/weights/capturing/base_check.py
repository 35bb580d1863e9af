"""Checks that a model which has just been loaded would be saved and sent as its checkpoint stores it.

It reads the model in the way that snapshots do and compares that with the files, so it needs to know no model.
"""

import torch
from torch import nn

from baton.errors import BatonError, Code
from baton.model.stored import StoredTensors
from baton.weights import ranks
from baton.weights.capturing.saved_names import SavedNames
from baton.weights.capturing.sources import Shard, TensorReader
from baton.weights.snapshot.layout import Layout, TensorSpec

_PIECE_ELEMENTS = 1 << 24


def require_same_as_stored(model: nn.Module, names: SavedNames, stored: StoredTensors, dtype: torch.dtype) -> None:
    """Every rank calls this, and compares its own shards. If one finds a difference, all raise.

    Rounding to `dtype` is no difference, except in a tensor that has to stay in float32.
    """
    layout = names.layout(dtype, stored.precise)
    require_stored_layout(layout, stored)

    def compare_own_shards() -> None:
        with ranks.reading(TensorReader(names=names).read_base_shards(model, None), lambda: None) as shards:
            for shard in shards:
                spec = layout.specs[layout.index[shard.name]]
                for name in _stored_names(spec, stored):
                    _compare(shard, spec, name, stored.read(name))

    ranks.on_each(compare_own_shards)


def require_stored_layout(layout: Layout, stored: StoredTensors) -> None:
    for spec in layout.specs:
        name = _stored_names(spec, stored)[0]
        if stored.shapes[name] != spec.shape:
            raise _mismatch(name, f"has shape {list(stored.shapes[name])} there, and would have {list(spec.shape)}")
        if name in stored.precise and spec.dtype != torch.float32:
            raise _mismatch(name, f"is float32 there, and would be rounded to {_word_for(spec.dtype)}")


def _stored_names(spec: TensorSpec, stored: StoredTensors) -> list[str]:
    names = [name for name in (spec.name, *spec.aliases) if name in stored.shapes]
    if not names:
        raise _mismatch(spec.name, "is not there under that name")
    return names


def _compare(shard: Shard, spec: TensorSpec, name: str, whole: torch.Tensor) -> None:
    held = torch.atleast_1d(shard.values)
    rows = torch.atleast_1d(whole)[shard.first_row : shard.first_row + len(held)]
    pieces = zip(held.reshape(-1).split(_PIECE_ELEMENTS), rows.reshape(-1).split(_PIECE_ELEMENTS), strict=True)
    for held_piece, stored_piece in pieces:
        expected = stored_piece.to(held.device)
        if _same_bits(held_piece, expected, spec.dtype):
            continue
        if _same_bits(held_piece, expected, held.dtype):
            raise _mismatch(name, f"is {_word_for(rows.dtype)} there, and was rounded to {_word_for(held.dtype)}")
        if name != spec.name:
            raise _mismatch(name, f"differs from {spec.name!r} there; set tie_word_embeddings to false in config.json")
        raise _mismatch(name, "has other values there, or has them in another order")


def _same_bits(first: torch.Tensor, second: torch.Tensor, dtype: torch.dtype) -> bool:
    if not first.numel():
        return True
    return torch.equal(first.to(dtype).contiguous().view(torch.uint8), second.to(dtype).contiguous().view(torch.uint8))


def _word_for(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _mismatch(name: str, problem: str) -> BatonError:
    return BatonError(f"model: it would not be saved as its checkpoint has it: tensor {name!r} {problem}", Code.REFUSED)
