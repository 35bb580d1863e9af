"""Holds the transport that one end of an update last used."""

from baton.errors import BatonError, Code
from baton.weights.transports import TRANSPORTS, transport_class
from baton.weights.transports.base import Transport


class CurrentTransport:
    """Keeps at most one transport open, since each may hold a process and a buffer."""

    def __init__(self) -> None:
        self._name = ""
        self._transport: Transport | None = None

    def named(self, name: str) -> Transport:
        if name not in TRANSPORTS:
            raise BatonError(f"it has no transport {name!r}; start it from the publisher's release", Code.REFUSED)
        if self._transport is None or name != self._name:
            self.close()
            self._name = name
            self._transport = transport_class(name)()
        return self._transport

    @property
    def groups(self) -> list[str]:
        return self._transport.groups if self._transport else []

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()
