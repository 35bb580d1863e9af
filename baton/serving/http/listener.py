"""Serves an app with uvicorn, inside a service's own event loop."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from fastapi import FastAPI

from baton.runtime import addresses, tasks
from baton.runtime.access import server_files
from baton.runtime.limits import timeouts
from baton.serving.http import connection

_GRACE_SECONDS = 2


@contextlib.asynccontextmanager
async def http_listener(
    address: str, app: FastAPI, tls_if_set: bool = True, shared: bool = False
) -> AsyncIterator[str]:
    """Serves `app` and yields the bound address. If `shared`, other processes may bind the same port."""
    tls_files = server_files() if tls_if_set else None
    with addresses.listen(address, shared) as listener:
        # With this option, the kernel closes a connection whose client has stopped reading.
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeouts().stall * 1000))
        # Connections inherit this option, without which each streamed token would wait for the last one's receipt.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host, _ = addresses.split(address)
        bound = addresses.join(host, listener.getsockname()[1])
        async with serving_on(listener, app, tls_files):
            yield bound


@contextlib.asynccontextmanager
async def serving_on(
    listener: socket.socket, app: FastAPI, tls_files: tuple[str, str] | None = None
) -> AsyncIterator[None]:
    """Serves `app` on a socket that is already listening. `tls_files` are a certificate and its key."""
    certificate, key = tls_files or (None, None)
    config = uvicorn.Config(
        app,
        http=connection.Connection,
        ws="none",
        lifespan="on",
        backlog=addresses.BACKLOG,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=connection.IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        log_config=None,
        log_level="error",  # uvicorn warns of each malformed request, with which any caller could flood the log.
        access_log=False,
    )
    server = _Server(config)
    # uvicorn closes the socket that it is given, and so does the caller.
    serving = asyncio.create_task(server.serve([listener.dup()]))
    try:
        await tasks.race(server.has_started.wait(), asyncio.shield(serving))
        yield
    finally:
        server.should_exit = True
        await serving


class _Server(uvicorn.Server):
    """A server that says when it has started, and leaves signals to the service that it is part of."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.has_started = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.has_started.set()
