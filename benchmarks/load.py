"""A light HTTP client, and the servers that it is aimed at. All of it is on loopback."""

import asyncio
import contextlib
import json
import re
import resource
import sys
import time
from dataclasses import dataclass

import psutil

from baton.runtime import addresses
from tests.support.services import ROOT, Fleet, Process
from tests.support.waiting import wait_until

_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    """A server to put load on: its address, its route for generation, and its process."""

    address: str
    path: str
    process: Process

    def request(self, prompt_ids, max_tokens, stream=False, **more):
        if self.path == "/generate":
            fields = {"prompt_ids": prompt_ids, "sampling_params": {"max_tokens": max_tokens}}
        else:
            fields = {"model": "simulated", "prompt": prompt_ids, "max_tokens": max_tokens}
        body = json.dumps(fields | {"stream": stream} | more, separators=(",", ":"))
        head = f"POST {self.path} HTTP/1.1\r\nhost: localhost\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}"
        return f"{head}\r\n\r\n{body}".encode()

    def cpu_seconds(self):
        own = psutil.Process(self.process.pid)
        return sum(sum(process.cpu_times()[:2]) for process in [own, *own.children()])

    @contextlib.asynccontextmanager
    async def connection(self):
        """Yields a function that sends a request and returns the body of its answer."""
        _, caller = await asyncio.get_running_loop().create_connection(_Caller, *addresses.split(self.address))
        try:
            async with asyncio.timeout(600):
                yield caller.call
        finally:
            caller.transport.close()


class _Caller(asyncio.Protocol):
    """It shares the cores with what it measures, so it wakes a task only when an answer is complete."""

    def connection_made(self, transport):
        self.transport = transport
        self.answered = None

    def connection_lost(self, _):
        if self.answered and not self.answered.done():
            self.answered.set_exception(ConnectionError("the server closed the connection"))

    async def call(self, request):
        self.head = b""
        self.body = bytearray()
        self.answered = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        await self.answered
        assert self.head.startswith(b"HTTP/1.1 200") and b'{"error"' not in self.body[-1000:], self.body[-1000:]
        return self.body

    def data_received(self, data):
        self.body += data
        if not self.head:
            if b"\r\n\r\n" not in self.body:
                return
            self.head, self.body = self.body.split(b"\r\n\r\n", 1)
            self.length = _LENGTH.search(self.head)
        is_whole = len(self.body) >= int(self.length[1]) if self.length else self.body.endswith(b"\r\n0\r\n\r\n")
        if is_whole and not self.answered.done():
            self.answered.set_result(None)


async def closed_loop(target, clients, requests):
    """Each client sends its next request when the last is answered. Returns how long each one took."""
    waiting = iter(requests)
    latencies = []

    async def client():
        async with target.connection() as call:
            for request in waiting:
                began = time.perf_counter()
                await call(request)
                latencies.append(time.perf_counter() - began)

    await asyncio.gather(*(client() for _ in range(clients)))
    return latencies


def module(folder, name, *arguments, env=None):
    return Process([sys.executable, "-m", f"benchmarks.{name}", *arguments], folder, env, cwd=ROOT)


@contextlib.contextmanager
def simulated_fleet(folder, replicas, pace, prefill=0, workers=1):
    """A real coordinator and balancer, logging as they do by default."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    with Fleet(folder, None, env={"BATON_HEARTBEAT_SECONDS": "10"}) as fleet:
        if workers > 1:
            fleet.balancer.stop()
            fleet.balancer = fleet.start("balancer", "--coordinator", fleet.address, "--workers", workers)
        fleet.processes.append(module(folder, "simulated_replicas", fleet.address, replicas, pace, prefill))
        wait_until(
            lambda: [status["state"] for status in fleet.replica_statuses().values()] == ["serving"] * replicas,
            pause=0.5,
        )
        fleet.target = Target(fleet.balancer.url.removeprefix("http://"), "/generate", fleet.balancer)
        yield fleet
