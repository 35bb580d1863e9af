"""What the workers of one balancer share, so that callers see a single server behind its ports.

Each worker is a process with its own replica streams and request queue. In a folder that they share, file locks say
which request ids are in flight, and each worker has a Unix socket where the others ask it.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from pathlib import Path

import httpx
import xxhash
from fastapi import Request
from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from baton.runtime.access import Keys, Scope
from baton.runtime.limits import timeouts
from baton.serving.dispatcher import Dispatcher
from baton.serving.http.app import create_app, router_for
from baton.serving.http.generation_routes import AbortRequest
from baton.serving.http.listener import serving_on
from baton.serving.http.service_routes import SERVICE_ROUTERS, Monitor

_LOCK_FILES = 256  # The kernel scans a file's locks linearly, so request-id locks are spread over many files.

_router = router_for(Scope.OPEN)


@_router.post("/abort")
async def abort_here(body: AbortRequest, request: Request) -> bool:
    """Unlike the balancer's public route, this asks no other worker."""
    dispatcher: Dispatcher = request.app.state.dispatcher
    return dispatcher.abort(body.request_id)


@_router.get("/queued")
async def queued_here(request: Request) -> int:
    dispatcher: Dispatcher = request.app.state.dispatcher
    return dispatcher.queued


@dataclass(frozen=True)
class BalancerWorker:
    """One of a balancer's processes."""

    index: int
    count: int
    folder: Path

    def socket_of(self, index: int) -> Path:
        return self.folder / f"{index}.sock"


class SharedIds:
    """Claims a request id by locking a byte of a file, chosen by the id's hash. A dead worker's locks vanish."""

    def __init__(self, folder: Path) -> None:
        self._files = [os.open(folder / f"{number}.lock", os.O_RDWR | os.O_CREAT) for number in range(_LOCK_FILES)]

    def claim(self, request_id: str) -> bool:
        try:
            self._lock(request_id, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, request_id: str) -> None:
        self._lock(request_id, fcntl.LOCK_UN)

    def _lock(self, request_id: str, operation: int) -> None:
        offset, file = divmod(xxhash.xxh3_128_intdigest(request_id.encode()), _LOCK_FILES)
        fcntl.lockf(self._files[file], operation, 1, offset % 2**62)


class Siblings:
    """One worker's link to all the workers of its balancer, itself included."""

    def __init__(self, worker: BalancerWorker) -> None:
        self._worker = worker
        # No TLS is spoken here, but without a context of ours httpx would load the system's certificates for each call.
        self._unused_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    @contextlib.asynccontextmanager
    async def answering(self, dispatcher: Dispatcher, monitor: Monitor) -> AsyncIterator[None]:
        """Serves `/abort`, `/queued` and `/metrics` on a Unix socket, for the other workers."""
        app = create_app("worker", [_router, *SERVICE_ROUTERS], keys=Keys(), dispatcher=dispatcher, monitor=monitor)
        path = self._worker.socket_of(self._worker.index)
        path.unlink(missing_ok=True)
        with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
            async with serving_on(listener, app):
                yield

    async def abort(self, request_id: str) -> bool:
        answers = await self._ask_all("POST", "/abort", {"request_id": request_id})
        return "true" in answers.values()

    async def queued(self, seconds: float) -> int:
        """Counts the queued requests of the workers that answer within `seconds`."""
        answers = await self._ask_all("GET", "/queued", seconds=seconds)
        return sum(map(int, answers.values()))

    def monitor_of_all(self, own: Monitor) -> Monitor:
        """Returns a monitor with this worker's health and the metrics of all."""
        return Monitor(own.gauges, own.why_unhealthy, self._all_metrics)

    async def _all_metrics(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        answers = await self._ask_all("GET", "/metrics")
        for index, text in answers.items():
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    sample.labels["worker"] = str(index)
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        return families.values()

    async def _ask_all(
        self, method: str, path: str, body: dict[str, str] | None = None, seconds: float | None = None
    ) -> dict[int, str]:
        """Returns the answers by worker index, without workers that are down or frozen."""
        calls = [self._ask(index, method, path, body) for index in range(self._worker.count)]
        asked = [asyncio.wait_for(call, seconds or timeouts().control) for call in calls]
        answers = await asyncio.gather(*asked, return_exceptions=True)
        return {index: answer for index, answer in enumerate(answers) if isinstance(answer, str)}

    async def _ask(self, index: int, method: str, path: str, body: dict[str, str] | None) -> str:
        """Each call has its own connection, since httpx's pool slows down with the square of its requests."""
        transport = httpx.AsyncHTTPTransport(uds=str(self._worker.socket_of(index)), verify=self._unused_tls)
        async with httpx.AsyncClient(transport=transport, trust_env=False, timeout=None) as client:
            response = await client.request(method, f"http://localhost{path}", json=body)
        return response.text
