"""Some real replicas sleep, while the others serve and take over their requests."""

import asyncio
import signal
import subprocess

import pytest

from baton import BatonError, FleetClient, WeightPublisher
from baton.clients.fleet import SleepLease
from tests.support import models
from tests.support.checks import assert_serves, outcomes
from tests.support.parity import assert_parity
from tests.support.phases import Phases
from tests.support.services import BATON, Fleet
from tests.support.waiting import until, wait_until

pytestmark = pytest.mark.slow
ENV = {"PHASES_STEP_SECONDS": "0.008", "BATON_HEARTBEAT_SECONDS": "30"}
SETTINGS = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with Phases() as phases, Fleet(tmp_path_factory.mktemp("fleet"), llama, env=ENV | phases.env) as fleet:
        yield fleet.with_replicas(2)


def states(fleet):
    return {name: status["state"] for name, status in fleet.replica_statuses().items() if status["state"] != "lost"}


def start_requests(client, count):
    prompts = [[5, 6, 7 + number] for number in range(count)]
    return [asyncio.create_task(client.generate(prompt_ids=prompt, sampling_params=SETTINGS)) for prompt in prompts]


async def test_running_requests_move_to_a_replica_that_wakes(fleet, base):
    control = FleetClient(fleet.address)
    await asyncio.to_thread(control.sleep, replicas=["r0"])
    async with fleet.client() as client:
        calls = start_requests(client, 12)
        await until(lambda: fleet.replica_statuses()["r1"]["decoding"] == 12)
        fleet.replicas["r1"].signal(signal.SIGSTOP)  # So that no response ends before the other replica is awake.
        try:
            await asyncio.to_thread(control.wake)
            await until(lambda: fleet.replicas["r0"].status()["replicas"][0]["in_flight"] > 0)
        finally:
            fleet.replicas["r1"].signal(signal.SIGCONT)
        responses = await asyncio.gather(*calls)
    assert [response.spans[-1].replica for response in responses].count("r0") == 4
    for response in responses:
        assert len(response.token_ids) == 200
        assert_parity(response, {0: base})


async def test_a_sleepers_requests_end_on_the_other_replica_and_both_take_the_update(fleet, base):
    control = FleetClient(fleet.address)
    async with fleet.client() as client:
        calls = start_requests(client, 4)
        await until(lambda: [status["decoding"] for status in fleet.replica_statuses().values()] == [2, 2])
        await asyncio.to_thread(control.sleep, replicas=["r0"])
        responses = await asyncio.gather(*calls)
    assert states(fleet) == {"r0": "sleeping", "r1": "serving"}
    ways = sorted([span.replica for span in response.spans] for response in responses)
    assert ways == [["r0", "r1"], ["r0", "r1"], ["r1"], ["r1"]]
    for response in responses:
        assert len(response.token_ids) == 200
        assert_parity(response, {0: base})

    newer = models.perturbed(base, 1)
    with WeightPublisher(fleet.address) as publisher:
        report = await asyncio.to_thread(publisher.update_weights, newer)
    assert outcomes(report) == {"r0": "committed", "r1": "committed"}
    assert_serves(fleet.replicas["r1"], report.version, newer)
    await asyncio.to_thread(control.wake)
    assert_serves(fleet.replicas["r0"], report.version, newer)


def test_a_frozen_replica_that_is_not_named_holds_up_neither_the_sleep_nor_the_wake(fleet):
    fleet.replicas["r1"].signal(signal.SIGSTOP)
    try:
        with FleetClient(fleet.address).asleep(replicas=["r0"]):
            assert fleet.replicas["r0"].status()["replicas"][0]["asleep"]
        assert fleet.replicas["r0"].status()["replicas"][0]["state"] == "serving"
        assert "counts as lost" not in fleet.coordinator.log
    finally:
        fleet.replicas["r1"].signal(signal.SIGCONT)


def test_the_last_order_wins_and_the_command_refuses_an_unknown_id(fleet):
    def sleep(*flags):
        command = [*BATON, "sleep", "--coordinator", fleet.address, *flags]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert "--replica: the fleet has no replica 'r9'" in sleep("--replica=r9").stderr
    FleetClient(fleet.address).sleep()
    assert sleep("--replica=r1").returncode == 0
    wait_until(lambda: states(fleet) == {"r0": "serving", "r1": "sleeping"})
    FleetClient(fleet.address).wake()
    wait_until(lambda: states(fleet) == {"r0": "serving", "r1": "serving"})


@pytest.mark.parametrize("replicas", [[], "r0", [""]])
def test_names_that_would_mean_all_or_letters_are_refused(replicas):
    with pytest.raises(BatonError, match="replicas must be a list of one or more ids"):
        FleetClient("127.0.0.1:1").sleep(replicas=replicas)


def test_a_replacement_starts_no_engine_even_if_all_who_knew_the_order_have_died(llama, base, tmp_path):
    with Fleet(tmp_path, llama).with_replicas(1) as fleet:
        lease = SleepLease(FleetClient(fleet.address), ["r0"])
        lease.take()
        try:
            fleet.coordinator.kill()
            fleet.replicas["r0"].kill()
            replacement = fleet.add_replica("--replaces=r0")
            wait_until(lambda: "waiting for the coordinator" in replacement.log)
            fleet.coordinator = fleet.restart(fleet.coordinator)
            wait_until(lambda: states(fleet) == {"r1": "sleeping"})
            assert "is ready" not in replacement.log
        finally:
            lease.end()
        fleet.wait_serving(replacement)
        assert_serves(replacement, 0, base)
