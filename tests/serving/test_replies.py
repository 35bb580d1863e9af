"""Answers over HTTP: the real server, routes and dispatcher, with the test in the place of the replica."""

import asyncio
import json
import logging

import httpx
import pytest
from prometheus_client import CollectorRegistry, Histogram

from baton.runtime.limits import Timeouts
from baton.serving import metrics
from baton.serving.api.native import NativeAnswer
from baton.serving.dispatcher import Dispatcher
from baton.serving.http import listener, replies
from baton.serving.http.app import create_app
from baton.serving.http.generation_routes import GENERATION_ROUTERS
from baton.v1.rollout_pb2 import Progress
from tests.support.waiting import until


class Frontend:
    id = "r0"

    def __init__(self):
        self.dispatcher, self.attempts, self.cancelled = Dispatcher(self), [], []
        self.start, self.cancel = self.attempts.append, self.cancelled.append

    def choose(self, call):
        return self

    def say(self, *token_ids, **fields):
        fields = {"version": 0, "text": "x" * len(token_ids)} | fields
        self.dispatcher.on_progress(Progress(attempt=self.attempts[-1].id, token_ids=token_ids, **fields))

    async def begin(self, headers=None, **fields):
        """Returns once the replica has the request. The task that it returns gives the response, its body unread."""
        url, count = f"http://{self.address}/generate", len(self.attempts)
        request = self.client.build_request("POST", url, json={"prompt_ids": [1, 2]} | fields, headers=headers)
        head = asyncio.create_task(self.client.send(request, stream=True))
        await until(lambda: len(self.attempts) > count)
        return head

    async def open_stream(self):
        head = await self.begin(stream=True)
        self.say()
        return await head


@pytest.fixture
async def front(request, monkeypatch):
    monkeypatch.setattr(listener, "timeouts", lambda: Timeouts(**getattr(request, "param", {})))
    front = Frontend()
    listening = listener.http_listener("127.0.0.1:0", create_app("test", GENERATION_ROUTERS, frontend=front))
    async with listening as front.address, httpx.AsyncClient(trust_env=False, timeout=60) as front.client:
        yield front


async def events_of(response):
    return [json.loads(line[5:]) for line in (await response.aread()).splitlines() if line.startswith(b"data: {")]


@pytest.mark.parametrize("headers", [{}, {"origin": "x", "content-type": "application/json; charset=utf-8"}])
async def test_a_stream_joins_to_the_whole_response(front, headers):
    responses = []
    for stream in (False, True):
        head = await front.begin(headers, request_id="a", stream=stream)
        front.say(global_steps=0)
        if stream:
            await head
        front.say(5, global_steps=0, log_probs=[-0.5], end=Progress.INTERRUPTED)
        await front.client.get(f"http://{front.address}/none")  # The stream sends that token meanwhile.
        front.say(6, 7, version=9, global_steps=1, log_probs=[-1, -2], end=Progress.STOP)
        responses.append(await head)
        await responses[-1].aread()
    whole = responses[0].json()
    events = await events_of(responses[1])
    joined = events[-1]
    for event in reversed(events[:-1]):
        joined = joined | {name: event[name] + joined[name] for name in ("token_ids", "log_probs", "text", "spans")}
    assert len(events) == 2
    assert whole == joined
    assert [(span["start"], span["end"], span["version"]) for span in whole["spans"]] == [(0, 1, 0), (1, 3, 9)]
    assert (whole["prompt_ids"], whole["min_global_steps"], whole["max_global_steps"]) == ([1, 2], 0, 1)
    assert responses[1].content.endswith(b"data: [DONE]\n\n")


async def test_a_caller_that_leaves_aborts_its_request(front):
    await (await front.open_stream()).aclose()
    await until(lambda: front.cancelled)
    assert (front.cancelled, front.dispatcher.open_calls) == ([front.attempts[0].id], 0)


async def test_a_caller_that_leaves_aborts_a_request_that_does_not_stream(front):
    (await front.begin()).cancel()
    await until(lambda: front.cancelled)
    assert front.dispatcher.open_calls == 0


@pytest.mark.parametrize("front", [{"stall": 0.2}], indirect=True)
async def test_a_caller_that_stops_reading_aborts_its_request(front):
    response = await front.open_stream()
    front.say(1, text="x" * 30_000_000)
    await until(lambda: front.cancelled)
    assert (response.status_code, front.dispatcher.open_calls) == (200, 0)


async def test_a_failure_is_a_status_before_the_stream_begins_and_an_event_after(front):
    head = await front.begin(stream=True)
    front.say(version=None, end=Progress.INVALID, error="too long")
    response = await head
    assert (response.status_code, json.loads(await response.aread())["error"]["message"]) == (400, "too long")
    response = await front.open_stream()
    front.say(end=Progress.INVALID, error="too long")
    assert (response.status_code, (await events_of(response))[-1]["error"]["message"]) == (200, "too long")


async def test_a_caller_that_leaves_aborts_its_stream_even_with_a_request_pipelined_behind_it(front):
    body = b'{"prompt_ids": [1], "stream": true}'
    _, writer = await asyncio.open_connection(*front.address.split(":"))
    writer.write(b"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body) * 2)
    await until(lambda: front.attempts)
    writer.transport.abort()
    await until(lambda: front.say(1) or front.cancelled)
    assert front.dispatcher.open_calls == 0


async def test_a_slow_reader_gets_what_it_missed_in_fewer_events_and_loses_nothing(front):
    response = await front.open_stream()
    for token in range(200):
        front.say(token, text="x" * 100_000)
        await asyncio.sleep(0)
    front.say(end=Progress.STOP)
    events = await events_of(response)
    assert [token for event in events for token in event["token_ids"]] == list(range(200))
    assert sum(len(event["text"]) for event in events) == 200 * 100_000
    assert 1 < len(events) < 150


@pytest.mark.parametrize("end", [Progress.RUNNING, Progress.STOP])
async def test_a_bug_in_one_answer_ends_that_request_and_not_the_reader_of_the_link(front, monkeypatch, end):
    response = await front.open_stream()
    monkeypatch.setattr(NativeAnswer, "encode", lambda *_, **__: 1 / 0)
    front.say(1, end=end)
    with pytest.raises(httpx.RemoteProtocolError):
        await response.aread()
    assert front.dispatcher.open_calls == 0


async def test_a_stream_that_waits_says_so(front, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.01)
    lines = (await (await front.begin(stream=True))).aiter_lines()
    assert [await anext(lines) for _ in range(4)] == [": waiting", ""] * 2
    front.say(1, end=Progress.STOP)
    assert [json.loads(line[5:])["token_ids"] async for line in lines if line.startswith("data: {")] == [[1]]


async def test_requests_that_end_together_have_a_line_each_before_they_are_answered(front, caplog):
    caplog.set_level(logging.INFO, "baton")
    heads = [await front.begin(request_id=name) for name in "ab"]
    front.dispatcher.abort_all()
    assert [(await head).status_code for head in heads] == [200, 200]
    lines = "\n".join(caplog.messages).splitlines()
    assert [line.split()[:2] for line in lines] == [[f'request_id="{name}"', "ended=aborted"] for name in "ba"]


def test_durations_are_scraped_as_the_librarys_histogram_is(monkeypatch):
    monkeypatch.setattr(metrics, "REGISTRY", CollectorRegistry())
    ours, theirs = metrics.Durations("a", ""), Histogram("a", "", buckets=metrics.SECONDS, registry=None)
    for seconds in (0, 0.005, 0.3, 1, 5000):
        ours.observe(seconds), theirs.observe(seconds)
    [found], [expected] = ours.collect(), theirs.collect()
    assert (found.type, found.samples) == (expected.type, expected.samples)
