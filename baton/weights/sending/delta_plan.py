"""Sending only the weights that changed (a delta): each rank's buckets, and when a delta is worth it."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from baton.v1 import weights_pb2
from baton.weights.capturing.capture import Capture
from baton.weights.snapshot import delta
from baton.weights.snapshot.layout import THREADS, Extent

# A bucket holds the changes to about this many bytes of weights, so replicas decode one while the next is encoded.
_COVERED_BYTES = 32 << 20
# An update uses whichever was faster, a delta or a full send. The slower method is tried again once the time spent on
# the faster one exceeds this many times the slower one's last duration.
_RETRY_AFTER = 20


def delta_buckets(capture: Capture, base: Capture, whole: list[Extent]) -> Iterator[weights_pb2.Bucket]:
    """Yields this rank's changes since the snapshot `base`. Adds to `whole` the byte ranges to send in full."""
    layout = capture.layout
    digests = capture.own_digests
    base_digests = base.own_digests

    def changes_in(extent: Extent) -> bytes | None:
        if extent not in base_digests:
            return None
        if digests[extent] == base_digests[extent]:
            return b""
        old = layout.bytes_of(base.array, extent)
        new = layout.bytes_of(capture.array, extent)
        return delta.encode(old, new, layout.specs[extent.tensor].dtype.itemsize)

    def bucket_of(found: dict[Extent, bytes]) -> weights_pb2.Bucket:
        bucket = weights_pb2.Bucket(base_digest=base.digest, payload=b"".join(found.values()))
        for extent, changes in found.items():
            bucket.pieces.add(
                **extent._asdict(), bucket_offset=bucket.size, delta_bytes=len(changes), digest=digests[extent]
            )
            bucket.size += len(changes)
        return bucket

    threads = ThreadPoolExecutor(THREADS, "baton-delta")
    found = dict[Extent, bytes]()
    covered = 0
    try:
        for extent, changes in zip(digests, threads.map(changes_in, digests), strict=True):
            if changes is None:
                whole.append(extent)
                continue
            found[extent] = changes
            covered = covered + extent.length
            if covered >= _COVERED_BYTES:
                yield bucket_of(found)
                found = {}
                covered = 0
        if found:
            yield bucket_of(found)
    finally:
        threads.shutdown(cancel_futures=True)


class DeltaChoice:
    """Chooses between deltas and full sends by timing both, since the faster one varies from run to run."""

    def __init__(self) -> None:
        # These are the seconds that the last full send (False) and the last delta (True) took.
        self._seconds = {False: 0.0, True: 0.0}
        self._streak = 0.0
        self._last = False

    @property
    def wants_delta(self) -> bool:
        own = self._seconds[self._last]
        other = self._seconds[not self._last]
        switch = other < own or self._streak > _RETRY_AFTER * other
        return not self._last if switch else self._last

    def record(self, as_delta: bool, seconds: float) -> None:
        self._streak = seconds + (self._streak if as_delta == self._last else 0)
        self._seconds[as_delta] = seconds
        self._last = as_delta
