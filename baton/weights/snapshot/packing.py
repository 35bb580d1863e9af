"""Groups a snapshot's byte ranges into buckets, each of which is sent in one message or broadcast."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from baton.v1 import weights_pb2
from baton.weights.snapshot.buffers import Bytes
from baton.weights.snapshot.layout import Extent, Layout

# gRPC copies each message several times, so a higher limit would only use more memory.
MAX_MESSAGE_BYTES = 8 << 20


class ByteRun(NamedTuple):
    """A contiguous byte range, with its offsets in a snapshot's buffer and in a broadcast bucket."""

    slot_offset: int
    bucket_offset: int
    length: int


def buckets(layout: Layout, extents: Iterable[Extent], bucket_bytes: int) -> Iterator[weights_pb2.Bucket]:
    """Groups byte ranges into buckets, keeping the padding between tensors so that no repacking is needed."""
    bucket = weights_pb2.Bucket()
    last = None
    for extent in extents:
        padding = layout.padding_between(last, extent) if last else None
        offset = bucket.size + (padding or 0)
        if bucket.pieces and offset + extent.length > bucket_bytes:
            yield bucket
            bucket = weights_pb2.Bucket()
            offset = 0
        bucket.pieces.add(**extent._asdict(), bucket_offset=offset)
        bucket.size = offset + extent.length
        last = extent
    if bucket.pieces:
        yield bucket


def runs_of(layout: Layout, bucket: weights_pb2.Bucket) -> list[ByteRun]:
    runs: list[ByteRun] = []
    last = None
    for piece in bucket.pieces:
        extent = Extent.of(piece)
        end = runs[-1].bucket_offset + runs[-1].length if runs else 0
        if last and layout.padding_between(last, extent) == piece.bucket_offset - end:
            runs[-1] = runs[-1]._replace(length=piece.bucket_offset + piece.length - runs[-1].bucket_offset)
        else:
            runs.append(ByteRun(layout.offset_of(extent), piece.bucket_offset, piece.length))
        last = extent
    return runs


def inline_buckets(
    layout: Layout, snapshot: Bytes, extents: Iterable[Extent], bucket_bytes: int = MAX_MESSAGE_BYTES
) -> Iterator[weights_pb2.Bucket]:
    for bucket in buckets(layout, extents, min(bucket_bytes, MAX_MESSAGE_BYTES)):
        bucket.payload = b"".join(snapshot[start : start + length].data for start, _, length in runs_of(layout, bucket))
        yield bucket


def bytes_in(bucket: weights_pb2.Bucket) -> int:
    return sum(piece.delta_bytes if piece.HasField("delta_bytes") else piece.length for piece in bucket.pieces)
