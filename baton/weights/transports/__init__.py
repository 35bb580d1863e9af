"""The ways to bring a snapshot to one replica of each node. That replica then shares it with its neighbours."""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from baton.weights.transports.base import Transport

# `auto` takes the first that can be used, and an update's last try takes the last. Each is imported only when used.
TRANSPORTS = {
    "nccl": "baton.weights.transports.collective:Nccl",
    "gloo": "baton.weights.transports.collective:Gloo",
    "grpc": "baton.weights.transports.in_messages:Grpc",
}
# Under `shared`, every replica maps the publisher's own memory, so no transport is needed.
TRANSPORT_CHOICES = ("auto", "shared", *TRANSPORTS)


def transport_class(name: str) -> "type[Transport]":
    found: type[Transport] = pkgutil.resolve_name(TRANSPORTS[name])
    return found


def needs_gpu(choice: str) -> bool:
    return choice in TRANSPORTS and transport_class(choice).needs_gpu
