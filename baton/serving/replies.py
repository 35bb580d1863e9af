"""Answering an HTTP request from its calls, whole or as server-sent events.

However the answer ends, by a failure or by a caller that left, the calls that still run are aborted.
"""

import asyncio
import functools
from typing import Any

from starlette.responses import Response

from baton.errors import BatonError
from baton.serving.api.base import Answer, to_json
from baton.serving.batched_writes import chunked_transport
from baton.serving.call import Call
from baton.serving.dispatcher import Dispatcher, Result
from baton.serving.feed import Feed, Piece
from baton.serving.outlet import Outlet

_KEEP_ALIVE_SECONDS = 15  # Proxies close a stream that stays silent.
_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]


def reply(dispatcher: Dispatcher, calls: list[Call], form: Answer, stream: bool) -> Response:
    """The calls begin when the response is sent. One that fails before the first byte raises its error there."""
    return (_EventStream if stream else _Whole)(dispatcher, calls, form)


class _Reply(Outlet):
    def __init__(self, dispatcher: Dispatcher, calls: list[Call], form: Answer) -> None:
        self._dispatcher = dispatcher
        self._calls = calls
        self._form = form
        self._results: list[Result] = []
        self._ended = False

    def _open(self) -> None:
        for call in self._calls:
            self._results.append(result := self._dispatcher.submit(call))
            result.add_done_callback(self._on_end)

    def _on_end(self, result: Result) -> None:
        result.exception()  # Or asyncio logs a failure that comes after the answer.
        self._flush()

    def _all_ended(self) -> bool:
        """Raises if one has failed."""
        return len([result.result() for result in self._results if result.done()]) == len(self._calls)

    def _close(self) -> None:
        for index in reversed(range(len(self._results))):  # Or those that wait would start as the others end.
            if not self._results[index].done():
                self._dispatcher.abort(self._calls[index].id)


class _Whole(_Reply):
    async def _write_due(self) -> None:
        if self._ended or not self._all_ended():
            return
        self._ended = True
        body = to_json(self._form.whole([Piece.all_of(call) for call in self._calls]))
        headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})


class _EventStream(_Reply):
    """It begins once a replica has checked its prompt, so that a refusal still gets its own status."""

    def _open(self) -> None:
        self._transport = chunked_transport(self._scope)
        self._begun = False
        self._silent = False  # Since the timer last rang.
        self._overdue = False  # For a whole period of the timer.
        self._feeds = dict(enumerate(map(Feed, self._calls)))
        self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECONDS, self._keep_alive)
        for index, call in enumerate(self._calls):
            call.on_news = functools.partial(self._on_news, index)
        super()._open()

    def _close(self) -> None:
        self._timer.cancel()
        for call in self._calls:
            call.on_news = None
        super()._close()

    def _on_news(self, index: int) -> None:
        transport = self._transport
        if not (transport and transport.has_room and self._begun and self._writable) or self._ended:
            self._flush()
            return
        try:
            if piece := self._feeds[index].take():
                self._silent = False
                transport.write_chunk(self._form.encode(self._form.events(index, piece)))
        except Exception as error:
            self._hand_over(error)

    def _keep_alive(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECONDS, self._keep_alive)
        self._overdue, self._silent = self._silent or not self._begun, True
        self._flush()

    async def _write_due(self) -> None:
        if self._ended:
            return
        events: list[Any] = []
        if not self._begun:
            if not (self._all_ended() or self._overdue or any(call.taken for call in self._calls)):
                return
            self._begun = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            events += self._form.opening_events()
        events += self._take_events()
        body = self._form.encode(events, is_last=self._ended)
        if body or self._overdue:
            self._silent, self._overdue = self._silent and not body, False
            body = body or b": waiting\n\n"
            await self._send({"type": "http.response.body", "body": body, "more_body": not self._ended})

    def _take_events(self) -> list[Any]:
        """Those of every call, and the last ones if the answer ends with these."""
        events: list[Any] = []
        for index, feed in list(self._feeds.items()):
            if piece := feed.take():
                events += self._form.events(index, piece)
                if piece.is_last:
                    del self._feeds[index]
        try:
            if not self._all_ended():
                return events
            events += self._form.closing_events()
        except BatonError as error:
            events.append(self._form.error_event(self._scope["path"], error))
        self._ended = True
        return events
