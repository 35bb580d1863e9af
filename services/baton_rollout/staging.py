"""One version of the weights on its way into a replica, from its first byte until it is sealed.

To seal it is to verify it against the sender's digests, after which it is never written.

The trainer and the node's other replicas may map the same slot. So a replica writes only under the slot's exclusive
lock, and holds a read lock from sealing until it no longer serves the snapshot.
"""

import asyncio
import contextlib
import os
from collections import defaultdict
from collections.abc import Callable

from baton.errors import BatonError, Code
from baton.runtime import phases
from baton.v1 import weights_pb2
from baton.weights.snapshot import delta, packing, sharing
from baton.weights.snapshot.buffers import Bytes, SharedBuffer
from baton.weights.snapshot.layout import Digests, Extent, Layout
from baton_rollout.snapshot import Snapshot


class Staging:
    """Owns all that belongs to the version being staged: its slot, its digests, its writes and its offers.

    Each update gets a new one, so nothing that is left from an update can reach the next. The coroutines run on the
    event loop, and the other methods in the store's thread.
    """

    def __init__(
        self,
        version: int,
        layout: Layout,
        slot: SharedBuffer,
        base: Snapshot | None,
        new_slot: Callable[[int], SharedBuffer],
    ) -> None:
        """`base` is the snapshot that deltas apply to. `new_slot(size)` is called if `slot` cannot be written."""
        self.version = version
        self.slot = slot
        self.base = base
        self.sealed: Snapshot | None = None
        self._layout = layout
        self._new_slot = new_slot
        self._is_open = True
        self._has_write_lock = False
        self._buckets_with_helpers = 0  # A transport's helper process has begun to write these, and not finished.
        self._digests: dict[int, Digests] = defaultdict(dict)
        self._changes: dict[Extent, delta.Changes] = {}
        self._last_write: asyncio.Future[None] | None = None
        self._offers = contextlib.ExitStack()  # The sockets that hand the slot to the node's other replicas.

    async def write_behind(self, write: "asyncio.Future[None]") -> None:
        """Waits only for the write before this one, so that the next bucket can arrive while this one is written."""
        write.add_done_callback(_mark_as_seen)
        earlier = self._last_write
        self._last_write = write
        if earlier is not None:
            await earlier

    async def finish_writing(self) -> None:
        write = self._last_write
        self._last_write = None
        if write is not None:
            await write

    def require_open(self) -> None:
        if not self._is_open:
            raise not_staged(self.version)

    def expect(self, layout: Layout) -> None:
        """Sets the tensor layout, which differs from the model's if this version is a LoRA adapter."""
        self._require_idle()
        self._layout = layout
        self._start_over(self.slot)

    def adopt(self, fd: int) -> None:
        """Uses another process's slot as the incoming weights, without a copy. Takes ownership of `fd`."""
        with os.fdopen(fd, "r+b") as file:
            self._require_idle()
            if os.fstat(fd).st_size != self._slot_bytes:
                raise _other_model()
            self.slot.unlock()
            if os.path.sameopenfile(fd, self.slot.fd):
                self._start_over(self.slot)
            else:
                self._start_over(SharedBuffer(os.fdopen(os.dup(file.fileno()), "r+b")))

    def write(self, bucket: weights_pb2.Bucket, payload: Bytes) -> None:
        self._start_writing(bucket)
        for piece in bucket.pieces:
            extent = Extent.of(piece)
            data = payload[piece.bucket_offset :]
            try:
                if piece.HasField("delta_bytes"):
                    self._patch(extent, data[: piece.delta_bytes], bucket.base_digest, piece.digest)
                else:
                    self._layout.bytes_of(self.slot.array, extent)[:] = data[: piece.length]
                    self._hash(extent)
            except ValueError as error:
                raise self._damaged(piece.tensor, str(error)) from None

    def begin_write(self, bucket: weights_pb2.Bucket) -> tuple[SharedBuffer, list[packing.ByteRun]]:
        """Returns where a transport must write the bucket. Call `finish_write` afterwards."""
        if any(piece.HasField("delta_bytes") for piece in bucket.pieces):
            raise BatonError("a delta must come inside its `Put` call", Code.TRANSFER_FAILED)
        self._start_writing(bucket)
        self._buckets_with_helpers += 1
        return self.slot, packing.runs_of(self._layout, bucket)

    def finish_write(self, bucket: weights_pb2.Bucket) -> None:
        self.require_open()
        self._buckets_with_helpers -= 1
        extents = [Extent.of(piece) for piece in bucket.pieces]
        for extent, digest in self._layout.digests_of(self.slot.array, extents).items():
            self._digests[extent.tensor][extent] = digest

    def offer(self) -> str:
        """Returns the ticket with which the node's other replicas can fetch the slot, until it is sealed."""
        self._stop_writing()
        return self._offers.enter_context(sharing.offering(self.slot))

    def seal(self, info: weights_pb2.SnapshotInfo) -> Snapshot:
        phases.reach("seal")
        self._offers.close()
        self._stop_writing()
        layout = self._layout
        expected = layout.digests_in(info)
        fits = info.layout_digest == layout.digest and len(self.slot.array) == self._slot_bytes
        if not fits or not all(map(layout.holds, expected)) or layout.gaps(expected):
            raise _other_model()
        found: Digests = {}
        for tensor_digests in self._digests.values():
            found.update(tensor_digests)
        unhashed = [extent for extent in expected if extent not in found]
        found.update(layout.digests_of(self.slot.array, unhashed))
        for extent, digest in expected.items():
            if found[extent] != digest:
                raise self._damaged(extent.tensor, "it does not match the sender's digest")
        self._is_open = False
        self.sealed = Snapshot(info, layout, layout.snapshot_digest(expected), self.slot, self._changes)
        return self.sealed

    def abandon(self) -> SharedBuffer | None:
        """Gives this version up. Returns its slot, unless a helper process may still write to it."""
        self._is_open = False
        self._offers.close()
        return None if self._buckets_with_helpers else self.slot

    @property
    def _slot_bytes(self) -> int:
        return max(self._layout.nbytes, 1)  # An empty file cannot be memory-mapped.

    def _start_over(self, slot: SharedBuffer) -> None:
        if slot is not self.slot:
            self.slot.close()  # A traceback's reference could otherwise keep the old slot allocated.
        self.slot = slot
        self._has_write_lock = False
        self._digests = defaultdict(dict)
        self._changes = {}

    def _require_idle(self) -> None:
        self.require_open()
        if self._buckets_with_helpers:
            raise BatonError(f"a bucket of version {self.version} has not arrived", Code.TRANSFER_FAILED)

    def _start_writing(self, bucket: weights_pb2.Bucket) -> None:
        self.require_open()
        extents = [Extent.of(piece) for piece in bucket.pieces]
        for extent in extents:
            if not self._layout.holds(extent):
                raise BatonError(f"the model has no such bytes in tensor number {extent.tensor}", Code.REFUSED)
        if not self._has_write_lock:
            if len(self.slot.array) != self._slot_bytes or not self.slot.try_lock(writing=True):
                self._start_over(self._new_slot(self._layout.nbytes))
                self.slot.try_lock(writing=True)
            self._has_write_lock = True
        for extent in extents:
            self._forget_digests_under(extent)

    def _stop_writing(self) -> None:
        """Puts the slot under a read lock, so that the node's replicas can share it."""
        self._require_idle()
        self._has_write_lock = False
        if not self.slot.try_lock(writing=False):
            raise BatonError(f"version {self.version} is being overwritten by a later one", Code.SUPERSEDED)

    def _forget_digests_under(self, extent: Extent) -> None:
        digests = self._digests[extent.tensor]
        end = extent.start + extent.length
        overlapped = [known for known in digests if extent.start - known.length < known.start < end]
        for known in overlapped:
            del digests[known]

    def _hash(self, extent: Extent) -> int:
        """Hashes a byte range and records the digest.

        It runs right after each write, while the bytes are in the CPU cache and the transfer continues.
        """
        digest = self._layout.digest_of(self.slot.array, extent)
        self._digests[extent.tensor][extent] = digest
        return digest

    def _patch(self, extent: Extent, encoded: Bytes, base_digest: str, digest: int) -> None:
        """Writes one range of new weights into the slot, given its delta from the base.

        The slot usually holds the version before the base, so the previous update's delta is applied first.
        """
        layout = self._layout
        base = self.base
        if base is None or base.digest != base_digest or base.layout.digest != layout.digest:
            raise ValueError("its delta is against a snapshot that this replica does not hold")
        target = layout.bytes_of(self.slot.array, extent)
        itemsize = layout.specs[extent.tensor].dtype.itemsize
        changes = delta.decode(encoded, extent.length, itemsize)
        self._changes[extent] = changes
        if extent in base.changes:
            base.changes[extent].apply(target)
            changes.apply(target)
            if self._hash(extent) == digest:
                return
        target[:] = layout.bytes_of(base.slot.array, extent)
        changes.apply(target)
        self._hash(extent)

    def _damaged(self, tensor: int, cause: str) -> BatonError:
        name = self._layout.specs[tensor].name
        return BatonError(f"tensor {name!r} did not arrive whole: {cause}", Code.REFUSED)


def not_staged(version: int) -> BatonError:
    return BatonError(f"version {version} is not being staged", Code.SUPERSEDED)


def _other_model() -> BatonError:
    return BatonError("the snapshot is of another architecture or dtype", Code.REFUSED)


def _mark_as_seen(write: "asyncio.Future[None]") -> None:
    """Nobody awaits the last write of an abandoned update, and asyncio would log its failure."""
    if not write.cancelled():
        write.exception()
