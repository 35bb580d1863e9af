"""Sums over a sample's later tokens. Tensors are [samples, response tokens], and masked tokens are passed over."""

import torch
from torch.nn.functional import pad

_BLOCK = 32  # The tokens that `_scan` sums in one row of a matrix product.


def discounted_sums(terms: torch.Tensor, mask: torch.Tensor, discount: float) -> torch.Tensor:
    return _moved_back(_scan(_moved_left(terms, mask), discount), mask)


def following(table: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Returns for each token the value at the next unmasked one, and 0 for the last."""
    return _moved_back(pad(_moved_left(table, mask)[:, 1:], (0, 1)), mask)


def _moved_left(table: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Moves each row's unmasked values to its start, and fills the rest with 0."""
    if not _has_holes(mask):
        return table.where(mask, 0)
    return torch.zeros_like(table).masked_scatter_(_without_holes(mask), table[mask])


def _moved_back(table: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if not _has_holes(mask):
        return table.where(mask, 0)
    return torch.zeros_like(table).masked_scatter_(mask, table[_without_holes(mask)])


def _has_holes(mask: torch.Tensor) -> bool:
    return bool((mask[:, 1:] & ~mask[:, :-1]).any())


def _without_holes(mask: torch.Tensor) -> torch.Tensor:
    return torch.arange(mask.shape[1]) < mask.sum(1, keepdim=True)


def _scan(terms: torch.Tensor, discount: float) -> torch.Tensor:
    """Returns sums[:, t] = terms[:, t] + discount * sums[:, t + 1], without a Python loop over the tokens.

    One matrix product gives the sums within each block. The blocks' own sums then follow the same rule.
    """
    length = terms.shape[1]
    blocks = pad(terms, (0, -length % _BLOCK)).unflatten(1, (-1, _BLOCK))
    steps = torch.arange(_BLOCK, dtype=torch.float64)
    weights = (discount ** (steps[:, None] - steps)).tril()
    sums: torch.Tensor = blocks @ weights.to(terms.dtype)
    if length > _BLOCK:
        block_starts = _scan(sums[:, :, 0], discount**_BLOCK)
        decay = discount ** (_BLOCK - steps)
        sums[:, :-1].addcmul_(block_starts[:, 1:, None], decay.to(terms.dtype))
    return sums.flatten(1)[:, :length]


def whitened(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    counted = values[mask]
    if len(counted) < 2:
        return torch.zeros_like(values)
    return ((values - counted.mean()) * (counted.var() + 1e-8).rsqrt()).where(mask, 0)
