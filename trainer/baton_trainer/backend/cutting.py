"""Cuts the tree of one prompt's sequences into pieces that fit a micro-batch, where least is computed twice.

The sequences are in the order of a walk through the tree, and `shared[i]` is the length of the prefix that sequence i
has in common with the one before it. A piece that starts at i computes that prefix again.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from baton_trainer.types import Array

# If one sequence alone exceeds the token budget, others with the same prompt may still join its micro-batch, as long as
# they add at most this fraction of its length.
GROWTH = 1 / 8


@dataclass(frozen=True)
class PieceLimits:
    """How large a piece may be, in distinct tokens."""

    budget: int
    fair_share: int  # A larger piece would leave another rank without work.
    keys_per_token: int
    # The forks of one episode may stay together up to this size, as a single long sample may exceed the budget.
    episode_tokens: int = 0


def shallow_first(shared: Array) -> tuple[list[int], list[int]]:
    """Returns another walk through the same tree, and its `shared`. At each fork it takes the shorter branches first.

    The turns of an episode then come in their own order, so that its early ones can be cut off together.
    """
    order = []
    new_shared = []
    pending = [(range(len(shared)), int(shared[0]))]
    while pending:
        subtree, with_previous = pending.pop()
        if len(subtree) == 1:
            order.append(subtree.start)
            new_shared.append(with_previous)
            continue
        inside = shared[subtree.start + 1 : subtree.stop]
        depth = int(inside.min())
        edges = [subtree.start, *(subtree.start + 1 + np.flatnonzero(inside == depth)).tolist(), subtree.stop]
        branches = list(itertools.starmap(range, itertools.pairwise(edges)))
        branches.sort(key=lambda branch: shared[branch.start + 1 : branch.stop].max(initial=depth))
        pending += [(branch, depth) for branch in reversed(branches[1:])]
        pending.append((branches[0], with_previous))
    return order, new_shared


def cut(lengths: Array, shared: Array, limits: PieceLimits, has_forks: bool) -> list[range]:
    """Returns the pieces that compute the fewest tokens in all."""
    count = len(lengths)
    root_depth = shared[1:].min() if count > 1 else 0
    # `repeated[i]` is the least that the sequences from i on compute again, if a piece starts there.
    repeated = np.zeros(count + 1, int)
    stops = np.zeros(count, int)
    for start in reversed(range(count)):
        fits = _fitting_pieces(lengths[start:], shared[start:], limits, root_depth if has_forks else None)
        possible_stops = start + 1 + np.flatnonzero(fits)[::-1]  # Of equally good pieces, the largest is taken.
        stops[start] = possible_stops[repeated[possible_stops].argmin()]
        repeated[start] = shared[start] + repeated[stops[start]]
    pieces = [range(stops[0])]
    while pieces[-1].stop < count:
        pieces.append(range(pieces[-1].stop, stops[pieces[-1].stop]))
    return pieces


def _fitting_pieces(lengths: Array, shared: Array, limits: PieceLimits, root_depth: int | None) -> Array:
    """Returns, for each n from 1, whether the first n sequences fit a micro-batch."""
    tokens = np.cumsum(lengths - shared) + shared[0]
    keys = np.cumsum(lengths)
    longest = np.maximum.accumulate(lengths)
    grown = longest * (1 + GROWTH)
    share = np.maximum(limits.fair_share, grown)
    token_limit = np.where(longest <= limits.budget, np.minimum(share, limits.budget), grown)
    fits: Array = (tokens <= token_limit) & (keys <= limits.keys_per_token * np.maximum(limits.budget, longest))
    if root_depth is not None:
        # Sequences that share more than the whole group does belong to one episode.
        is_one_episode = np.minimum.accumulate(np.append(lengths[0], shared[1:])) > root_depth
        is_small_enough = tokens <= np.minimum(share, limits.episode_tokens)
        fits |= is_one_episode & is_small_enough & (keys <= limits.keys_per_token * tokens)
    fits[0] = True
    return fits
