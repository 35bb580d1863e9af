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

from baton import addresses
from tests.support.services import ROOT, Fleet, Process
from tests.support.waiting import wait_until


@dataclass(frozen=True)
class Target:
    address: str
    path: str
    process: Process

    def request(self, prompt_ids, max_tokens, stream=False, **more):
        if self.path == "/generate":
            fields = {"prompt_ids": prompt_ids, "sampling_params": {"max_tokens": max_tokens}}
        else:
            fields = {"model": "simulated", "prompt": prompt_ids, "max_tokens": max_tokens}
        body = json.dumps(fields | {"stream": stream} | more, separators=(",", ":"))
        head = f"POST {self.path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: {len(body)}"
        return f"{head}\r\n\r\n{body}".encode()

    def cpu_seconds(self):
        return sum(psutil.Process(self.process.pid).cpu_times()[:2])

    @contextlib.asynccontextmanager
    async def connection(self):
        """Yields a function that sends a request and returns the body of its answer."""
        reader, writer = await asyncio.open_connection(*addresses.split(self.address), limit=1 << 24)

        async def call(request):
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200"), head
            length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
            return await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"\r\n0\r\n\r\n"))

        try:
            async with asyncio.timeout(600):
                yield call
        finally:
            writer.close()


async def closed_loop(target, clients, requests):
    """Each client sends its next request when the last is answered. Returns how long each one took."""
    waiting, latencies = iter(requests), []

    async def client():
        async with target.connection() as call:
            for request in waiting:
                began = time.perf_counter()
                await call(request)
                latencies.append(time.perf_counter() - began)

    await asyncio.gather(*(client() for _ in range(clients)))
    return latencies


def module(folder, name, *arguments):
    return Process([sys.executable, "-m", f"benchmarks.{name}", *arguments], folder, cwd=ROOT)


@contextlib.contextmanager
def simulated_fleet(folder, replicas, pace, prefill=0):
    """A real coordinator and balancer, logging as they do by default."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    with Fleet(folder, None, env={"BATON_HEARTBEAT_SECONDS": "10"}) as fleet:
        fleet.processes.append(module(folder, "simulated_replicas", fleet.address, replicas, pace, prefill))
        wait_until(
            lambda: [each["state"] for each in fleet.replica_statuses().values()] == ["serving"] * replicas, pause=0.5
        )
        fleet.target = Target(fleet.balancer.url.removeprefix("http://"), "/generate", fleet.balancer)
        yield fleet
