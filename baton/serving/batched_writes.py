"""Connections that write once in a turn of the event loop.

A write to a socket costs as much as all else that a token needs, and uvicorn writes a head apart from its body.
"""

import asyncio
from typing import Any, cast

from starlette.types import Scope

from baton.serving.request_heads import BoundedHeads
from baton.timeouts import timeouts

_KEY = "baton.transport"


def batching_protocol() -> type[asyncio.Protocol]:
    """uvicorn's HTTP protocol, for the running loop."""
    batch = _Batch()

    class Batching(BoundedHeads):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            self._batched = BatchedTransport(transport, batch)
            self.app_state = {_KEY: self._batched}
            super().connection_made(cast(asyncio.Transport, self._batched))

        def pause_writing(self) -> None:
            self._batched.has_room = False
            super().pause_writing()

        def resume_writing(self) -> None:
            self._batched.has_room = True
            super().resume_writing()

    return Batching


def chunked_transport(scope: Scope) -> "BatchedTransport | None":
    """The request's connection, if a response without a length goes out on it in chunks."""
    return scope.get("state", {}).get(_KEY) if scope.get("http_version") == "1.1" else None


class _Batch:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: list[BatchedTransport] = []

    def add(self, transport: "BatchedTransport") -> None:
        if not self._due:
            self._loop.call_soon(self._flush)
        self._due.append(transport)

    def _flush(self) -> None:
        due, self._due = self._due, []
        for transport in due:
            transport.flush()


class BatchedTransport:
    __slots__ = ("_batch", "_is_watched", "_transport", "_unsent", "_written", "has_room", "is_closing")

    def __init__(self, transport: asyncio.Transport, batch: _Batch) -> None:
        self.has_room = True
        self.is_closing = transport.is_closing
        self._transport = transport
        self._batch = batch
        self._unsent: list[bytes] = []
        self._written, self._is_watched = 0, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._unsent:
            self._batch.add(self)
        self._unsent.append(data)

    def write_chunk(self, data: bytes) -> None:
        """Goes on with a response that has begun, without the cost of ASGI. An empty chunk would end it."""
        if self.is_closing():  # uvicorn tells only the last of several pipelined requests.
            raise ConnectionResetError
        if data:
            self.write(b"%x\r\n%s\r\n" % (len(data), data))

    def flush(self) -> None:
        if self._unsent and not self.is_closing():
            self._transport.write(data := b"".join(self._unsent))
            self._written += len(data)
            if not self._is_watched and self._transport.get_write_buffer_size():
                self._watch(taken_before=-1)
        self._unsent.clear()

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def _watch(self, taken_before: int) -> None:
        """Drops a caller that takes no byte for a whole period. A plain close would wait for it to read the rest."""
        waiting = self._transport.get_write_buffer_size()
        self._is_watched, taken = bool(waiting), self._written - waiting
        if waiting and taken == taken_before:
            self._transport.abort()
        elif waiting:
            asyncio.get_running_loop().call_later(timeouts().stall, self._watch, taken)
