"""A balancer of several workers acts as one server. Each request here has its own connection, so any worker gets it."""

import asyncio
import re

import httpx
import psutil
import pytest

from baton import WeightPublisher
from tests.support import models
from tests.support.services import HTTP, Fleet
from tests.support.waiting import until, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"prompt_ids": [1], "sampling_params": {"max_tokens": 8000, "ignore_eos": True}}
SHORT = {"prompt_ids": [1], "sampling_params": {"max_tokens": 2}}
REQUESTS = 24  # The chance that one of two workers gets them all is 1 in 8 million.


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("workers"), llama) as fleet:
        fleet.balancer.stop()
        fleet.balancer = fleet.start("balancer", "--coordinator", fleet.address, "--workers", 2)
        yield fleet.with_replicas(1, "--max-requests", 64)


@pytest.fixture
async def http(fleet):
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=fleet.balancer.url, timeout=120, trust_env=False, limits=limits) as client:
        yield client


def open_requests(fleet):
    """By worker."""
    found = re.findall(r'baton_open_requests\{worker="(\d)"\} (\d+)', HTTP.get(f"{fleet.balancer.url}/metrics").text)
    return {worker: int(count) for worker, count in found}


async def begin_endless(fleet, http, names):
    calls = [asyncio.create_task(http.post("/generate", json=ENDLESS | {"request_id": name})) for name in names]
    await until(lambda: sum(open_requests(fleet).values()) == len(names))
    assert [count > 0 for count in open_requests(fleet).values()] == [True, True]
    return calls


async def test_an_id_is_unique_and_can_be_aborted_across_workers(fleet, http):
    names = [f"a{number}" for number in range(REQUESTS)]
    calls = await begin_endless(fleet, http, names)
    for name, call in zip(names, calls, strict=True):
        assert (await http.post("/generate", json=SHORT | {"request_id": name})).status_code == 409
        assert (await http.post("/abort", json={"request_id": name})).json()["aborted"]
        assert (await call).json()["stop_reason"] == "aborted"
        assert not (await http.post("/abort", json={"request_id": name})).json()["aborted"]
        assert (await http.post("/generate", json=SHORT | {"request_id": name})).status_code == 200


async def test_after_an_update_no_worker_serves_the_old_version(fleet, http, llama):
    with WeightPublisher(fleet.address, "grpc") as publisher:
        version = publisher.update_weights(models.perturbed(models.load(llama), 1), 1).version
    replies = await asyncio.gather(*(http.post("/generate", json=SHORT) for _ in range(REQUESTS)))
    assert {span["version"] for reply in replies for span in reply.json()["spans"]} == {version}


async def test_a_killed_worker_frees_its_ids_and_is_started_again(fleet, http):
    names = [f"b{number}" for number in range(REQUESTS)]
    calls = await begin_endless(fleet, http, names)
    lost = open_requests(fleet)["0"]
    workers = psutil.Process(fleet.balancer.pid).children()
    next(each for each in workers if re.search(r"--worker-of=\S+/0", " ".join(each.cmdline()))).kill()
    await until(lambda: sum(call.done() for call in calls) == lost)
    wait_until(lambda: open_requests(fleet) == {"0": 0, "1": REQUESTS - lost})
    for name, call in zip(names, calls, strict=True):
        expected = 200 if call.done() and call.exception() else 409
        assert (await http.post("/generate", json=SHORT | {"request_id": name})).status_code == expected
        await http.post("/abort", json={"request_id": name})
    await asyncio.gather(*calls, return_exceptions=True)
