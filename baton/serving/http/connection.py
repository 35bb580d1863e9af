"""What uvicorn leaves to a proxy: limits on a request's head, and ending the requests of a caller that has left."""

import asyncio
import re
from typing import Any

from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from baton.runtime.limits import HEAD_BYTES, HEADERS

IDLE_SECONDS = 75  # The server keeps idle connections longer than clients do, so no client reuses one as it closes.
_UPGRADE_HEADER = re.compile(rb"\r\nupgrade:", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    """One caller's connection. The `on_...` methods are httptools' callbacks; if one raises, uvicorn sends 400."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._requests: set[asyncio.Task[Any]] = set()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_lost = False
        self._url_bytes = 0
        self._header_count = 0
        self._unparsed_bytes = 0  # What has come since the last whole header or part of a body.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app = self._run_request
        self._start_idle_timer()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        del self.app  # It refers back to this object.
        self._is_lost = True
        self._stop_idle_timer()
        for request in self._requests:
            request.cancel()

    def data_received(self, data: bytes) -> None:
        if not self._requests:
            # httptools drops the body of a request that offers HTTP/2, as those of Java's client do.
            data = _UPGRADE_HEADER.sub(b"\r\nignored:", data, count=1)
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > 2 * HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("A header is too long.")

    def on_message_begin(self) -> None:
        self._url_bytes = 0
        self._header_count = 0
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        self._url_bytes += len(url)
        if self._url_bytes > HEAD_BYTES:
            raise ValueError("the URL is too long")
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._unparsed_bytes = 0
        self._header_count += 1
        if self._header_count > HEADERS or len(name) + len(value) > HEAD_BYTES:
            raise ValueError("the headers are too many or too long")
        super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    async def _run_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the app on one request, and cancels it if the connection is lost."""
        if self._is_lost:
            return
        request = asyncio.current_task()
        assert request is not None
        self._requests.add(request)
        self._stop_idle_timer()
        try:
            await self.config.loaded_app(scope, receive, send)
        except asyncio.CancelledError:
            self.transport.abort()
        finally:
            self._requests.remove(request)
            if not self._requests and not self.transport.is_closing():
                self._start_idle_timer()

    def _start_idle_timer(self) -> None:
        """uvicorn's own timer stops at the first byte, so a head that never ends would keep its connection."""
        self._idle_timer = self.loop.call_later(IDLE_SECONDS, self.transport.close)

    def _stop_idle_timer(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
