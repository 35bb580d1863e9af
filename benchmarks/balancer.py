"""The balancer beside vllm-router, each in front of one simulated backend."""

import asyncio
import dataclasses
import functools
import itertools
import statistics
import time

import psutil
import uvloop

from baton import RolloutClient
from benchmarks.figures import compare, in_turns, show
from benchmarks.load import closed_loop, simulated_fleet
from benchmarks.peer_router import peer_router

STREAMS = 1000
STREAM_TOKENS = 60
STREAM_PACE = 0.05
GROUP = 8
GRPC_REQUESTS = 4000
_first_tokens = itertools.count(10_000)


def new_requests(target, count, max_tokens, stream=False):
    """Groups that share a prompt of 256 tokens, as in training. No balancer has seen these prompts."""
    prompts = ([next(_first_tokens), *range(10_000, 10_255)] for _ in range(count // GROUP))
    return [request for prompt in prompts for request in [target.request(prompt, max_tokens, stream)] * GROUP]


def requests_a_second(target):
    requests = new_requests(target, 10_000, 256)
    began = time.perf_counter()
    return len(uvloop.run(closed_loop(target, 256, requests))) / (time.perf_counter() - began)


def requests_a_cpu_second(target):
    requests = new_requests(target, 10_000, 256)
    before = target.cpu_seconds()
    return len(uvloop.run(closed_loop(target, 256, requests))) / (target.cpu_seconds() - before)


def grpc_requests_a_cpu_second(fleet):
    """The same prompts as over HTTP, through the client that training uses."""
    firsts = [next(_first_tokens) for _ in range(GRPC_REQUESTS // GROUP)]
    waiting = iter([[first, *range(10_000, 10_255)] for first in firsts for _ in range(GROUP)])

    async def call_in_turn(client):
        for prompt in waiting:
            await client.generate(prompt_ids=prompt, sampling_params={"max_tokens": 256})

    async def call_all():
        async with RolloutClient(fleet.balancer.grpc) as client, asyncio.timeout(600):
            await asyncio.gather(*(call_in_turn(client) for _ in range(256)))

    before = fleet.target.cpu_seconds()
    uvloop.run(call_all())
    return GRPC_REQUESTS / (fleet.target.cpu_seconds() - before)


def median_milliseconds(target):
    return 1000 * statistics.median(uvloop.run(closed_loop(target, 1, new_requests(target, 1000, 256))))


def tokens_a_cpu_second(target):
    requests = new_requests(target, STREAMS, STREAM_TOKENS, stream=True)
    before = target.cpu_seconds()
    uvloop.run(closed_loop(target, STREAMS, requests))
    return STREAMS * STREAM_TOKENS / (target.cpu_seconds() - before)


async def megabytes_with_open_requests(fleet, count):
    requests = new_requests(fleet.target, count, 256, stream=True)
    holding = asyncio.create_task(closed_loop(fleet.target, count, requests))
    async with asyncio.timeout(120):
        while (await asyncio.to_thread(fleet.replica_statuses))["r0"]["in_flight"] < count:
            assert not holding.done(), holding.result()
    size = psutil.Process(fleet.balancer.pid).memory_info().rss
    holding.cancel()
    return size / 1e6


def run(setting, folder):
    setting = dataclasses.replace(setting, rounds=3 * setting.rounds)  # These rounds are short and noisy.

    def both(measure, **others):
        targets = {"Baton": fleet.target, "vllm-router": router, **others}
        return in_turns(setting, {name: functools.partial(measure, target) for name, target in targets.items()})

    with simulated_fleet(folder, 1, pace=0) as fleet, peer_router(folder, 0) as (router, backend):
        compare("requests a second, 256 clients", both(requests_a_second), "Baton", "vllm-router")
        with simulated_fleet(folder, 1, pace=0, workers=2) as several:
            found = both(requests_a_cpu_second, **{"two workers": several.target})
        compare("requests a CPU second", found, "Baton", "vllm-router")
        show("requests a CPU second, over gRPC", [grpc_requests_a_cpu_second(fleet) for _ in range(setting.rounds)])
        compare("requests a CPU second", found, "two workers", "Baton")
        found = both(median_milliseconds, direct=backend)
        for name, target in {"Baton": {"at_most": 1}, "vllm-router": {}}.items():
            added = [through - direct for through, direct in zip(found[name], found["direct"], strict=True)]
            show(f"milliseconds added for one client, {name}", added, **target)
    with simulated_fleet(folder, 1, STREAM_PACE) as fleet, peer_router(folder, STREAM_PACE) as (router, _):
        compare("streamed tokens a CPU second", both(tokens_a_cpu_second), "Baton", "vllm-router", at_least=0.5)
    with simulated_fleet(folder, 1, pace=2) as fleet:
        show(
            "megabytes with 10,000 open requests, once",
            [uvloop.run(megabytes_with_open_requests(fleet, 10_000))],
            at_most=1000,
        )
