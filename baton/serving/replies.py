"""Answering an HTTP request from its calls, whole or as server-sent events.

However the answer ends, by a failure or by a caller that left, the calls that still run are aborted.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from baton import tasks
from baton.errors import BatonError, Code
from baton.serving.call import Call
from baton.serving.dispatcher import Dispatcher, Result
from baton.serving.feed import Feed, Piece
from baton.serving.http_errors import error_body
from baton.timeouts import timeouts

END_OF_STREAM = b"data: [DONE]\n\n"
_KEEP_ALIVE_SECONDS = 15  # Proxies close a stream that stays silent.
_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")]


class Format(Protocol):
    """How a route words its answer."""

    def whole(self, pieces: Sequence[Piece]) -> Any:
        """Each piece is all of a call."""

    def opening_events(self) -> Iterable[Any]: ...

    def events(self, index: int, piece: Piece) -> Iterable[Any]: ...

    def closing_events(self) -> Iterable[Any]: ...


async def reply(request: Request, dispatcher: Dispatcher, calls: list[Call], form: Format, stream: bool) -> Response:
    running = _Running(dispatcher, calls)
    try:
        running.start(streams=stream)
        # A stream begins once a replica has checked its prompt, so that a refusal still gets its own status.
        ready = running.until(running.any_taken if stream else running.all_ended)
        patience = [asyncio.sleep(_KEEP_ALIVE_SECONDS)] if stream else []
        await tasks.race(ready, _disconnection(request.receive), *patience)
    except BaseException:
        running.close()
        raise
    if stream:
        return _EventStream(running, form)
    whole = form.whole([piece for call in calls if (piece := Feed(call).take())])
    return Response(msgspec.json.encode(whole), media_type="application/json")


class _Running:
    def __init__(self, dispatcher: Dispatcher, calls: list[Call]) -> None:
        self.calls = calls
        self.changed = asyncio.Event()
        self._dispatcher = dispatcher
        self._results: list[Result] = []
        self._failure: BaseException | None = None

    def start(self, streams: bool) -> None:
        for call in self.calls:
            call.on_news = self.changed.set if streams else None
            self._results.append(self._dispatcher.submit(call))
            self._results[-1].add_done_callback(self._on_end)

    def any_taken(self) -> bool:
        return not self._failure and any(call.taken or call.so_far.stop_reason for call in self.calls)

    def all_ended(self) -> bool:
        return all(call.so_far.stop_reason for call in self.calls)

    def raise_any_failure(self) -> None:
        if self._failure:
            raise self._failure

    async def until(self, condition: Callable[[], bool]) -> None:
        """The dispatcher ends every call by some deadline."""
        while not condition():
            self.raise_any_failure()
            self.changed.clear()
            await self.changed.wait()

    def close(self) -> None:
        for call, result in reversed(list(zip(self.calls, self._results, strict=False))):
            if not result.done():
                self._dispatcher.abort(call.id)

    def _on_end(self, result: Result) -> None:
        self._failure = result.exception() or self._failure
        self.changed.set()


class _EventStream(Response):
    def __init__(self, running: _Running, form: Format) -> None:
        super().__init__()
        self._running = running
        self._form = form
        self._writes = 0  # Odd while one is under way.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            await tasks.race(self._write_all(scope["path"]), self._watch_writes(), _disconnection(receive))
        except BatonError:
            pass  # The caller left.
        finally:
            self._running.close()

    async def _write_all(self, path: str) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        await self._write(encode_events(self._form.opening_events()))
        try:
            await self._write_pieces()
            last = self._form.closing_events()
        except BatonError as error:
            last = [error_body(path, error)]
        await self._write(encode_events(last) + END_OF_STREAM, more=False)

    async def _write_pieces(self) -> None:
        running, feeds = self._running, dict(enumerate(map(Feed, self._running.calls)))
        while feeds:
            running.changed.clear()
            events: list[Any] = []
            for index, feed in list(feeds.items()):
                if piece := feed.take():
                    events += self._form.events(index, piece)
                    if piece.is_last:
                        del feeds[index]
            await self._write(encode_events(events) or b": waiting\n\n")
            if feeds and not running.changed.is_set():
                running.raise_any_failure()
                await running.changed.wait()

    async def _write(self, body: bytes, more: bool = True) -> None:
        self._writes += 1
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
        self._writes += 1

    async def _watch_writes(self) -> None:
        """Wakes a silent stream, and returns if the caller stops reading. A timer for each token would cost more."""
        stuck_for = 0.0
        while stuck_for < timeouts().stall:
            before = self._writes
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            stuck_for = stuck_for + _KEEP_ALIVE_SECONDS if self._writes == before and before % 2 else 0
            if self._writes == before:
                self._running.changed.set()


def encode_events(events: Iterable[Any]) -> bytes:
    lines = b"".join([b"data: %s\n\n" % msgspec.json.encode(event) for event in events])
    for separator in () if lines.isascii() else "\x85\u2028\u2029":  # Some clients break lines at these too.
        lines = lines.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return lines


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise BatonError("the caller closed the connection", Code.UNREACHABLE)
