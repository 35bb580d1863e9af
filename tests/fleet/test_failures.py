"""Real processes, real signals. Each test leaves the fleet whole for the next."""

import asyncio
import contextlib
import itertools
import signal
import threading

import psutil
import pytest
import torch

from baton import BatonError, RolloutClient, WeightPublisher
from baton.weights.sending import pipeline
from tests.support import engines, models
from tests.support.checks import COLLECTIVE, PROMPT, assert_serves, generate, outcomes
from tests.support.parity import assert_parity
from tests.support.phases import Phases
from tests.support.publisher_process import BUCKET_MEGABYTES, PublisherProcess, weights_for
from tests.support.services import HTTP, Fleet
from tests.support.waiting import until, wait_until

pytestmark = pytest.mark.slow

# Tests wait for each of these to pass.
TIMEOUTS = {
    "BATON_HEARTBEAT_SECONDS": "3",
    "BATON_TRANSFER_SECONDS": "5",
    "BATON_STALL_SECONDS": "6",
    "BATON_REPLICA_WAIT_SECONDS": "5",
    "BATON_CONTROL_SECONDS": "10",
}
# With slow steps, a response outlasts a fault and costs little. On a CPU, vLLM's are slow already.
SLOW_STEPS = {"PHASES_STEP_SECONDS": "0.008"}
LENGTH = 1000 if torch.cuda.is_available() else 250
on_the_embedded_engine = pytest.mark.parametrize("scene", ["transformers"], indirect=True)
on_both_engines = pytest.mark.parametrize("scene", engines.ENGINES, indirect=True)


class Scene:
    """A fleet of two replicas, a publisher, and the weights of every label."""

    def __init__(self, fleet, phases, base):
        self.fleet, self.phases, self.base = fleet, phases, base
        self.publisher = PublisherProcess(fleet)
        self.models = {0: base}
        self.version = 0
        self._labels = itertools.count(1)

    @property
    def replicas(self):
        return [replica for replica in self.fleet.replicas.values() if replica.alive]

    @property
    def head(self):
        """The replica that received the last broadcast for the node."""
        [head] = wait_until(lambda: len(heads := [each for each in self.replicas if each.helper]) == 1 and heads)
        return head

    def publish(self, transport="grpc", **options):
        self.label = next(self._labels)
        report = self.publisher.publish(self.label, transport=transport, **options)
        if "version" in report:
            self.adopt(report["version"])
        return report

    def adopt(self, version):
        self.version, self.models[version] = version, weights_for(self.base, self.label)

    def assert_whole(self):
        """Replaces the dead, then checks that every replica comes to serve the latest version."""
        while len(self.replicas) < 2:
            self.fleet.add_replica()
        self.fleet.wait_serving(*self.replicas, version=self.version)
        for replica in self.replicas:
            assert_serves(replica, self.version, self.models[self.version])

    @contextlib.asynccontextmanager
    async def long_requests(self, client=None):
        """Four requests that are decoding on entry, and must end whole and with parity."""
        async with client or self.fleet.client() as client:
            settings = {"max_tokens": LENGTH, "ignore_eos": True}
            calls = [
                asyncio.create_task(client.generate(prompt_ids=PROMPT, sampling_params=settings)) for _ in range(4)
            ]
            await until(lambda: self.fleet.decoding() == 4)
            responses = []
            yield responses
            responses += await asyncio.gather(*calls)
        for response in responses:
            assert (len(response.token_ids), response.stop_reason) == (LENGTH, "length")
            assert_parity(response, self.models)


@pytest.fixture(scope="module")
def scene(request, llama, base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with Phases() as phases, Fleet(folder, llama, request.param, TIMEOUTS | SLOW_STEPS | phases.env) as fleet:
        scene = Scene(fleet, phases, base)
        fleet.with_replicas(2)
        assert "version" in scene.publish()
        yield scene


@pytest.fixture(autouse=True)
def starts_whole(scene):
    scene.assert_whole()


def moved_from(responses, replica):
    return [each for each in responses if each.spans[0].replica == replica.id != each.spans[-1].replica]


@pytest.mark.parametrize(
    ("scene", "number"),
    [
        *(("transformers", each) for each in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)),
        pytest.param("vllm", signal.SIGKILL, marks=pytest.mark.vllm),
        *(
            pytest.param("vllm", each, marks=[pytest.mark.vllm, pytest.mark.long])
            for each in (signal.SIGSTOP, signal.SIGTERM)
        ),
    ],
    indirect=["scene"],
    scope="module",
)
async def test_another_replica_continues_the_response(scene, number):
    victim = scene.replicas[0]
    children = victim.descendants()
    async with scene.long_requests() as responses:
        victim.signal(number)
        if number == signal.SIGSTOP:  # At once, since the coordinator forgets a lost replica after a while.
            await until(lambda: scene.fleet.replica_statuses()[victim.id]["state"] == "lost")
            assert outcomes(await asyncio.to_thread(scene.publish))[victim.id] == "failed"
    assert len(moved_from(responses, victim)) == 2
    if number == signal.SIGSTOP:
        victim.signal(signal.SIGCONT)
    else:
        assert victim.popen.wait(60) == (0 if number == signal.SIGTERM else -number)
        assert not psutil.wait_procs(children, 30)[1]
    scene.assert_whole()


@on_both_engines
def test_a_load_that_fails_halfway_restarts_the_engine_on_a_whole_version(scene):
    scene.phases.once("load", lambda _: "fail")
    report = scene.publish()
    assert sorted(outcomes(report)[replica.id] for replica in scene.replicas) == ["committed", "failed"]
    assert any("load: " in each["error"] and "injected" in each["error"] for each in report["replicas"])
    scene.assert_whole()


@on_the_embedded_engine
async def test_a_load_that_fails_everywhere_leaves_the_old_version_and_loses_no_request(scene, monkeypatch):
    monkeypatch.setattr(pipeline, "TRIES", 1)
    scene.replicas[1].stop()
    before = scene.version
    async with scene.long_requests() as responses:
        scene.phases.once("load", lambda _: "fail")
        with WeightPublisher(scene.fleet.address, "grpc") as publisher, pytest.raises(BatonError, match="injected"):
            await asyncio.to_thread(publisher.update_weights, models.perturbed(scene.base, 1))
    assert {span.version for response in responses for span in response.spans} == {before}
    scene.assert_whole()


@pytest.mark.parametrize("scene", engines.ENGINES[1:], indirect=True)
@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)], ids=["dies", "stalls"]
)
async def test_an_engine_that_dies_or_stalls_is_replaced(scene, number):
    victim = scene.replicas[0]
    core = victim.descendant("EngineCore")
    async with scene.long_requests() as responses:
        core.send_signal(number)
    assert len(moved_from(responses, victim)) == 2
    scene.assert_whole()
    assert victim.alive
    assert not core.is_running()


@on_the_embedded_engine
@pytest.mark.parametrize(
    ("transport", "phase"), [*itertools.product([COLLECTIVE, "grpc"], ["before", "stage"]), ("shared", "stage")]
)
def test_a_frozen_receiver_is_named_and_the_other_gets_the_update(scene, transport, phase):
    victim, other = sorted(scene.replicas, key=lambda each: each.id)
    scene.publish("shared")  # No replica is in a group after this, so the first by name receives for the node.
    scene.publish(transport)

    def freeze(_=None):
        victim.signal(signal.SIGSTOP)

    freeze() if phase == "before" else scene.phases.once(phase, freeze)
    report = scene.publish(transport)
    assert [outcomes(report)[each.id] for each in (victim, other)] == ["failed", "committed"]
    assert report["transport"] == transport
    assert_serves(other, scene.version, scene.models[scene.version])
    victim.signal(signal.SIGCONT)
    scene.assert_whole()


@on_the_embedded_engine
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda each: each.name)
@pytest.mark.parametrize("whose", ["replica", "publisher"])
def test_a_lost_helper_costs_only_a_new_group(scene, whose, number):
    scene.publish(COLLECTIVE)
    helper = (scene.head if whose == "replica" else scene.publisher).helper
    scene.phases.once("stage", lambda _: helper.send_signal(number))
    report = scene.publish(COLLECTIVE)
    assert [outcomes(report)[replica.id] for replica in scene.replicas] == ["committed"] * 2
    assert not helper.is_running()
    scene.assert_whole()


@on_the_embedded_engine
def test_a_one_shot_iterator_reaches_the_neighbour_of_a_receiver_that_is_killed(scene):
    scene.publish(COLLECTIVE)
    [other] = set(scene.replicas) - {victim := scene.head}

    def tensors():
        for index, named_tensor in enumerate(scene.base.named_parameters()):
            if index == 8:
                victim.kill()
            yield named_tensor

    with WeightPublisher(scene.fleet.address, COLLECTIVE, BUCKET_MEGABYTES) as publisher:
        report = publisher.update_weights(tensors())
    assert [outcomes(report)[each.id] for each in (victim, other)] == ["failed", "committed"]
    assert_serves(other, report.version, scene.base)
    scene.publish()


@on_the_embedded_engine
@pytest.mark.parametrize("phase", ["between", "stage", "verify"])
def test_a_killed_publisher_leaves_whole_weights_and_a_new_one_attaches(scene, phase):
    old = scene.publisher
    scene.publish(COLLECTIVE)
    helper = old.helper
    if phase == "between":
        old.kill()
    else:
        scene.phases.once(phase, lambda _: old.kill())
        assert scene.publish(COLLECTIVE)["code"] == "killed"
    if phase == "verify":  # The commit had begun, and goes on without its publisher.
        wait_until(lambda: scene.fleet.balancer.status()["global_steps"] == scene.label)
        scene.adopt(scene.fleet.balancer.status()["version"])
    scene.assert_whole()
    assert not psutil.wait_procs([helper], 30)[1]
    scene.publisher = PublisherProcess(scene.fleet)
    report = scene.publish(COLLECTIVE)
    assert [outcomes(report)[replica.id] for replica in scene.replicas] == ["committed"] * 2


@on_the_embedded_engine
def test_a_shared_store_outlives_a_publisher_that_is_killed_in_its_capture(scene):
    for _ in range(2):
        scene.publish("shared")
    scene.phases.once("capture", lambda _: scene.publisher.kill())
    assert scene.publish("shared")["code"] == "killed"
    scene.assert_whole()
    scene.publisher = PublisherProcess(scene.fleet)
    report = scene.publish("shared")
    assert [outcomes(report)[replica.id] for replica in scene.replicas] == ["committed"] * 2
    scene.assert_whole()


@on_the_embedded_engine
def test_a_replica_that_was_left_out_of_a_delta_gets_a_full_snapshot(scene):
    whole = scene.publish(delta=True)["bytes_sent"]
    assert scene.publish(delta=True)["bytes_sent"] < whole / 2
    for replica in scene.replicas:
        replica.kill()
    fresh = scene.fleet.add_replica()
    wait_until(lambda: scene.fleet.replica_statuses().get(fresh.id, {}).get("state") == "catching_up")
    wait_until(lambda: scene.fleet.balancer.status()["needs_publish"])
    reply = HTTP.post(f"{scene.fleet.balancer.url}/generate", json={"prompt": "a"})
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "no_replica")
    assert "within 5 s: no replica holds version" in reply.json()["error"]["message"]
    assert scene.publish(delta=True)["bytes_sent"] == whole
    scene.assert_whole()


@on_the_embedded_engine
async def test_generation_goes_on_without_a_coordinator_and_a_new_one_learns_the_version(scene):
    fleet, before = scene.fleet, scene.version
    async with scene.long_requests():
        fleet.coordinator.kill()
    assert_parity(generate(fleet.balancer), {before: scene.models[before]})
    fleet.coordinator = fleet.restart(fleet.coordinator)
    report = scene.publish()
    assert report["version"] > before
    assert (set(outcomes(report).values()), report["unacknowledged_balancers"]) == ({"committed"}, [])


@on_the_embedded_engine
def test_a_coordinator_killed_in_a_commit_leaves_the_outcome_unknown_then_rolls_forward(scene):
    fleet = scene.fleet
    loading = threading.Event()
    scene.phases.once("verify", lambda _: loading.wait(60))  # One replica never hears of the load.
    scene.phases.once("load", lambda _: (fleet.coordinator.kill(), loading.set()))
    failure = scene.publish()
    assert (failure["code"], failure["retryable"]) == ("outcome_unknown", True)
    fleet.coordinator = fleet.restart(fleet.coordinator)
    wait_until(lambda: fleet.balancer.status()["global_steps"] == scene.label)
    scene.adopt(fleet.balancer.status()["version"])
    scene.assert_whole()


@on_the_embedded_engine
async def test_the_client_retries_when_its_balancer_is_killed(scene):
    async with scene.long_requests():
        scene.fleet.balancer = scene.fleet.restart(scene.fleet.balancer)


@on_the_embedded_engine
@pytest.mark.long
async def test_a_frozen_balancer_is_named_and_its_clients_move_on(scene):
    fleet = scene.fleet
    second = fleet.start("balancer", "--coordinator", fleet.address)
    await until(lambda: len(second.status()["replicas"]) >= 2)
    async with RolloutClient([second.grpc, fleet.balancer.grpc]) as client:
        await asyncio.gather(*(client.generate(prompt="a", sampling_params={"max_tokens": 1}) for _ in range(2)))
        second.signal(signal.SIGSTOP)
        calls = [asyncio.create_task(client.generate(prompt="a", sampling_params={"max_tokens": 4})) for _ in range(2)]
        report = await asyncio.to_thread(scene.publish)
        assert second.grpc in report["unacknowledged_balancers"]
        assert all(response.token_ids for response in await asyncio.gather(*calls))
    second.kill()
