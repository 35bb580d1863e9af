"""How a snapshot's bytes reach the replicas: in shared memory, or in buckets whose headers go by the `Put` RPC."""

from collections.abc import Callable, Sequence
from typing import Protocol

from baton.v1 import weights_pb2
from baton.weights.buffers import Bytes
from baton.weights.receivers import Receivers
from baton.weights.transports import shared
from baton.weights.transports.collective import CollectiveSender
from baton.weights.transports.inline import InlineSender


class Sender(Protocol):
    """Lives from one update to the next. Its calls raise a retryable BatonError on failure."""

    @property
    def buffers(self) -> Sequence[Bytes]:
        """Two buffers: one is filled while the other is sent."""

    def connect(self, receivers: Receivers) -> None: ...

    def send(self, receivers: Receivers, bucket: weights_pb2.Bucket, buffer: int) -> None: ...

    def close(self) -> None: ...


# Each makes a sender from the bucket size in bytes.
SENDERS: dict[str, Callable[[int], Sender]] = {
    "grpc": InlineSender,
    "gloo": lambda bucket_bytes: CollectiveSender("gloo", bucket_bytes),
    "nccl": lambda bucket_bytes: CollectiveSender("nccl", bucket_bytes),
}
TRANSPORTS = ("shared", *SENDERS)


def nccl_obstacle(own_gpu: str | None, receivers: Sequence[weights_pb2.Receiver]) -> str | None:
    """Why these processes cannot form a NCCL group. Each replica receives on its first GPU."""
    if own_gpu is None:
        return "the publisher uses no GPU"
    owners = {own_gpu: "the publisher"}
    for receiver in receivers:
        if not receiver.gpus:
            return f"replica {receiver.id} has no GPU"
        if receiver.gpus[0] in owners:
            return f"replica {receiver.id} shares a GPU with {owners[receiver.gpus[0]]}"
        owners[receiver.gpus[0]] = f"replica {receiver.id}"
    return None


def auto_transports(own_gpu: str | None, node: str, receivers: Sequence[weights_pb2.Receiver]) -> list[str]:
    """The transports that can reach all these replicas, the fastest first."""
    found = [] if shared.obstacle(node, receivers) else ["shared"]
    if own_gpu is None or not any(receiver.gpus for receiver in receivers):
        found.append("gloo")
    elif not nccl_obstacle(own_gpu, receivers):
        found.append("nccl")
    return [*found, "grpc"]
