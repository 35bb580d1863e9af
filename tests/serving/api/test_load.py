"""Many callers, callers that leave, and requests past the limits."""

import asyncio
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from baton import BatonError, RolloutClient
from tests.support.services import HTTP
from tests.support.waiting import until, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.vllm]

ENDLESS = {"prompt": "hello", "sampling_params": {"max_tokens": 8000, "ignore_eos": True}}


@pytest.fixture
async def http(fleet):
    tls = httpx.create_ssl_context()

    async def post(path, body):
        # One client would share one pool, which is slow with hundreds of requests.
        async with httpx.AsyncClient(base_url=fleet.balancer.url, verify=tls, trust_env=False, timeout=300) as client:
            reply = await client.post(path, json=body)
        return reply.status_code, reply.text

    return post


def loads(*services):
    """Every count that an open request raises."""
    statuses = [service.status() for service in services]
    counts = [
        each[field] for status in statuses for each in status["replicas"] for field in ("in_flight", "load_tokens")
    ]
    return counts + [status["queued"] for status in statuses]


@pytest.fixture(scope="module")
def small_balancer(fleet):
    """A second one, with low limits."""
    env = {"BATON_MAX_QUEUED_REQUESTS": "2", "BATON_MAX_BODY_MEGABYTES": "1"}
    balancer = fleet.start("balancer", "--coordinator", fleet.address, env=env)
    wait_until(lambda: [each["state"] for each in balancer.status()["replicas"]] == ["serving"] * 2)
    yield balancer
    balancer.stop()


async def test_a_hundred_callers_leave_running_queued_and_streaming(http, fleet):
    completion = {"prompt": "hello", "max_tokens": 8000, "ignore_eos": True, "n": 2}
    kinds = [("/generate", ENDLESS), ("/v1/completions", completion)]
    calls = [
        asyncio.create_task(http(path, body | {"stream": stream}))
        for _ in range(25)
        for path, body in kinds
        for stream in (True, False)
    ]
    await until(lambda: fleet.balancer.status()["queued"] > 130 and fleet.decoding() == 8)
    for call in calls:
        call.cancel()
    await until(lambda: not any(loads(fleet.balancer, *fleet.replicas.values())))


@pytest.mark.long
async def test_fifteen_hundred_open_requests_lose_nothing_and_block_nothing(http, fleet):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    names = [f"held-{number}" for number in range(1500)]
    held = [asyncio.create_task(http("/generate", ENDLESS | {"request_id": name})) for name in names]
    await until(lambda: fleet.balancer.status()["queued"] + sum(call.done() for call in held) == 1500 - 8)
    async with fleet.client() as client:
        large = [{"role": "user", "content": "hi", "reasoning_content": "x" * (5 << 20)}]
        silent, sent_at = asyncio.create_task(client.generate(messages=large)), time.monotonic()
        assert HTTP.get(f"{fleet.balancer.url}/health").status_code == 200
        await asyncio.to_thread(fleet.publish)
        await until(lambda: time.monotonic() - sent_at > 1.5 * float(fleet.env["BATON_HEARTBEAT_SECONDS"]))
        assert not silent.done()
        for name in names[::-1]:
            await client.abort(name)
        assert (await silent).spans[0].version == max(fleet.models)
    replies = await asyncio.gather(*held)
    assert [(status, json.loads(text)["request_id"]) for status, text in replies] == [(200, name) for name in names]
    await until(lambda: not any(loads(fleet.balancer)))


async def test_balancers_see_each_others_load_and_a_full_queue_says_when_to_retry(fleet, small_balancer):
    async with fleet.client() as first, RolloutClient(small_balancer.grpc) as second:
        calls = [asyncio.create_task(first.generate(session_id="a", **ENDLESS)) for _ in range(3)]
        await until(lambda: sorted(each["in_flight"] for each in small_balancer.status()["replicas"]) == [0, 3])
        [free] = [each["id"] for each in small_balancer.status()["replicas"] if not each["in_flight"]]
        assert {(await second.generate(prompt="a")).spans[0].replica for _ in range(4)} == {free}

        calls += [asyncio.create_task(second.generate(**ENDLESS)) for _ in range(7)]
        await until(lambda: small_balancer.status()["queued"] == 2)
        refusal = HTTP.post(f"{small_balancer.url}/generate", json=ENDLESS)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "overloaded")
        assert refusal.headers["retry-after"] == "1"
        for call in calls:
            call.cancel()
        await until(lambda: not any(loads(fleet.balancer, small_balancer)))


async def test_a_body_past_the_limit_is_refused_announced_or_not(small_balancer):
    body = json.dumps({"prompt": "x" * (2 << 20)}).encode()
    for content in (body, iter([body])):
        reply = HTTP.post(f"{small_balancer.url}/generate", content=content)
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "too_large")
    async with RolloutClient(small_balancer.grpc) as client:
        with pytest.raises(BatonError, match="limit of 1 MB"):
            await client.generate(prompt="x" * (2 << 20))


CHAT = '"messages": [{"role": "user", "content": "a"}]'
PAST_A_LIMIT = {
    "nested more than 64 deep": "[" * 100_000,
    "chat_template_kwargs: is nested": f'{{{CHAT}, "chat_template_kwargs": {{"a": {"[" * 70}{"]" * 70}}}}}',
    "tools.0: Out of range float": f'{{{CHAT}, "tools": [{{"a": NaN}}]}}',
    "prompt is too long: 300000 characters": json.dumps({"prompt": "x" * 300_000}),
    "prompt is too long: 50001 tokens": json.dumps({"prompt": "x" * 50_000}),
    "request_id: String should have at most 1024": json.dumps({"prompt": "a", "request_id": "x" * 1025}),
    "stop: List should have at most 64": json.dumps({"prompt": "a", "sampling_params": {"stop": ["x"] * 65}}),
    "images: List should have at most 64": json.dumps({"prompt": "a", "images": ["AAAA"] * 65}),
    "1000 keys": json.dumps(dict.fromkeys(map(str, range(1000)), 0)),
    "need messages": '{"prompt": "a", "tools": [{}]}',
    "not JSON": '{"prompt_ids": [1],}',
    "value has 5000 digits": '{"prompt_ids": [' + "9" * 5000 + "]}",
}


@pytest.mark.parametrize("cause", PAST_A_LIMIT)
def test_what_is_past_a_limit_never_reaches_an_engine(fleet, cause):
    def generated():
        return [replica.status()["replicas"][0]["tokens_generated"] for replica in fleet.replicas.values()]

    wait_until(lambda: not any(loads(*fleet.replicas.values())))
    before = generated()
    reply = HTTP.post(f"{fleet.balancer.url}/generate", content=PAST_A_LIMIT[cause])
    assert reply.status_code == 400
    assert cause in reply.json()["error"]["message"]
    assert generated() == before


def test_schemathesis_finds_no_server_error(fleet, tmp_path):
    env = os.environ | {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py")), "NO_PROXY": "*"}
    command = [Path(sys.executable).with_name("schemathesis")]
    command += [
        "run",
        f"{fleet.balancer.url}/openapi.json",
        "--seed=1",
        "--max-examples=20",
        "--phases=coverage,fuzzing",
    ]
    command += ["--checks=not_a_server_error,status_code_conformance", "--request-timeout=120", "--no-color"]
    done = subprocess.run(
        [*command, "--suppress-health-check=all"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=800
    )
    print(done.stdout[-1500:])
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert "Traceback" not in fleet.balancer.log
