"""Runs the generate calls of an HTTP request, and responds with one JSON document or with server-sent events."""

import asyncio
import contextlib
import functools

from aiohttp import HttpVersion11, web

from baton.errors import BatonError
from baton.serving.api.base import Answer, Json
from baton.serving.call import Call, Delta, DeltaReader
from baton.serving.dispatcher import Dispatcher, Result
from baton.serving.http import json_response

_KEEP_ALIVE_SECONDS = 15  # An idle stream is pinged this often, or proxies would close it.
_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}


async def reply(
    request: web.BaseRequest, dispatcher: Dispatcher, calls: list[Call], answer: Answer, stream: bool
) -> web.StreamResponse:
    results: list[Result] = []
    try:
        results.extend(map(dispatcher.submit, calls))
        if stream:
            return await _EventStream(request, calls, results, answer).run()
        await (results[0] if len(results) == 1 else asyncio.gather(*results))
        return json_response(answer.whole([Delta.all_of(call) for call in calls]))
    finally:
        # Abort the last calls first: they may be queued, and aborting a running call would start one of them.
        for call in reversed(calls):
            dispatcher.withdraw(call)


class _EventStream:
    """Streams server-sent events. New tokens go straight to the socket from `_on_progress`, to avoid waking a task.

    `run` writes the first and last events, and also the tokens while the client reads too slowly.
    """

    def __init__(self, request: web.BaseRequest, calls: list[Call], results: list[Result], answer: Answer) -> None:
        self._request, self._calls, self._results, self._answer = request, calls, results, answer
        self._readers = dict(enumerate(map(DeltaReader, calls)))
        self._has_work = asyncio.Event()
        # This is the client's connection while `run` waits, so `_on_progress` can write to it. Otherwise it is None.
        self._idle_transport: asyncio.Transport | None = None
        self._error: Exception | None = None

    async def run(self) -> web.StreamResponse:
        for index, (call, result) in enumerate(zip(self._calls, self._results, strict=True)):
            call.on_progress = functools.partial(self._on_progress, index)
            result.add_done_callback(self._on_end)
        # The 200 header waits until a replica accepts the prompt, so that a refusal can still set the HTTP status.
        while not (self._all_ended() or any(call.taken for call in self._calls)) and await self._wait():
            pass
        response = web.StreamResponse(headers=_HEADERS)
        try:
            await response.prepare(self._request)
            events = list(self._answer.opening_events())
            while not self._take_events(events):
                await response.write(self._answer.encode(events))
                self._idle_transport = self._request.transport if self._request.version == HttpVersion11 else None
                was_woken, events, self._idle_transport = await self._wait(), [], None
                if not was_woken:
                    await response.write(b": waiting\n\n")
            await response.write_eof(self._answer.encode(events, is_last=True))
        except ConnectionError:
            pass
        finally:
            self._idle_transport = None
        return response

    async def _wait(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                await self._has_work.wait()
        if self._error is not None:
            raise self._error
        was_woken = self._has_work.is_set()
        self._has_work.clear()
        return was_woken

    def _on_end(self, result: Result) -> None:
        result.exception()  # Reading the exception stops asyncio from logging it as never retrieved.
        self._has_work.set()

    def _on_progress(self, index: int) -> None:
        transport = self._idle_transport
        if transport is None or transport.is_closing() or transport.get_write_buffer_size():
            self._has_work.set()
            return
        try:
            delta = self._readers[index].take()
            if delta and (data := self._answer.encode(self._answer.events(index, delta))):
                # The data is framed by hand as an HTTP/1.1 chunk, since this write bypasses aiohttp.
                transport.write(b"%x\r\n%s\r\n" % (len(data), data))
        except Exception as error:
            self._error = error
            self._has_work.set()

    def _all_ended(self) -> bool:
        """Returns whether all of the request's generations have ended. Raises if one has failed."""
        return len([result.result() for result in self._results if result.done()]) == len(self._calls)

    def _take_events(self, events: list[Json]) -> bool:
        """Appends the events for all unsent tokens to `events`. Returns True if the stream is then complete."""
        for index, reader in list(self._readers.items()):
            if delta := reader.take():
                events += self._answer.events(index, delta)
                if delta.is_last:
                    del self._readers[index]
        try:
            if not self._all_ended():
                return False
            events += self._answer.closing_events()
        except BatonError as error:
            events.append(self._answer.error_event(self._request.path, error))
        return True
