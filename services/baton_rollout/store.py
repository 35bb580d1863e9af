"""A replica's two snapshots: the one it serves, and a spare that the next one is written to.

Only the spare is ever written, only for the version that it was opened for, and never after it is sealed.

A slot is the replica's own, or one that a publisher on this node has filled and that all its replicas map. The replica
holds a reader's lock on a slot from the seal until it no longer serves it, so the publisher cannot write there.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from baton.errors import BatonError, Code
from baton.v1 import weights_pb2
from baton.weights import delta
from baton.weights.buffers import Bytes, SharedBuffer
from baton.weights.layout import Layout
from baton.weights.transports.inline import MAX_MESSAGE_BYTES

_HASHING_THREADS = min(os.cpu_count() or 1, 8)


@dataclass(frozen=True, eq=False)
class Snapshot:
    info: weights_pb2.SnapshotInfo
    digest: str
    slot: SharedBuffer


class SnapshotStore:
    """Not thread-safe: its owner makes every change from one thread."""

    def __init__(self, layout: Layout, folder: Path | None = None) -> None:
        self.layout = layout
        try:  # Memory is used only once it is written to.
            self.slots = [SharedBuffer.create(layout.nbytes, folder) for _ in range(2)]
        except OSError as error:
            place = folder or "memory"
            raise ValueError(f"cannot keep 2 x {layout.nbytes} bytes in {place}: {error.strerror}") from None
        self.served: Snapshot | None = None  # None at version 0, which the engine read from the model.
        self.sealed: Snapshot | None = None
        self._own_slots = set(self.slots)
        self._folder = folder
        self._open_for = 0
        self._digests: dict[int, int] = {}  # Of the spare's tensors, as they are now.

    @property
    def version(self) -> int:
        return self.served.info.version if self.served else 0

    def open(self, version: int) -> None:
        if version <= self.version:
            raise BatonError(f"version {version} is not newer than the served {self.version}", Code.SUPERSEDED)
        self._open_for, self.sealed, self._digests = version, None, {}
        self._spare.unlock()

    def require_open(self, version: int) -> None:
        if version != self._open_for or not version:
            raise BatonError(f"version {version} is not being staged", Code.SUPERSEDED)

    def adopt(self, version: int, fd: int) -> None:
        """Makes a publisher's slot the spare, and takes over the descriptor."""
        with os.fdopen(fd, "r+b") as file:
            self.require_open(version)
            if os.fstat(fd).st_size != max(self.layout.nbytes, 1):
                raise BatonError("the snapshot is of another architecture or dtype", Code.REFUSED)
            self._digests = {}
            if not os.path.sameopenfile(fd, self._spare.fd):  # A publisher takes turns between two slots.
                self._replace_spare(SharedBuffer(os.fdopen(os.dup(file.fileno()), "r+b")))

    def write(self, bucket: weights_pb2.Bucket, payload: Bytes) -> None:
        self.require_open(bucket.version)
        if self._spare not in self._own_slots:
            self._replace_spare(SharedBuffer.create(self.layout.nbytes, self._folder))
            self._own_slots.add(self._spare)
        for piece in bucket.pieces:
            if piece.tensor >= len(self.layout.specs):
                raise BatonError(f"the model has no tensor number {piece.tensor}", Code.REFUSED)
            self._digests.pop(piece.tensor, None)
            try:
                self._write_piece(piece, payload[piece.bucket_offset :], bucket.base_digest)
            except ValueError as error:
                raise self._damaged(piece.tensor, str(error)) from None
            if piece.start + piece.length == self.layout.specs[piece.tensor].nbytes:
                self._digest_of(piece.tensor)  # While it is in the cache, and later buckets are on their way.

    def seal(self, info: weights_pb2.SnapshotInfo) -> Snapshot:
        self.require_open(info.version)
        if info.layout_digest != self.layout.digest or len(info.digests) != len(self.layout.specs):
            raise BatonError("the snapshot is of another architecture or dtype", Code.REFUSED)
        if not self._spare.try_lock(writing=False):
            raise BatonError(f"version {info.version} is being overwritten by a later one", Code.SUPERSEDED)
        if unhashed := [tensor for tensor in range(len(info.digests)) if tensor not in self._digests]:
            with ThreadPoolExecutor(_HASHING_THREADS, "baton-verify") as threads:  # An adopted slot is hashed whole.
                list(threads.map(self._digest_of, unhashed))
        for tensor, digest in enumerate(info.digests):
            if self._digests[tensor] != digest:
                raise self._damaged(tensor, "it does not match the sender's digest")
        self._open_for = 0
        self.sealed = Snapshot(info, self.layout.snapshot_digest(info.digests), self._spare)
        return self.sealed

    def require_sealed(self, version: int) -> Snapshot:
        if self.sealed is None or self.sealed.info.version != version:
            raise BatonError(f"version {version} is not staged and verified", Code.SUPERSEDED)
        return self.sealed

    def promote(self, version: int) -> None:
        self.served, self.sealed = self.require_sealed(version), None
        self._spare.unlock()

    def buckets(self, snapshot: Snapshot) -> Iterator[weights_pb2.Bucket]:
        """A snapshot as a peer's store takes it."""
        for tensor in range(len(self.layout.specs)):
            data = self.layout.bytes_of(snapshot.slot.array, tensor)
            for start in range(0, len(data), MAX_MESSAGE_BYTES):
                payload = data[start : start + MAX_MESSAGE_BYTES].tobytes()
                if snapshot is not self.served:  # Its slot is the spare now, and may be overwritten.
                    raise BatonError(f"version {snapshot.info.version} was replaced", Code.SUPERSEDED)
                piece = weights_pb2.Piece(tensor=tensor, start=start, length=len(payload))
                yield weights_pb2.Bucket(
                    version=snapshot.info.version, pieces=[piece], size=len(payload), payload=payload
                )

    @property
    def _spare(self) -> SharedBuffer:
        return self.slots[1] if self.served and self.served.slot is self.slots[0] else self.slots[0]

    def _replace_spare(self, slot: SharedBuffer) -> None:
        self._own_slots.discard(self._spare)
        self.slots[self.slots.index(self._spare)], self._digests = slot, {}

    def _digest_of(self, tensor: int) -> int:
        if tensor not in self._digests:
            self._digests[tensor] = self.layout.digest_of(self._spare.array, tensor)
        return self._digests[tensor]

    def _write_piece(self, piece: weights_pb2.Piece, payload: Bytes, base_digest: str) -> None:
        place = slice(piece.start, piece.start + piece.length)
        target = self.layout.bytes_of(self._spare.array, piece.tensor)[place]
        if not piece.HasField("delta_bytes"):
            target[:] = payload[: piece.length]
            return
        if self.served is None or self.served.digest != base_digest:
            raise ValueError("its delta is against a snapshot that this replica does not hold")
        target[:] = self.layout.bytes_of(self.served.slot.array, piece.tensor)[place]
        delta.apply(target, payload[: piece.delta_bytes], self.layout.specs[piece.tensor].dtype.itemsize)

    def _damaged(self, tensor: int, cause: str) -> BatonError:
        return BatonError(f"tensor {self.layout.specs[tensor].name!r} did not arrive whole: {cause}", Code.REFUSED)
