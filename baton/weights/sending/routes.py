"""Chooses how weights reach each replica. A node receives them once, and its replicas share them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from baton.errors import BatonError, Code
from baton.v1.weights_pb2 import Receiver
from baton.weights.capturing.capture import RankLocation
from baton.weights.transports import shared

TRANSPORTS = ("shared", "grpc", "gloo", "nccl")


@dataclass(frozen=True)
class Route:
    transport: str
    local: list[Receiver]  # These replicas map the publisher's shared memory.
    heads: list[Receiver]  # On each node, the one replica that receives the snapshot over the network.
    # For each receiving replica's id, the other replicas on its node, which read its shared memory.
    neighbours: dict[str, list[Receiver]]


def choose_route(
    transport: str, senders: Sequence[RankLocation], receivers: Sequence[Receiver], avoided: Collection[str] = ()
) -> Route:
    own_node = senders[0].node if len(senders) == 1 else ""
    if transport == "shared":
        _refuse(transport, shared.obstacle(own_node, receivers))
        return Route(transport, list(receivers), [], {})
    local: list[Receiver] = []
    nodes: dict[tuple[str, str], list[Receiver]] = {}
    for each in receivers:
        can_share = each.node and "shared" not in avoided
        if can_share and each.node == own_node and transport == "auto":
            local.append(each)
        else:
            nodes.setdefault((each.node, "" if can_share else each.id), []).append(each)

    def head_order(receiver: Receiver) -> tuple[bool, ...]:
        """Ranks a node's replicas to choose the one that receives the weights.

        Prefers one on a GPU that no sending rank uses (NCCL needs that), then one that is already in a broadcast
        group, then one that holds an earlier snapshot to apply deltas to.
        """
        on_a_senders_gpu = any(sender.gpu in receiver.gpus[:1] for sender in senders)
        return on_a_senders_gpu, not receiver.groups, not receiver.snapshot_digest

    ranked = [sorted(members, key=head_order) for members in nodes.values()]
    heads = [members[0] for members in ranked]
    if transport == "nccl":
        _refuse(transport, _nccl_obstacle(senders, heads))
    elif transport == "auto":
        possible = ["gloo"] if _nccl_obstacle(senders, heads) else ["nccl", "gloo"]
        transport = next((each for each in possible if each not in avoided), "grpc") if heads else "shared"
    return Route(transport, local, heads, {head.id: others for head, *others in ranked if others})


def _nccl_obstacle(senders: Sequence[RankLocation], heads: Sequence[Receiver]) -> str | None:
    if not all(sender.gpu for sender in senders):
        return "the publisher uses no GPU"
    owners = {sender.gpu: "the publisher" for sender in senders}
    for head in heads:
        if not head.gpus:
            return f"replica {head.id} has no GPU"
        if head.gpus[0] in owners:
            return f"replica {head.id} shares a GPU with {owners[head.gpus[0]]}"
        owners[head.gpus[0]] = f"replica {head.id}"
    return None


def _refuse(transport: str, obstacle: str | None) -> None:
    if obstacle:
        raise BatonError(f"cannot use {transport}: {obstacle}; use transport 'auto' or 'grpc'", Code.REFUSED)
