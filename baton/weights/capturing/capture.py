"""Copying a model into host memory, with all ranks at once. From then on an update no longer needs the model.

Each trainer node has a slot: a shared-memory buffer that its lowest rank owns and all its ranks write their shards to.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from baton.runtime import phases
from baton.runtime.device import has_gpu
from baton.weights import ranks
from baton.weights.capturing.sources import Shard
from baton.weights.capturing.writer import ShardWriter, require_all
from baton.weights.snapshot import sharing
from baton.weights.snapshot.buffers import Bytes, SharedBuffer
from baton.weights.snapshot.layout import Digests, Extent, Layout, cut
from baton.weights.snapshot.mappings import Mappings

ShardsFor = Callable[[Collection[int]], Iterator[Shard]]


class RankLocation(NamedTuple):
    """Where a rank runs: its node, and its GPU's UUID and index if it has one."""

    node: str
    gpu: str | None
    device: int


@dataclass(eq=False)
class Capture:
    """A snapshot of the weights in the trainer's shared memory, as one rank sees it."""

    layout: Layout
    array: Bytes
    # Only the lowest rank on each node holds this shared-memory buffer; the others have None.
    slot: SharedBuffer | None
    piece_bytes: int
    locations: list[RankLocation]
    owners: list[int]
    written: list[list[Extent]]
    digest: str = ""  # A hash of the whole snapshot, set when its update is committed.

    @functools.cached_property
    def extents(self) -> list[list[Extent]]:
        return [cut(extents, self.piece_bytes) for extents in self.written]

    @functools.cached_property
    def own_digests(self) -> Digests:
        return self.layout.digests_of(self.array, self.extents[ranks.rank()])

    @property
    def senders(self) -> list[int]:
        """The ranks that send the snapshot: on each node that has part of it, the rank that owns the buffer."""
        return sorted({owner for owner, written in zip(self.owners, self.written, strict=True) if written})


class Capturer:
    """Copies a model into shared memory that it keeps from one update to the next."""

    def __init__(self, piece_bytes: int, in_one_slot: bool, needs_gpu: bool) -> None:
        """With `in_one_slot`, other nodes' shards are gathered to rank 0. `needs_gpu` finds a GPU not yet in use."""
        self._piece_bytes = piece_bytes
        self._in_one_slot = in_one_slot
        self._needs_gpu = needs_gpu
        self._slots = sharing.Slots()
        self._mappings: Mappings | None = None

    def close(self) -> None:
        self._slots = sharing.Slots()
        if self._mappings is not None:
            self._mappings.clear()

    def capture(
        self, layout: Layout, shards_for: ShardsFor, keep_latest: bool, note_progress: Callable[[], None]
    ) -> Capture:
        """Copies the model into shared memory. If one rank fails, all raise.

        Unless `keep_latest` is set, the copy may overwrite the previous snapshot.
        """
        locations = [RankLocation(*fields) for fields in ranks.on_each(self._own_location)]
        nodes = [location.node for location in locations]
        owners = [nodes.index(node) if node else rank for rank, node in enumerate(nodes)]
        writers = [rank for rank, owner in enumerate(owners) if owner == 0 or not self._in_one_slot]
        slot, array = self._open_slot(layout.nbytes, owners, ranks.rank() in writers, keep_latest, note_progress)
        writer = ShardWriter(layout, array)

        def write() -> list[Extent]:
            with ranks.reading(shards_for(writers), note_progress) as shards, contextlib.closing(writer):
                for shard in shards:
                    phases.reach("shard", (len(writer.written), len(layout.specs)))
                    writer.write(shard)
            return sorted(writer.written.values())

        written = []
        for rank_extents in ranks.on_each(write):
            written.append([Extent(*extent) for extent in rank_extents])
        ranks.on_each(writer.check)
        require_all(layout, sorted(itertools.chain.from_iterable(written)))
        if slot is not None:
            slot.try_lock(writing=False)
        return Capture(layout, array, slot, self._piece_bytes, locations, owners, written)

    def _own_location(self) -> RankLocation:
        if has_gpu() and (torch.cuda.is_initialized() or self._needs_gpu):
            device = torch.cuda.current_device()
            return RankLocation(sharing.own_node(), str(torch.cuda.get_device_properties(device).uuid), device)
        return RankLocation(sharing.own_node(), None, 0)

    def _open_slot(
        self, size: int, owners: list[int], writes: bool, keep_latest: bool, note_progress: Callable[[], None]
    ) -> tuple[SharedBuffer | None, Bytes]:
        mappings = self._mappings or Mappings(lock_pages=torch.cuda.is_initialized())
        self._mappings = mappings
        owner = owners[ranks.rank()]
        slot = None
        array = np.empty(0, np.uint8)

        def take() -> str:
            nonlocal slot
            if writes and owner == ranks.rank():
                slot = self._slots.take(size, keep_latest)
                # The node's other ranks share the buffer's write lock, so it stays locked if this rank dies.
                if owners.count(owner) > 1:
                    return offers.enter_context(sharing.offering(slot, with_lock=True))
            return ""

        def map_slot() -> None:
            nonlocal array
            if writes:
                array = mappings.of(os.dup(slot.fd) if slot else sharing.fetch_slot(tickets[owner]), note_progress)

        with contextlib.ExitStack() as offers:
            tickets = ranks.on_each(take)
            ranks.on_each(map_slot)
        return slot, array
