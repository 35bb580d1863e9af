"""The HTTP and gRPC contract, on a balancer and on a replica that runs alone."""

import asyncio

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from baton import BatonError, RolloutClient
from baton.runtime import rpc
from baton.v1 import rollout_pb2, rollout_pb2_grpc
from tests.support.services import HTTP, Fleet
from tests.support.waiting import until, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "hello", "sampling_params": {"max_tokens": 8000, "ignore_eos": True}}


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), llama) as fleet:
        fleet.alone = fleet.start("rollout", "--model", llama, "--engine", "transformers", "--default-max-tokens", 5)
        fleet.with_replicas(2, "--default-max-tokens", 5)
        wait_until(lambda: HTTP.get(f"{fleet.alone.url}/health").status_code == 200)
        yield fleet


@pytest.fixture(params=["balancer", "alone"])
def service(request, fleet):
    return getattr(fleet, request.param)


@pytest.fixture
async def http(service):
    async with httpx.AsyncClient(base_url=service.url, timeout=120, trust_env=False) as client:
        yield client


def total(services, field):
    return sum(replica[field] for service in services for replica in service.status()["replicas"])


async def test_a_response_has_the_documented_shape(http):
    body = '{"request_id": "a1", "prompt_ids": [0, 9], "sampling_params": {"ignore_eos": true}}'
    reply = await http.post("/generate", content=body, headers={"content-type": "application/x-www-form-urlencoded"})
    response = reply.json()
    [span] = response.pop("spans")
    assert span.pop("replica").startswith("r")
    assert span == {"start": 0, "end": 5, "version": 0, "global_steps": None, "stale_kv": False, "constrained": False}
    assert len(response.pop("token_ids")) == len(response.pop("log_probs")) == 5
    assert isinstance(response.pop("text"), str)
    labels = dict.fromkeys(["global_steps", "min_global_steps", "max_global_steps"])
    assert response == {"request_id": "a1", "prompt_ids": [0, 9], "stop_reason": "length", **labels}
    assert (await http.get("/health")).status_code == 200


async def test_a_duplicate_is_409_and_abort_returns_the_tokens_so_far(http, service):
    request = ENDLESS | {"request_id": "<é\n/>"}
    running = asyncio.create_task(http.post("/generate", json=request))
    await until(lambda: total([service], "decoding"))
    duplicate = await http.post("/generate", json=request)
    assert (duplicate.status_code, duplicate.json()["error"]["code"]) == (409, "duplicate_request")
    assert (await http.post("/abort", json={"request_id": "<é\n/>"})).json()["aborted"] is True
    response = (await running).json()
    assert response["stop_reason"] == "aborted"
    assert 0 < len(response["token_ids"]) == len(response["log_probs"]) == response["spans"][-1]["end"]
    assert (await http.post("/abort", json={"request_id": "<é\n/>"})).json()["aborted"] is False


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "not JSON"),
        ("", "body"),
        ("[]", "body"),
        ("{}", "exactly one of"),
        ('{"prompt": "a", "prompt_ids": [1]}', "exactly one of"),
        ('{"prompt_ids": [-1]}', "prompt_ids.0"),
        ('{"prompt_ids": [1.5]}', "prompt_ids.0"),
        ('{"prompt_ids": [320]}', "token id 320"),
        ('{"prompt": "\\ud800"}', "prompt"),
        ('{"prompt": "a", "\\ud800": 1}', "unicode"),
        ('{"prompt": "a", "promt": 1}', "promt: unknown key"),
        ('{"prompt": "a", "sampling_params": {"temperature": NaN}}', "sampling_params.temperature"),
        ('{"prompt": "a", "sampling_params": {"max_tokens": 0}}', "sampling_params.max_tokens"),
        ('{"prompt": "a", "sampling_params": {"max_tokens": 99999}}', "context length is 8192"),
        ('{"messages": [{"role": "user"}]}', "messages.0.content"),
    ],
)
async def test_a_bad_request_gets_one_line_that_names_the_cause(http, body, cause):
    reply = await http.post("/generate", content=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "invalid_request")
    assert cause in error["message"]
    assert "\n" not in error["message"]


async def test_clients_that_disconnect_stop_their_generation(http, fleet):
    everything = [fleet.balancer, fleet.alone, *fleet.replicas.values()]
    calls = [asyncio.create_task(http.post("/generate", json=ENDLESS)) for _ in range(100)]
    await until(lambda: total(everything[1:], "in_flight") == 100)
    for call in calls:
        call.cancel()
    await until(lambda: total(everything, "in_flight") == 0, 20)


async def test_the_client_generates_aborts_and_reports_errors(service):
    async with RolloutClient(service.grpc) as client:
        running = asyncio.create_task(client.generate(request_id="g", **ENDLESS))
        # A balancer's count of those that are decoding can still be that of the test before.
        await until(lambda: total([service], "in_flight") and total([service], "decoding"))
        assert await client.abort("g")
        assert (await running).stop_reason == "aborted"
        with pytest.raises(BatonError, match="token id 999") as refusal:
            await client.generate(prompt_ids=[999])
        assert refusal.value.code == "invalid_request"
        prompts = ["ab", [0, 7], [{"role": "user", "content": "x"}]]
        batch = client.generate_batch(prompts, {"logprobs": False, "min_tokens": 5})
    assert [len(response.prompt_ids) for response in batch] == [2, 2, 20]
    assert [(len(response.token_ids), response.log_probs) for response in batch] == [(5, [])] * 3


async def test_load_is_spread_and_a_session_keeps_its_replica(fleet):
    async with fleet.client() as client:
        spread = [await client.generate(prompt="a") for _ in range(4)]
        session = [await client.generate(prompt="a", session_id="chat") for _ in range(4)]
    assert {response.spans[0].replica for response in spread} == {"r0", "r1"}
    assert len({response.spans[0].replica for response in session}) == 1


def test_plain_grpc_has_health_reflection_and_status_codes(fleet, service):
    for each, name in ((service, "baton.v1.Rollout"), (fleet.coordinator, "baton.v1.Coordinator")):
        with rpc.blocking_channel(each.grpc) as channel:
            assert name in ProtoReflectionDescriptorDatabase(channel).get_services()
            request = health_pb2.HealthCheckRequest(service=name)
            check = health_pb2_grpc.HealthStub(channel).Check
            wait_until(lambda: check(request, timeout=30).status == health_pb2.HealthCheckResponse.SERVING)  # noqa: B023
    with rpc.blocking_channel(service.grpc) as channel:
        stub = rollout_pb2_grpc.RolloutStub(channel)
        assert stub.Generate(rollout_pb2.GenerateRequest(prompt="a"), timeout=60).token_ids
        with pytest.raises(grpc.RpcError) as refusal:
            stub.Generate(rollout_pb2.GenerateRequest(prompt="a", sampling_params={"top_p": 2}), timeout=60)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
