"""The `grpc` transport: the bytes travel inside the `Put` call. No collective, so replicas fail alone."""

import numpy as np

from baton.timeouts import timeouts
from baton.v1 import weights_pb2
from baton.weights.receivers import Receivers

# A message is copied whole several times on its way, so large ones only cost memory.
MAX_MESSAGE_BYTES = 8 << 20


class InlineSender:
    def __init__(self, bucket_bytes: int) -> None:
        self.buffers = [np.empty(min(bucket_bytes, MAX_MESSAGE_BYTES), np.uint8) for _ in range(2)]

    def connect(self, receivers: Receivers) -> None:
        """There is no group to form."""

    def send(self, receivers: Receivers, bucket: weights_pb2.Bucket, buffer: int) -> None:
        bucket.payload = self.buffers[buffer][: bucket.size].tobytes()
        receivers.call_each("Put", lambda _: bucket, timeouts().transfer)

    def close(self) -> None:
        """It holds only memory."""
