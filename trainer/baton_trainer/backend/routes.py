"""A batch's recorded routes, on the host: checks them, makes shared prefixes agree, and lays them out for a pass."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from baton.errors import invalid
from baton.replay import Routes
from baton_trainer.backend import packing
from baton_trainer.backend.device import to_device
from baton_trainer.backend.routers import GivenRoutes
from baton_trainer.types import Array, SegmentTokens, TokenBatch


@dataclass(frozen=True)
class RouteShape:
    """What the routes of a model look like."""

    layers: int
    choices: int
    experts: int

    def require_fit(self, routes: Routes, length: int) -> None:
        """`length` is the number of positions that the model computes for the sample."""
        _, layers, choices = routes.experts.shape
        if (layers, choices) != (self.layers, self.choices):
            raise ValueError(
                f"its routes have {layers} layers of {choices} experts; the model has {self.layers} of {self.choices}"
            )
        if routes.end > length:
            raise ValueError(f"its routes cover {routes.end} positions, and the model computes only {length}")
        if routes.experts.min(initial=0) < 0 or routes.experts.max(initial=0) >= self.experts:
            raise ValueError(f"its routes name an expert outside the model's {self.experts}")


def ready_to_replay(batch: TokenBatch, sequences: Sequence[packing.TokenSequence], shape: RouteShape) -> TokenBatch:
    """Returns the batch with one sample's routes for each prefix that samples share. Raises if routes do not fit.

    That happens before the batch is split, so that no split changes the gradient.
    """
    segments = list(batch.segments)
    if all(segment.routes is None for segment in segments):
        return batch
    for index, segment in enumerate(segments):
        try:
            if segment.routes is not None:
                shape.require_fit(segment.routes, len(sequences[index]))
        except ValueError as error:
            raise invalid(f"sample {index}: {error}") from None
    order = [index for index in packing.sorted_by_tokens(sequences) if segments[index].routes is not None]
    for earlier, later in itertools.pairwise(order):
        shared = sequences[later].shared_with(sequences[earlier])
        segments[later] = _with_prefix_of(segments[earlier], segments[later], shared)
    return TokenBatch(segments, batch.columns)


def _with_prefix_of(earlier: SegmentTokens, later: SegmentTokens, shared: int) -> SegmentTokens:
    assert earlier.routes is not None and later.routes is not None
    prefix = earlier.routes.between(later.routes.start, min(shared, later.routes.end))
    offset = prefix.start - later.routes.start
    rows = slice(offset, offset + len(prefix.experts))
    if np.array_equal(later.routes.experts[rows], prefix.experts):
        return later
    experts = later.routes.experts.copy()
    experts[rows] = prefix.experts
    return replace(later, routes=Routes(later.routes.start, experts))


def laid_out(
    segments: Sequence[SegmentTokens], paths: Sequence[Array], positions: range, device: torch.device
) -> GivenRoutes | None:
    """Returns the routes for a range of a micro-batch's flattened input, in which `paths[i]` locates sequence i."""
    experts = None
    known = np.zeros(len(positions), bool)
    for segment, path in zip(segments, paths, strict=True):
        routes = segment.routes
        if routes is None:
            continue
        if experts is None:
            experts = np.zeros((len(positions), *routes.experts.shape[1:]), routes.experts.dtype)
        cells = path[routes.start : routes.end] - positions.start
        rows = np.flatnonzero((cells >= 0) & (cells < len(positions)))
        rows = rows[~known[cells[rows]]]
        experts[cells[rows]] = routes.experts[rows]
        known[cells[rows]] = True
    if experts is None:
        return None
    return GivenRoutes(to_device(experts, device), to_device(known, device))
