"""Answers over HTTP: the real routes and dispatcher, with the test in the place of the replica and of the server."""

import asyncio
import contextlib
import json
import logging

import httpx
import pytest
from prometheus_client import CollectorRegistry, Histogram

from baton.serving import gate, http, metrics, outlet, replies
from baton.serving.api.native import NativeAnswer
from baton.serving.dispatcher import Dispatcher
from baton.serving.listeners import http_listener
from baton.timeouts import Timeouts
from baton.v1.rollout_pb2 import Progress


class Front:
    id = "r0"

    def __init__(self):
        self.dispatcher, self.attempts, self.cancelled = Dispatcher(self), [], []
        self.start, self.cancel = self.attempts.append, self.cancelled.append
        self.app = http.generation_app(self, "test")

    def choose(self, call):
        return self

    def say(self, *token_ids, **fields):
        fields = {"version": 0, "text": "x" * len(token_ids)} | fields
        self.dispatcher.on_progress(Progress(attempt=self.attempts[-1].id, token_ids=token_ids, **fields))


class Exchange:
    """One request, as uvicorn would run it."""

    def __init__(self, front, more_body=False, headers=(), **fields):
        self.sent, self.inbox, self.reading = [], asyncio.Queue(), asyncio.Event()
        self.reading.set()
        body = json.dumps({"prompt_ids": [1, 2]} | fields).encode()
        self.inbox.put_nowait({"type": "http.request", "body": body, "more_body": more_body})
        scope = {"type": "http", "method": "POST", "path": "/generate", "headers": headers, "query_string": b""}
        self.task = asyncio.create_task(front.app(scope, self.inbox.get, self.send))

    async def send(self, message):
        await self.reading.wait()
        self.sent.append(message)
        if "body" in message and not message.get("more_body"):
            self.leave()

    def leave(self):
        self.inbox.put_nowait({"type": "http.disconnect"})

    @property
    def body(self):
        return b"".join(message["body"] for message in self.sent[1:])

    @property
    def events(self):
        return [json.loads(line[5:]) for line in self.body.splitlines() if line.startswith(b"data: {")]

    async def status(self):
        await asyncio.wait_for(self.task, 10)
        return self.sent[0]["status"]


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0)


async def begin(**fields):
    exchange = Exchange(front := Front(), **fields)
    await until(lambda: front.attempts)
    return front, exchange


@pytest.mark.parametrize("headers", [[], [(b"origin", b"x"), (b"content-type", b"application/json; charset=utf-8")]])
async def test_a_stream_joins_to_the_whole_response_by_the_shortcut_and_by_fastapi(headers):
    answers = []
    for stream in (False, True):
        front, exchange = await begin(request_id="a", stream=stream, headers=headers)
        front.say(global_steps=0)
        front.say(5, global_steps=0, log_probs=[-0.5], end=Progress.INTERRUPTED)
        front.say(6, 7, version=9, global_steps=1, log_probs=[-1, -2], end=Progress.STOP)
        assert await exchange.status() == 200
        answers.append(exchange)
    whole, (first, last) = json.loads(answers[0].body), answers[1].events
    assert whole == last | {name: first[name] + last[name] for name in ("token_ids", "log_probs", "text", "spans")}
    assert [(span["start"], span["end"], span["version"]) for span in whole["spans"]] == [(0, 1, 0), (1, 3, 9)]
    assert (whole["prompt_ids"], whole["min_global_steps"], whole["max_global_steps"]) == ([1, 2], 0, 1)


async def test_a_slow_reader_gets_what_it_missed_as_one_event():
    front, exchange = await begin(stream=True)
    front.say(1)
    exchange.reading.clear()
    for token in (2, 3, 4):
        front.say(token)
        await asyncio.sleep(0)
    exchange.reading.set()
    await until(lambda: len(exchange.events) == 3)
    front.say(5, end=Progress.LENGTH)
    assert await exchange.status() == 200
    assert [event["token_ids"] for event in exchange.events] == [[1], [2], [3, 4], [5]]
    assert exchange.body.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize("fault", ["leaves", "stops reading"])
async def test_a_caller_that_is_gone_aborts_its_request(monkeypatch, fault):
    monkeypatch.setattr(outlet, "timeouts", lambda: Timeouts(stall=0.01))
    front, exchange = await begin(stream=True)
    front.say(1)
    exchange.leave() if fault == "leaves" else exchange.reading.clear()
    front.say(2)
    await exchange.status()
    assert (front.cancelled, front.dispatcher.open_calls) == ([front.attempts[0].id], 0)


async def test_a_failure_is_a_status_before_the_stream_begins_and_an_event_after():
    front, exchange = await begin(stream=True)
    front.say(version=None, end=Progress.INVALID, error="too long")
    assert (await exchange.status(), json.loads(exchange.body)["error"]["message"]) == (400, "too long")
    front, exchange = await begin(stream=True)
    front.say(1)
    front.say(end=Progress.INVALID, error="too long")
    assert (await exchange.status(), exchange.events[-1]["error"]["message"]) == (200, "too long")


@contextlib.asynccontextmanager
async def stream_on_a_socket():
    front, body = Front(), {"prompt_ids": [1], "stream": True}
    async with http_listener("127.0.0.1:0", front.app) as address, httpx.AsyncClient(trust_env=False) as client:
        request = client.build_request("POST", f"http://{address}/generate", json=body, timeout=30)
        head = asyncio.create_task(client.send(request, stream=True))
        await until(lambda: front.attempts)
        front.say()
        yield front, await head


async def test_a_caller_that_leaves_aborts_its_stream_even_with_a_request_pipelined_behind_it():
    front, body = Front(), b'{"prompt_ids": [1], "stream": true}'
    async with http_listener("127.0.0.1:0", front.app) as address:
        _, writer = await asyncio.open_connection(*address.split(":"))
        writer.write(b"POST /generate HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body) * 2)
        await until(lambda: front.attempts)
        writer.transport.abort()
        await until(lambda: front.say(1) or front.cancelled)
    assert front.dispatcher.open_calls == 0


async def test_a_full_socket_holds_tokens_back_and_loses_none():
    async with stream_on_a_socket() as (front, response):
        for token in range(200):
            front.say(token, text="x" * 100_000)
            await asyncio.sleep(0)
        front.say(end=Progress.STOP)
        events = [json.loads(line[5:]) for line in (await response.aread()).splitlines() if line[:7] == b"data: {"]
    assert [token for event in events for token in event["token_ids"]] == list(range(200))
    assert sum(len(event["text"]) for event in events) == 200 * 100_000
    assert 1 < len(events) < 150


@pytest.mark.parametrize("end", [Progress.RUNNING, Progress.STOP])
async def test_a_bug_in_one_answer_ends_that_request_and_not_the_reader_of_the_link(monkeypatch, end):
    async with stream_on_a_socket() as (front, response):
        monkeypatch.setattr(NativeAnswer, "encode", lambda *_, **__: 1 / 0)
        front.say(1, end=end)
        with pytest.raises(httpx.RemoteProtocolError):
            await response.aread()
    assert front.dispatcher.open_calls == 0


async def test_a_stream_that_waits_says_so(monkeypatch):
    monkeypatch.setattr(replies, "_KEEP_ALIVE_SECONDS", 0.01)
    front, exchange = await begin(stream=True)
    await until(lambda: exchange.body.count(b": waiting\n\n") >= 2)
    front.say(1, end=Progress.STOP)
    assert (await exchange.status(), len(exchange.events)) == (200, 1)


async def test_a_body_may_come_in_parts_but_not_stall(monkeypatch):
    exchange = Exchange(front := Front(), more_body=True)
    await until(exchange.inbox.empty)
    exchange.inbox.put_nowait({"type": "http.request", "body": b" "})
    await until(lambda: front.attempts)
    front.say(1, end=Progress.STOP)
    assert await exchange.status() == 200
    monkeypatch.setattr(gate, "timeouts", lambda: Timeouts(transfer=0.01))
    exchange = Exchange(front, more_body=True)
    assert (await exchange.status(), b"the body stalled" in exchange.body) == (400, True)


async def test_requests_that_end_together_have_a_line_each_before_they_are_answered(caplog):
    caplog.set_level(logging.INFO, "baton")
    front = Front()
    exchanges = [Exchange(front, request_id=name) for name in "ab"]
    await until(lambda: len(front.attempts) == 2)
    front.dispatcher.abort_all()
    await until(lambda: exchanges[1].sent)
    lines = "\n".join(caplog.messages).splitlines()
    assert [line.split()[:2] for line in lines] == [[f'request_id="{name}"', "ended=aborted"] for name in "ba"]
    assert [await each.status() for each in exchanges] == [200, 200]


def test_durations_are_scraped_as_the_librarys_histogram_is(monkeypatch):
    monkeypatch.setattr(metrics, "REGISTRY", CollectorRegistry())
    ours, theirs = metrics.Durations("a", ""), Histogram("a", "", buckets=metrics.SECONDS, registry=None)
    for seconds in (0, 0.005, 0.3, 1, 5000):
        ours.observe(seconds), theirs.observe(seconds)
    [found], [expected] = ours.collect(), theirs.collect()
    assert (found.type, found.samples) == (expected.type, expected.samples)
