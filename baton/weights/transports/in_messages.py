"""The `grpc` transport: each rank sends its own shards inside `Put` calls. Deltas always travel so."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from baton.runtime.limits import timeouts
from baton.v1 import weights_pb2
from baton.weights.snapshot import packing
from baton.weights.snapshot.layout import Extent
from baton.weights.transports.base import Transfer, Transport

# Several messages are in flight, so the network stays busy while others are packed and unpacked.
_PUTS_IN_FLIGHT = 3


class Grpc(Transport):
    """It needs nothing but the connection that every replica has, so it can always be used."""

    def send(self, transfer: Transfer, extents: list[Extent]) -> None:
        capture = transfer.capture
        put_all(transfer, packing.inline_buckets(capture.layout, capture.array, extents, transfer.bucket_bytes))


def put_all(transfer: Transfer, buckets: Iterable[weights_pb2.Bucket]) -> None:
    """Raises on the failure of a replica that receives for others on its node."""
    in_flight: deque[Future[None]] = deque()
    with ThreadPoolExecutor(_PUTS_IN_FLIGHT, "baton-put") as threads:
        for bucket in transfer.labelled(buckets):
            if len(in_flight) == _PUTS_IN_FLIGHT:
                in_flight.popleft().result()
            in_flight.append(threads.submit(_put, transfer, bucket))
        for call in in_flight:
            call.result()


def _put(transfer: Transfer, bucket: weights_pb2.Bucket) -> None:
    transfer.receivers.call_each("Put", [(head, bucket) for head in transfer.heads], timeouts().transfer)
    transfer.receivers.require(transfer.heads_with_neighbours)
