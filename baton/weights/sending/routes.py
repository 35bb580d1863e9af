"""Chooses how weights reach each replica. A node receives them once, and its replicas share them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from baton.errors import BatonError, Code
from baton.v1.weights_pb2 import Receiver
from baton.weights.capturing.capture import RankLocation
from baton.weights.snapshot import sharing
from baton.weights.transports import TRANSPORTS, transport_class


@dataclass(frozen=True)
class DeliveryPlan:
    """Which replicas receive a snapshot over which transport, and which map another process's memory."""

    transport: str
    local: list[Receiver]  # These replicas map the publisher's shared memory.
    heads: list[Receiver]  # On each node, the one replica that receives the snapshot over the network.
    # For each receiving replica's id, the other replicas on its node, which read its shared memory.
    neighbours: dict[str, list[Receiver]]


def choose_route(
    transport: str, senders: Sequence[RankLocation], receivers: Sequence[Receiver], avoided: Collection[str] = ()
) -> DeliveryPlan:
    own_node = senders[0].node if len(senders) == 1 else ""
    if transport == "shared":
        _refuse(transport, sharing.why_unshared(own_node, receivers))
        return DeliveryPlan(transport, list(receivers), [], {})
    local: list[Receiver] = []
    nodes: dict[tuple[str, str], list[Receiver]] = {}
    for receiver in receivers:
        can_share = receiver.node and "shared" not in avoided
        if can_share and receiver.node == own_node and transport == "auto":
            local.append(receiver)
        else:
            nodes.setdefault((receiver.node, "" if can_share else receiver.id), []).append(receiver)

    def head_order(receiver: Receiver) -> tuple[bool, ...]:
        """Ranks a node's replicas to choose the one that receives the weights.

        Prefers one on a GPU that no sending rank uses (NCCL needs that), then one that is already in a broadcast
        group, then one that holds an earlier snapshot to apply deltas to.
        """
        on_a_senders_gpu = any(sender.gpu in receiver.gpus[:1] for sender in senders)
        return on_a_senders_gpu, not receiver.groups, not receiver.snapshot_digest

    ranked = [sorted(members, key=head_order) for members in nodes.values()]
    heads = [members[0] for members in ranked]
    if transport != "auto":
        _refuse(transport, transport_class(transport).why_unusable(senders, heads))
    elif heads:
        transport = _first_usable(senders, heads, avoided)
    else:
        transport = "shared"
    return DeliveryPlan(transport, local, heads, {head.id: others for head, *others in ranked if others})


def _first_usable(senders: Sequence[RankLocation], heads: Sequence[Receiver], avoided: Collection[str]) -> str:
    *preferred, last = TRANSPORTS
    for name in preferred:
        if name not in avoided and transport_class(name).why_unusable(senders, heads) is None:
            return name
    return last


def _refuse(transport: str, cause: str | None) -> None:
    if cause:
        raise BatonError(f"cannot use {transport}: {cause}; use transport 'auto' or 'grpc'", Code.REFUSED)
