import asyncio
import contextlib
import json
import socket

import httpx
import psutil
import pytest
from fastapi import Response

from baton import BatonError, wire
from baton.request import StrictModel
from baton.runtime import addresses, limits
from baton.runtime.access import Keys, Scope
from baton.runtime.limits import Timeouts
from baton.serving.http import bodies, connection, listener
from baton.serving.http.app import create_app, router_for
from baton.v1.rollout_pb2 import GenerateRequest
from tests.support.waiting import until


class Text(StrictModel):
    text: str


def listening(answer=b"", scope=Scope.OPEN, keys=None, any_host=False):
    """GET gives `answer`, and POST its body's text."""
    router = router_for(scope)

    @router.get("/")
    async def constant():
        return Response(answer)

    @router.post("/")
    async def echo(body: Text):
        return Response(body.text)

    return listener.http_listener("127.0.0.1:0", create_app("test", [router], keys=keys, any_host=any_host))


async def get(address, **headers):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        return await client.get(f"http://{address}/", headers=headers)


async def answer_to(address, *parts):
    """All that comes until the server hangs up."""
    reader, writer = await asyncio.open_connection(*addresses.split(address))
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        for part in parts:
            writer.write(part)
            await asyncio.sleep(0)
        return await asyncio.wait_for(reader.read(), 60)
    return b""


def post(text, header_bytes=0, more=b""):
    body = json.dumps({"text": text}).encode()
    head = b"POST / HTTP/1.1\r\nhost: localhost\r\n%sconnection: close\r\ncontent-length: %d\r\nx: " % (more, len(body))
    return head + b"a" * header_bytes + b"\r\n\r\n" + body


async def test_connections_send_small_writes_at_once():
    async with listening() as address:
        with socket.create_connection(addresses.split(address)) as caller:

            def servers_ends():
                return [found for found in psutil.Process().net_connections() if found.raddr == caller.getsockname()]

            await until(servers_ends)
            with socket.fromfd(servers_ends()[0].fd, socket.AF_INET, socket.SOCK_STREAM) as accepted:
                assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"content-type": "application/x-www-form-urlencoded"}, 200),
        ({"origin": "null", "content-type": "Application/JSON; charset=utf-8"}, 200),
        ({"origin": "null", "content-type": "text/plain"}, 400),
        ({"origin": "null"}, 400),
    ],
)
async def test_only_a_browser_must_name_the_content_type(headers, status):
    async with listening() as address, httpx.AsyncClient(trust_env=False, timeout=60) as client:
        response = await client.post(f"http://{address}/", content=b'{"text": "a"}', headers=headers)
    assert response.status_code == status


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "the body is not JSON"),
        (b"\xff", "the body is not JSON"),
        (b"[]", "the body must be a JSON object"),
        (b"{}", "text: Field required"),
        (b'{"text": "", "other": 1}', "other: unknown key"),
    ],
)
async def test_a_bad_body_gets_400_with_its_cause(body, message):
    async with listening() as address, httpx.AsyncClient(trust_env=False, timeout=60) as client:
        response = await client.post(f"http://{address}/", content=body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith(message)


async def test_the_key_is_checked_before_the_body_is_read():
    async with listening(scope=Scope.GENERATION, keys=Keys(generation="k")) as address:
        assert b" 401 " in (await answer_to(address, post("hello")[:-3]))[:20]


async def test_a_request_that_offers_http_2_keeps_its_body():
    async with listening() as address:
        answer = await answer_to(address, post("hello", more=b"Connection: Upgrade\r\nUpgrade: h2c\r\n"))
    assert answer.endswith(b"\r\n\r\nhello")


async def test_what_was_written_is_sent_before_a_connection_closes():
    body = bytes(range(256)) * 40_000
    async with listening(body) as address:
        assert (await get(address)).content == (await get(address, connection="close")).content == body


@pytest.mark.parametrize("host", ["localhost", "LocalHost.:80", "127.0.0.1:8000", "127.1.2.3", "[::1]", "[::1]:80"])
async def test_without_a_key_a_loopback_host_is_served(host):
    async with listening(keys=Keys()) as address:
        assert (await get(address, host=host)).status_code == 200


@pytest.mark.parametrize("scope", [Scope.OPEN, Scope.WATCH, Scope.GENERATION])
@pytest.mark.parametrize("host", ["a.example:80", "localhost.example", "127.0.0.1.example", "localhost:1@a.example"])
async def test_without_a_key_a_foreign_host_is_refused(host, scope):
    async with listening(scope=scope, keys=Keys()) as address:
        response = await get(address, host=host)
    assert response.status_code == 403
    assert "--insecure" in response.text


@pytest.mark.parametrize(
    ("keys", "scope", "any_host", "status"),
    [
        (Keys(), Scope.GENERATION, True, 200),
        (Keys(generation="k"), Scope.GENERATION, False, 200),
        (Keys(control="k"), Scope.OPEN, False, 200),
        (Keys(control="k"), Scope.GENERATION, False, 403),
    ],
)
async def test_a_foreign_host_needs_the_routes_key_or_insecure(keys, scope, any_host, status):
    async with listening(scope=scope, keys=keys, any_host=any_host) as address:
        assert (await get(address, host="a.example", authorization="Bearer k")).status_code == status


async def test_a_key_may_come_in_anthropics_header(monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "k")
    async with listening(scope=Scope.GENERATION, keys=Keys.from_environment()) as address:
        tried = [{"x-api-key": "k"}, {"authorization": "Bearer k", "x-api-key": "other"}, {"x-api-key": "other"}, {}]
        assert [(await get(address, **headers)).status_code for headers in tried] == [200, 200, 401, 401]


async def test_a_head_has_a_limit_on_its_size_and_a_body_does_not_count():
    async with listening() as address:
        assert (await answer_to(address, post("a" * 10**6, 60_000))).endswith(b"\r\n\r\n" + b"a" * 10**6)
        assert b" 200 " in (await answer_to(address, post("", more=b"y: z\r\n" * 96)))[:20]
        assert b" 400 " in (await answer_to(address, post("", more=b"y: z\r\n" * 97)))[:20]
        assert b" 400 " in (await answer_to(address, b"GET /" + b"a" * 70_000))[:20]
        assert b" 400 " in (await answer_to(address, post("", 70_000)))[:20]
        assert b" 200 " not in await answer_to(address, post("", 20 << 20))


async def test_a_body_may_come_in_parts_but_not_stall(monkeypatch):
    async with listening() as address:
        request = post("hello")
        assert (await answer_to(address, request[:-6], request[-6:-3], request[-3:])).endswith(b"hello")
        monkeypatch.setattr(bodies, "timeouts", lambda: Timeouts(transfer=0.01))
        reader, writer = await asyncio.open_connection(*addresses.split(address))
        with contextlib.closing(writer):
            writer.write(request[:-3])
            assert b" 400 " in await asyncio.wait_for(reader.readuntil(b"the body stalled"), 60)


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\nx: ", b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\nGET /"])
async def test_a_head_that_never_ends_is_hung_up_on(data, monkeypatch):
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.2)
    async with listening() as address:
        reader, writer = await asyncio.open_connection(*addresses.split(address))
        ended = asyncio.ensure_future(reader.read())
        writer.write(data)
        async with asyncio.timeout(60):
            while not (await asyncio.wait([ended], timeout=0.05))[0]:
                writer.write(b"a")
        writer.close()
    assert ended.exception() or ended.result().count(b"200 OK") == data.count(b"\r\n\r\n")


async def test_a_caller_that_never_reads_loses_its_socket(monkeypatch):
    monkeypatch.setattr(listener, "timeouts", lambda: Timeouts(stall=0.2))
    async with listening(bytes(32 << 20)) as address:
        with socket.create_connection(addresses.split(address)) as caller:
            callers_end = caller.getsockname()

            def is_held():
                return any(each.raddr == callers_end for each in psutil.Process().net_connections())

            await until(is_held)
            caller.sendall(b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n")
            await until(lambda: not is_held())


@pytest.mark.parametrize("item", [b"[],", b'"",', b"0,", b"{},"])
def test_a_body_of_millions_of_tiny_values_is_refused_unparsed_on_http_and_on_grpc(item):
    text = b'{"a":[' + item * 6_000_000 + b"0]}"
    request = GenerateRequest(messages=[{"role": "user", "content": "a"}], chat_template_kwargs_json=text)
    for check in (lambda: limits.check_json_size(text, False), lambda: wire.decode_request(request)):
        with pytest.raises(BatonError, match=r"the request has over \d+ "):
            check()


def test_the_longest_prompt_and_the_longest_chat_are_within_the_limits():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": [1, 2], "b": "c"}'}}
    chat = [{"role": "assistant", "content": "{x} [y]", "tool_calls": [call]}] * limits.MESSAGES
    for body in ({"prompt_ids": [5] * limits.TOKENS}, {"messages": chat}):
        assert limits.check_json_size(json.dumps(body).encode(), "messages" in body) is None
