"""Moving weights into a store with no network between."""

import numpy as np

from baton.v1 import weights_pb2
from baton.weights.packing import Packer


def stage(store, tensors, version, global_steps=None, bucket_bytes=1 << 20, base=None):
    """Returns the bytes that a transport would have sent."""
    buffers = [np.empty(bucket_bytes, np.uint8) for _ in range(2)]
    packer = Packer(store.layout, buffers, base, as_delta=base is not None)
    store.open(version)
    sent = 0
    for bucket, buffer in packer.pack(tensors):
        bucket.version = version
        store.write(bucket, buffers[buffer][: bucket.size])
        sent += bucket.size
    sealed = store.seal(
        weights_pb2.SnapshotInfo(
            version=version, global_steps=global_steps, digests=packer.digests, layout_digest=store.layout.digest
        )
    )
    if base is not None:
        base.digest = sealed.digest
    return sent
