"""A replica's two snapshots: the one it serves, and a spare that the next one is written to.

A snapshot is one version of the weights, and a slot is the shared-memory buffer that holds it. Only the spare slot
is written, and never after it is sealed (verified against the sender's hashes).

The trainer and the node's other replicas may map a slot too. So a replica writes only under the slot's exclusive
lock, and holds a read lock from sealing until it no longer serves the snapshot.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from baton.errors import BatonError, Code
from baton.v1 import weights_pb2
from baton.weights.snapshot import delta, packing
from baton.weights.snapshot.buffers import Bytes, SharedBuffer
from baton.weights.snapshot.layout import Digests, Extent, Layout, cut


@dataclass(frozen=True, eq=False)
class Snapshot:
    info: weights_pb2.SnapshotInfo
    layout: Layout
    digest: str
    slot: SharedBuffer
    # What changed since the previous snapshot, for each byte range that arrived as a delta.
    changes: dict[Extent, delta.Changes]

    def damage(self) -> str | None:
        """Hashes the slot again, and says what has changed in it since it was sealed."""
        expected = self.layout.digests_in(self.info)
        for extent, digest in self.layout.digests_of(self.slot.array, list(expected)).items():
            if digest != expected[extent]:
                name = self.layout.specs[extent.tensor].name
                return f"tensor {name!r} of version {self.info.version} has changed since it was verified"
        return None


class SnapshotStore:
    """Holds a replica's served and spare snapshots. Only one thread may change it."""

    def __init__(self, layout: Layout, folder: Path | None = None) -> None:
        self.layout = self.staged_layout = layout
        self._folder = folder
        self.slots = [self._new_slot() for _ in range(2)]
        # This is None until the first update, while the engine serves the weights in the model's files.
        self.served: Snapshot | None = None
        self.sealed: Snapshot | None = None
        self._open_for = 0
        # The fields below describe the buffer that receives the next version.
        self._is_writable = False
        self._unfinished = 0  # The number of buckets that an NCCL receiver process has begun but not finished.
        self._digests: dict[int, Digests] = defaultdict(dict)
        self._changes: dict[Extent, delta.Changes] = {}

    @property
    def version(self) -> int:
        return self.served.info.version if self.served else 0

    def open(self, version: int) -> None:
        if version <= self.version:
            raise BatonError(f"version {version} is not newer than the served {self.version}", Code.SUPERSEDED)
        self._open_for = 0
        self.sealed = None
        self.staged_layout = self.layout
        if self._unfinished:  # An NCCL receiver process may still write to the old buffer, so use a new one.
            self._set_spare(self._new_slot())
        self._spare.unlock()
        self._set_spare(self._spare)
        self._open_for = version

    def require_open(self, version: int) -> None:
        if version != self._open_for or not version:
            raise BatonError(f"version {version} is not being staged", Code.SUPERSEDED)

    def expect(self, version: int, layout: Layout) -> None:
        """Sets the tensor layout of the incoming version, which differs from the model's if it is a LoRA adapter."""
        self._require_idle(version)
        self.staged_layout = layout
        self._set_spare(self._spare)

    def adopt(self, version: int, fd: int) -> None:
        """Uses another process's buffer as the incoming weights, without a copy. Takes ownership of `fd`."""
        with os.fdopen(fd, "r+b") as file:
            self._require_idle(version)
            if os.fstat(fd).st_size != self._slot_bytes:
                raise _other_model()
            self._spare.unlock()
            is_known = os.path.sameopenfile(fd, self._spare.fd)
            self._set_spare(self._spare if is_known else SharedBuffer(os.fdopen(os.dup(file.fileno()), "r+b")))

    def write(self, bucket: weights_pb2.Bucket, payload: Bytes) -> None:
        self._start_writing(bucket)
        for piece in bucket.pieces:
            extent = Extent.of(piece)
            data = payload[piece.bucket_offset :]
            try:
                if piece.HasField("delta_bytes"):
                    self._patch(extent, data[: piece.delta_bytes], bucket.base_digest, piece.digest)
                else:
                    self.staged_layout.bytes_of(self._spare.array, extent)[:] = data[: piece.length]
                    self._hash(extent)
            except ValueError as error:
                raise self._damaged(piece.tensor, str(error)) from None

    def begin_write(self, bucket: weights_pb2.Bucket) -> tuple[SharedBuffer, list[packing.ByteRun]]:
        """Returns where the NCCL receiver process must write the bucket. Call `finish_write` afterwards."""
        if any(piece.HasField("delta_bytes") for piece in bucket.pieces):
            raise BatonError("a delta must come inside its `Put` call", Code.TRANSFER_FAILED)
        self._start_writing(bucket)
        self._unfinished += 1
        return self._spare, packing.runs_of(self.staged_layout, bucket)

    def finish_write(self, bucket: weights_pb2.Bucket) -> None:
        self.require_open(bucket.version)
        self._unfinished -= 1
        extents = [Extent.of(piece) for piece in bucket.pieces]
        for extent, digest in self.staged_layout.digests_of(self._spare.array, extents).items():
            self._digests[extent.tensor][extent] = digest

    def stop_writing(self, version: int) -> SharedBuffer:
        """Returns the incoming weights' buffer, now under a read lock so that the node's replicas can share it."""
        self._require_idle(version)
        self._is_writable = False
        if not self._spare.try_lock(writing=False):
            raise BatonError(f"version {version} is being overwritten by a later one", Code.SUPERSEDED)
        return self._spare

    def seal(self, info: weights_pb2.SnapshotInfo) -> Snapshot:
        slot = self.stop_writing(info.version)
        layout = self.staged_layout
        expected = layout.digests_in(info)
        fits = info.layout_digest == layout.digest and len(slot.array) == self._slot_bytes
        if not fits or not all(map(layout.holds, expected)) or layout.gaps(expected):
            raise _other_model()
        found = {extent: digest for each in self._digests.values() for extent, digest in each.items()}
        found |= layout.digests_of(slot.array, [extent for extent in expected if extent not in found])
        for extent, digest in expected.items():
            if found[extent] != digest:
                raise self._damaged(extent.tensor, "it does not match the sender's digest")
        self._open_for = 0
        self.sealed = Snapshot(info, layout, layout.snapshot_digest(expected), slot, self._changes)
        return self.sealed

    def require_sealed(self, version: int) -> Snapshot:
        if self.sealed is None or self.sealed.info.version != version:
            raise BatonError(f"version {version} is not staged and verified", Code.SUPERSEDED)
        return self.sealed

    def promote(self, version: int) -> None:
        self.served = self.require_sealed(version)
        self.sealed = None
        self._spare.unlock()

    def discard_served(self) -> None:
        """Goes back to holding no snapshot. An update that is arriving keeps its slot."""
        assert self.served is not None
        damaged = self.served.slot
        self.slots = [self._spare, self._new_slot()]
        self.served = None
        damaged.close()

    def buckets(self, snapshot: Snapshot) -> Iterator[weights_pb2.Bucket]:
        extents = cut(snapshot.layout.digests_in(snapshot.info))
        for bucket in packing.inline_buckets(snapshot.layout, snapshot.slot.array, extents):
            # Sending stops once the snapshot is no longer served, since the next update could overwrite it.
            if snapshot is not self.served:
                raise BatonError(f"version {snapshot.info.version} was replaced", Code.SUPERSEDED)
            bucket.version = snapshot.info.version
            yield bucket

    @property
    def _spare(self) -> SharedBuffer:
        return self.slots[1] if self.served and self.served.slot is self.slots[0] else self.slots[0]

    @property
    def _slot_bytes(self) -> int:
        return max(self.staged_layout.nbytes, 1)  # An empty file cannot be memory-mapped.

    def _new_slot(self) -> SharedBuffer:
        try:
            return SharedBuffer.create(self.staged_layout.nbytes, self._folder)
        except OSError as error:
            size = self.staged_layout.nbytes
            place = self._folder or "memory"
            raise ValueError(f"cannot keep 2 x {size} bytes in {place}: {error.strerror}") from None

    def _set_spare(self, slot: SharedBuffer) -> None:
        if slot is not self._spare and not self._unfinished:
            self._spare.close()  # A traceback's reference could otherwise keep the old buffer allocated.
        self.slots[self.slots.index(self._spare)] = slot
        self._is_writable = False
        self._unfinished = 0
        self._digests = defaultdict(dict)
        self._changes = {}

    def _require_idle(self, version: int) -> None:
        self.require_open(version)
        if self._unfinished:
            raise BatonError(f"a bucket of version {version} has not arrived", Code.TRANSFER_FAILED)

    def _start_writing(self, bucket: weights_pb2.Bucket) -> None:
        self.require_open(bucket.version)
        for extent in map(Extent.of, bucket.pieces):
            if not self.staged_layout.holds(extent):
                raise BatonError(f"the model has no such bytes in tensor number {extent.tensor}", Code.REFUSED)
        if not self._is_writable:
            if len(self._spare.array) != self._slot_bytes or not self._spare.try_lock(writing=True):
                self._set_spare(self._new_slot())
                self._spare.try_lock(writing=True)
            self._is_writable = True
        for tensor, start, length in map(Extent.of, bucket.pieces):
            known = self._digests[tensor]
            for overlapped in [each for each in known if start - each.length < each.start < start + length]:
                del known[overlapped]

    def _hash(self, extent: Extent) -> int:
        """Hashes a byte range and records the digest.

        It runs right after each write, while the bytes are in the CPU cache and the transfer continues.
        """
        digest = self._digests[extent.tensor][extent] = self.staged_layout.digest_of(self._spare.array, extent)
        return digest

    def _patch(self, extent: Extent, encoded: Bytes, base_digest: str, digest: int) -> None:
        """Writes one range of new weights into the spare buffer, given its delta from the served weights.

        The spare buffer usually holds the version before the served one, so the previous update's delta is applied
        first.
        """
        layout = self.staged_layout
        served = self.served
        if served is None or served.digest != base_digest or served.layout.digest != layout.digest:
            raise ValueError("its delta is against a snapshot that this replica does not hold")
        target = layout.bytes_of(self._spare.array, extent)
        itemsize = layout.specs[extent.tensor].dtype.itemsize
        changes = self._changes[extent] = delta.decode(encoded, extent.length, itemsize)
        if extent in served.changes:
            served.changes[extent].apply(target)
            changes.apply(target)
            if self._hash(extent) == digest:
                return
        target[:] = layout.bytes_of(served.slot.array, extent)
        changes.apply(target)
        self._hash(extent)

    def _damaged(self, tensor: int, cause: str) -> BatonError:
        name = self.staged_layout.specs[tensor].name
        return BatonError(f"tensor {name!r} did not arrive whole: {cause}", Code.REFUSED)


def _other_model() -> BatonError:
    return BatonError("the snapshot is of another architecture or dtype", Code.REFUSED)
