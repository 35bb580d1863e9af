"""Limits on a request's line and headers, which arrive before any key is checked. uvicorn has none of its own."""

import asyncio
import json

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from baton.errors import BatonError, Code
from baton.limits import HEAD_BYTES
from baton.serving.http_errors import error_body
from baton.timeouts import timeouts


class BoundedHeads(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = 0  # Those since the last head or the last byte of a body, so trailers count too.
        self._deadline: asyncio.TimerHandle | None = None
        # A connection that has sent nothing is as idle as one between requests, and uvicorn cancels this itself.
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > HEAD_BYTES:
            self._refuse()
        elif self._deadline is None and (self.cycle is None or self.cycle.response_complete):
            # These bytes are part of a head, or of the body of a refused request. More of them put nothing off.
            self._deadline = self.loop.call_later(timeouts().transfer, self.transport.close)

    def on_headers_complete(self) -> None:
        may_be_over = self._head_bytes > HEAD_BYTES  # The same read may have brought a body.
        if may_be_over and len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > HEAD_BYTES:
            self._refuse()
            raise ValueError("the head is too large")  # This stops the parser.
        self._head_bytes = 0
        self._cancel_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _refuse(self) -> None:
        if not self.transport.is_closing() and (self.cycle is None or self.cycle.response_complete):
            error = BatonError(f"the request's line and headers are over {HEAD_BYTES >> 10} KB", Code.TOO_LARGE)
            body = json.dumps(error_body("", error)).encode()
            head = (
                b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\nconnection: close"
            )
            self.transport.write(b"%s\r\ncontent-length: %d\r\n\r\n%s" % (head, len(body), body))
        self.transport.close()

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None
