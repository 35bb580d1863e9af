"""A replica's two slots: one holds the snapshot that it serves, and the next version is staged in the other."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from baton.errors import BatonError, Code
from baton.v1 import weights_pb2
from baton.weights.snapshot import packing
from baton.weights.snapshot.buffers import SharedBuffer
from baton.weights.snapshot.layout import Layout, cut
from baton_rollout.snapshot import Snapshot
from baton_rollout.staging import Staging, not_staged

T = TypeVar("T")


class SnapshotStore:
    """Holds the served snapshot and at most one `Staging`. A slot belongs to one of the two, or is free.

    Only one thread may change the store or its staging, and `in_thread` is that thread.
    """

    def __init__(self, layout: Layout, folder: Path | None = None) -> None:
        self.layout = layout
        # This is None until the first update, while the engine serves the weights in the model's files.
        self.served: Snapshot | None = None
        self._staging: Staging | None = None
        self._folder = folder
        self._free = [self._new_slot(layout.nbytes), self._new_slot(layout.nbytes)]
        self._thread = ThreadPoolExecutor(1, "baton-store")

    @property
    def version(self) -> int:
        return self.served.info.version if self.served else 0

    @property
    def sealed(self) -> Snapshot | None:
        """The snapshot that is verified, and not yet served."""
        staging = self._staging
        return staging.sealed if staging else None

    @property
    def slots(self) -> list[SharedBuffer]:
        in_use = [holder.slot for holder in (self.served, self._staging) if holder is not None]
        return in_use + self._free

    def in_thread(self, change: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
        """Runs changes one at a time, in order, off the event loop."""
        return asyncio.get_running_loop().run_in_executor(self._thread, change, *args)

    def open(self, version: int) -> Staging:
        """Begins to stage `version`, and abandons whatever was being staged."""
        if version <= self.version:
            raise BatonError(f"version {version} is not newer than the served {self.version}", Code.SUPERSEDED)
        self.abandon_staging()
        slot = self._free.pop() if self._free else self._new_slot(self.layout.nbytes)
        self._staging = Staging(version, self.layout, slot, self.served, self._new_slot)
        return self._staging

    def staging(self, version: int) -> Staging:
        """Raises unless `version` is being staged, and is not sealed yet."""
        staging = self._staging
        if staging is None or staging.version != version:
            raise not_staged(version)
        staging.require_open()
        return staging

    def abandon_staging(self) -> None:
        staging = self._staging
        self._staging = None
        slot = staging.abandon() if staging else None
        if slot is not None:
            self._release(slot)

    def require_sealed(self, version: int) -> Snapshot:
        sealed = self.sealed
        if sealed is None or sealed.info.version != version:
            raise BatonError(f"version {version} is not staged and verified", Code.SUPERSEDED)
        return sealed

    def promote(self, version: int) -> None:
        replaced = self.served
        self.served = self.require_sealed(version)
        self._staging = None
        if replaced is not None:
            self._release(replaced.slot)

    def discard_served(self) -> None:
        """Goes back to holding no snapshot. An update that is arriving keeps its slot."""
        assert self.served is not None
        damaged = self.served.slot
        self.served = None
        if self._staging is not None:
            self._staging.base = None
        damaged.close()

    def buckets(self, snapshot: Snapshot) -> Iterator[weights_pb2.Bucket]:
        extents = cut(snapshot.layout.digests_in(snapshot.info))
        for bucket in packing.inline_buckets(snapshot.layout, snapshot.slot.array, extents):
            # Sending stops once the snapshot is no longer served, since the next update could overwrite it.
            if snapshot is not self.served:
                raise BatonError(f"version {snapshot.info.version} was replaced", Code.SUPERSEDED)
            bucket.version = snapshot.info.version
            yield bucket

    def _release(self, slot: SharedBuffer) -> None:
        slot.unlock()
        self._free.append(slot)

    def _new_slot(self, size: int) -> SharedBuffer:
        try:
            return SharedBuffer.create(size, self._folder)
        except OSError as error:
            place = self._folder or "memory"
            raise ValueError(f"cannot keep 2 x {size} bytes in {place}: {error.strerror}") from None
