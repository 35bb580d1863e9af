import asyncio
import contextlib
import json
import socket

import httpx
import psutil
import pytest
from starlette.requests import Request
from starlette.responses import Response

from baton import BatonError, addresses, limits, wire
from baton.serving.listeners import http_listener
from baton.timeouts import timeouts
from baton.v1.rollout_pb2 import GenerateRequest
from tests.support.waiting import until


async def test_connections_send_small_writes_at_once():
    async def app(scope, receive, send):
        accepted = socket.fromfd(fd_of(scope["client"][1]), socket.AF_INET, socket.SOCK_STREAM)
        with accepted:
            found.set_result(accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY))
        await Response()(scope, receive, send)

    def fd_of(port):
        return next(each.fd for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port)

    found = asyncio.get_running_loop().create_future()
    async with http_listener("127.0.0.1:0", app) as address, httpx.AsyncClient(trust_env=False, timeout=60) as client:
        await client.get(f"http://{address}/")
    assert await found


async def test_what_was_written_is_sent_before_a_connection_closes():
    body = bytes(range(256)) * 40_000
    async with http_listener("127.0.0.1:0", Response(body)) as address, httpx.AsyncClient(trust_env=False) as client:
        for headers in ({}, {"connection": "close"}):
            assert (await client.get(f"http://{address}/", headers=headers, timeout=60)).content == body


@pytest.fixture
def quick(monkeypatch):
    for name in ("TRANSFER", "STALL"):
        monkeypatch.setenv(f"BATON_{name}_SECONDS", "0.2")
    timeouts.cache_clear()
    yield
    timeouts.cache_clear()


async def answer_to(address, data):
    """All that comes until the server hangs up."""
    reader, writer = await asyncio.open_connection(*addresses.split(address))
    with contextlib.closing(writer), contextlib.suppress(ConnectionResetError):
        writer.write(data)
        return await asyncio.wait_for(reader.read(), 60)
    return b""


async def test_a_head_has_a_limit_on_its_size_and_a_body_does_not_count():
    def request(header_bytes, body=b""):
        head = b"POST / HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\nx: " % len(body)
        return head + b"a" * header_bytes + b"\r\n\r\n" + body

    async def app(scope, receive, send):
        await Response(str(len(await Request(scope, receive).body())))(scope, receive, send)

    async with http_listener("127.0.0.1:0", app) as address:
        assert (await answer_to(address, request(60_000, bytes(10**6)))).endswith(b"\r\n\r\n1000000")
        assert b"431" in await answer_to(address, request(70_000))
        assert b"200" not in await answer_to(address, request(20 << 20)[:-4])


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\nx: ", b"GET / HTTP/1.1\r\n\r\nGET"])
async def test_a_head_that_never_ends_is_hung_up_on(data, quick):
    async with http_listener("127.0.0.1:0", Response()) as address:
        reader, writer = await asyncio.open_connection(*addresses.split(address))
        ended = asyncio.ensure_future(reader.read())
        writer.write(data)
        async with asyncio.timeout(60):
            while not (await asyncio.wait([ended], timeout=0.05))[0]:
                writer.write(b" " if data.endswith(b"GET") else b"a")
        writer.close()
    assert ended.exception() or ended.result().count(b"200 OK") == data.count(b"\r\n\r\n")


async def test_a_caller_that_never_reads_loses_its_socket(quick):
    async with http_listener("127.0.0.1:0", Response(bytes(32 << 20))) as address:
        with socket.create_connection(addresses.split(address)) as caller:

            def is_held():
                return any(each.raddr == caller.getsockname() for each in psutil.Process().net_connections())

            caller.sendall(b"GET / HTTP/1.1\r\n\r\n")
            await until(is_held)
            await until(lambda: not is_held())


@pytest.mark.parametrize("item", [b"[],", b'"",', b"0,", b"{},"])
def test_a_body_of_millions_of_tiny_values_is_refused_unparsed_on_http_and_on_grpc(item):
    text = b'{"a":[' + item * 6_000_000 + b"0]}"
    request = GenerateRequest(messages=[{"role": "user", "content": "a"}], chat_template_kwargs_json=text)
    for check in (lambda: limits.check_width(text, False), lambda: wire.decode_request(request)):
        with pytest.raises(BatonError, match=r"the request has over \d+ "):
            check()


def test_the_longest_prompt_and_the_longest_chat_are_within_the_limits():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": [1, 2], "b": "c"}'}}
    chat = [{"role": "assistant", "content": "{x} [y]", "tool_calls": [call]}] * limits.MESSAGES
    for body in ({"prompt_ids": [5] * limits.TOKENS}, {"messages": chat}):
        assert limits.check_width(json.dumps(body).encode(), "messages" in body) is None
