"""Moving weights into a store with no network between."""

import numpy as np

from baton.weights.capturing.capture import Capturer
from baton.weights.capturing.sources import TensorReader
from baton.weights.sending.delta_plan import delta_buckets
from baton.weights.snapshot import packing
from baton.weights.snapshot.layout import PIECE_BYTES


class Sender:
    """The publisher's capture and packing, for one rank."""

    def __init__(self, delta=False, piece_bytes=PIECE_BYTES):
        self._capturer, self._delta = Capturer(piece_bytes, False, False), delta
        self.latest = self.base = None

    def capture(self, layout, tensors):
        self.base = self.latest if self._delta else None
        self.latest = self._capturer.capture(
            layout, lambda writers: TensorReader().read_shards(tensors, None, writers), self._delta, lambda: None
        )
        self.latest.digest = layout.snapshot_digest(self.latest.own_digests)
        return self.latest

    def info(self, version, global_steps=None):
        return self.latest.layout.info(version, global_steps, self.latest.own_digests)

    def buckets(self, version, bucket_bytes=1 << 20, as_delta=True):
        latest, whole = self.latest, []
        if self.base and as_delta:
            buckets = list(delta_buckets(latest, self.base, whole))
        else:
            buckets, whole = [], latest.extents[0]
        buckets += packing.inline_buckets(latest.layout, latest.array, whole, bucket_bytes)
        for bucket in buckets:
            bucket.version = version
        return buckets


def write(store, bucket):
    store.staging(bucket.version).write(bucket, np.frombuffer(bucket.payload, np.uint8))


def seal(store, info):
    store.staging(info.version).seal(info)


def stage(store, tensors, version, global_steps=None, bucket_bytes=1 << 20, sender=None, layout=None):
    """Returns the bytes that a transport would have sent."""
    sender = sender or Sender(piece_bytes=bucket_bytes)
    sender.capture(layout or store.layout, tensors)
    store.open(version).expect(layout or store.layout)
    for bucket in (buckets := sender.buckets(version, bucket_bytes)):
        write(store, bucket)
    seal(store, sender.info(version, global_steps))
    return sum(map(packing.bytes_in, buckets))
