"""What a transport is: it says whether it can be used, sends, and receives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from baton.errors import BatonError, Code
from baton.runtime import phases
from baton.v1 import weights_pb2
from baton.weights import ranks
from baton.weights.capturing.capture import Capture, RankLocation
from baton.weights.snapshot import packing
from baton.weights.snapshot.buffers import SharedBuffer
from baton.weights.snapshot.layout import Extent
from baton.weights.transports.receivers import Receivers


@dataclass
class Transfer:
    """One rank's view of one try at bringing a capture to the heads, which receive for their nodes."""

    capture: Capture
    receivers: Receivers
    heads: Sequence[weights_pb2.Receiver]
    heads_with_neighbours: Collection[str]
    bucket_bytes: int
    note_progress: Callable[[], None]
    bytes_sent: int = 0

    @property
    def live_heads(self) -> list[weights_pb2.Receiver]:
        return self.receivers.still_live(self.heads)

    def labelled(self, buckets: Iterable[weights_pb2.Bucket]) -> Iterator[weights_pb2.Bucket]:
        """Every bucket must pass through here. It gets the update's version, is counted, and keeps the update alive."""
        for number, bucket in enumerate(buckets):
            phases.reach("bucket", number)
            self.note_progress()
            bucket.version = self.receivers.version
            self.bytes_sent += packing.bytes_in(bucket)
            yield bucket


class Transport(ABC):
    """Carries whole tensors. A publisher's rank has one instance and a replica another, each for many updates.

    The replica hashes what arrives, so a transport need not. A failure that a retry may cure is `transfer_failed`.
    """

    needs_gpu: ClassVar[bool] = False

    @classmethod
    def why_unusable(cls, senders: Sequence[RankLocation], heads: Sequence[weights_pb2.Receiver]) -> str | None:
        return None

    def share_of(self, capture: Capture, extents_by_rank: Sequence[list[Extent]]) -> list[Extent]:
        """Returns the byte ranges that this rank sends: by default, those that it captured."""
        return extents_by_rank[ranks.rank()]

    def connect(self, transfer: Transfer) -> None:
        """Runs on each rank that has something to send, before any rank sends."""
        return

    @abstractmethod
    def send(self, transfer: Transfer, extents: list[Extent]) -> None:
        """Calls `Put` on the heads for each bucket of these ranges.

        A bucket either holds its bytes as `payload`, or names this transport, whose `receive` then fetches them.
        """

    async def join(self, request: weights_pb2.JoinRequest) -> None:
        """The replica's side of a `Join` call that `connect` makes."""
        raise BatonError("this transport forms no groups", Code.TRANSFER_FAILED)

    async def receive(self, bucket: weights_pb2.Bucket, slot: SharedBuffer, runs: list[packing.ByteRun]) -> None:
        """Writes a bucket's bytes into the replica's slot, at the places that `runs` give."""
        raise BatonError("this transport's buckets must hold their bytes", Code.TRANSFER_FAILED)

    @property
    def groups(self) -> list[str]:
        """The groups that this replica has joined and can still receive in."""
        return []

    def close(self) -> None:
        """Frees what either end holds. The instance may be used again."""
        return
