"""Runs the generate calls of an HTTP request, and responds with one JSON document or with server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from baton.errors import BatonError, is_past_context
from baton.serving.api.base import Answer, Json, to_json
from baton.serving.call import Call, Delta, DeltaReader
from baton.serving.dispatcher import Dispatcher, Result

EVENT_STREAM = "text/event-stream"
JSON_OR_EVENTS: dict[int | str, dict[str, Any]] = {
    200: {"description": "The whole response, or with `stream` its parts as events.", "content": {EVENT_STREAM: {}}}
}
KEEP_ALIVE_SECONDS = 15  # A stream with nothing to say sends a comment this often, or proxies would close it.
_STREAM_HEADERS = {"Content-Type": EVENT_STREAM, "Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def json_response(document: Json) -> Response:
    return Response(to_json(document), media_type="application/json")


async def reply(dispatcher: Dispatcher, calls: list[Call], answer: Answer, stream: bool, path: str) -> Response:
    """`path` decides the format of an error that comes after a stream has begun."""
    if stream:
        return _EventStream(dispatcher, calls, answer, path)
    try:
        await asyncio.gather(*[dispatcher.submit(call) for call in calls])
        return json_response(answer.whole([Delta.all_of(call) for call in calls]))
    finally:
        _withdraw(dispatcher, calls)


def _withdraw(dispatcher: Dispatcher, calls: list[Call]) -> None:
    """The last calls go first: they may be queued, and aborting a running call would start one of them."""
    for call in reversed(calls):
        dispatcher.withdraw(call)


class _EventStream(StreamingResponse):
    """Streams the calls' tokens. A slow reader gets what it has missed in one event, so no events pile up."""

    def __init__(self, dispatcher: Dispatcher, calls: list[Call], answer: Answer, path: str) -> None:
        super().__init__(self._chunks(), headers=_STREAM_HEADERS)
        self._dispatcher = dispatcher
        self._calls = calls
        self._answer = answer
        self._path = path
        self._readers = {index: DeltaReader(call) for index, call in enumerate(calls)}
        self._ended: list[Result] = []
        self._has_news = asyncio.Event()
        self._is_ping_due = False
        self._ping_timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The connection cancels this when the caller leaves, so no task has to listen for that."""
        try:
            self._schedule_ping()
            for call in self._calls:
                call.on_progress = self._has_news.set
                self._dispatcher.submit(call).add_done_callback(self._on_end)
            await self._wait_until_accepted()
            await self.stream_response(send)
        finally:
            if self._ping_timer is not None:
                self._ping_timer.cancel()
            _withdraw(self._dispatcher, self._calls)
            del self.body_iterator  # It refers back to this object.

    async def _wait_until_accepted(self) -> None:
        """The status is sent only once a replica has accepted the prompt, so that a refusal can still set it."""
        try:
            while not (self._have_all_ended() or self._is_ping_due or any(call.taken for call in self._calls)):
                await self._wait_for_news()
        except BatonError as error:
            if not (self._answer.STREAMS_FULL_CONTEXT and is_past_context(error)):
                raise

    async def _chunks(self) -> AsyncIterator[bytes]:
        events = list(self._answer.opening_events())
        while True:
            events += self._new_events()
            try:
                if self._have_all_ended():
                    events += self._answer.closing_events()
                    break
            except BatonError as error:
                events += self._answer.error_events(self._path, error)
                break
            if events:
                yield self._answer.encode(events)
            elif self._is_ping_due:
                yield b": waiting\n\n"
            events = []
            self._is_ping_due = False
            await self._wait_for_news()
        yield self._answer.encode(events, is_last=True)

    def _new_events(self) -> list[Json]:
        events: list[Json] = []
        for index, reader in list(self._readers.items()):
            delta = reader.take()
            if delta is None:
                continue
            events += self._answer.events(index, delta)
            if delta.is_last:
                del self._readers[index]
        return events

    def _have_all_ended(self) -> bool:
        """Raises if one of the calls has failed."""
        for result in self._ended:
            result.result()
        return len(self._ended) == len(self._calls)

    async def _wait_for_news(self) -> None:
        await self._has_news.wait()
        self._has_news.clear()

    def _on_end(self, result: Result) -> None:
        result.exception()  # Reading the exception stops asyncio from logging it as never retrieved.
        self._ended.append(result)
        self._has_news.set()

    def _schedule_ping(self) -> None:
        self._ping_timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._on_ping_due)

    def _on_ping_due(self) -> None:
        self._is_ping_due = True
        self._has_news.set()
        self._schedule_ping()
