"""Sleep and wake on real replicas. Requests wait through a sleep, and updates go on."""

import asyncio
import contextlib
import itertools
import re
import subprocess
from pathlib import Path

import pytest

from baton import BatonError, FleetClient, WeightPublisher
from baton.clients.fleet import SleepLease
from tests.support import engines, models
from tests.support.checks import PROMPT, assert_serves, generate, outcomes
from tests.support.parity import assert_parity
from tests.support.phases import Phases
from tests.support.services import BATON, HTTP, Fleet
from tests.support.waiting import until, wait_until

pytestmark = pytest.mark.slow
# A request that waited for a sleeping replica as it does for a missing one would fail after this long.
ENV = {"BATON_REPLICA_WAIT_SECONDS": "2", "PHASES_STEP_SECONDS": "0.008"}


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with Phases() as phases, Fleet(tmp_path_factory.mktemp("fleet"), llama, env=ENV | phases.env) as fleet:
        yield fleet.with_replicas(1, "--sleep-mode")


def states(fleet):
    return {name: status["state"] for name, status in fleet.replica_statuses().items()}


async def test_requests_wait_through_a_sleep_and_a_new_coordinator_and_go_on_with_the_update(fleet, base):
    control, settings = FleetClient(fleet.address), {"max_tokens": 200, "ignore_eos": True}
    async with fleet.client() as client:
        calls = [asyncio.create_task(client.generate(prompt_ids=PROMPT, sampling_params=settings)) for _ in range(3)]
        await until(lambda: fleet.decoding() == 3)
        await asyncio.to_thread(control.sleep)
        calls.append(asyncio.create_task(client.generate(prompt_ids=PROMPT, sampling_params=settings)))
        await until(lambda: fleet.balancer.status()["queued"] == 4)
        fleet.coordinator = fleet.restart(fleet.coordinator)
        with WeightPublisher(fleet.address) as publisher:
            for seed in (1, 2):
                report = await asyncio.to_thread(publisher.update_weights, newer := models.perturbed(base, seed))
        assert (outcomes(report), report.replicas[0].pause_seconds) == ({"r0": "committed"}, 0)
        await asyncio.sleep(float(ENV["BATON_REPLICA_WAIT_SECONDS"]))
        assert (states(fleet), fleet.balancer.status()["queued"]) == ({"r0": "sleeping"}, 4)
        assert [HTTP.get(f"{each.url}/health").status_code for each in (fleet.balancer, fleet.replicas["r0"])] == [
            200
        ] * 2
        await asyncio.to_thread(control.wake)
        responses = await asyncio.gather(*calls)
    assert [[span.version for span in each.spans] for each in responses] == [[0, report.version]] * 3 + [
        [report.version]
    ]
    for response in responses:
        assert len(response.token_ids) == 200
        assert_parity(response, {0: base, report.version: newer})


def test_the_fleet_sleeps_while_its_sleeper_lives_and_wakes_when_that_dies(fleet, monkeypatch):
    monkeypatch.setattr(SleepLease, "seconds", 1)
    (lease := SleepLease(FleetClient(fleet.address))).take()
    orders = set()
    wait_until(lambda: orders.add(fleet.replica_statuses()["r0"]["sleep_order"]) or len(orders) > 6)
    assert states(fleet) == {"r0": "sleeping"}
    lease.stop_renewing()
    assert len(generate(fleet.balancer).token_ids) == 12


def test_the_commands_and_a_replica_that_starts_during_a_sleep(fleet, base):
    def command(*words):
        return subprocess.run(
            [*BATON, *words, "--coordinator", fleet.address], capture_output=True, text=True, timeout=60
        )

    with WeightPublisher(fleet.address) as publisher:
        version = publisher.update_weights(model := models.perturbed(base, 3)).version
    assert "a positive number of seconds" in command("sleep", "--seconds=0").stderr
    assert command("sleep").returncode == 0
    late = fleet.add_replica("--sleep-mode")
    wait_until(lambda: fleet.replica_statuses().get(late.id, {}).get("version") == version)
    assert (states(fleet)[late.id], "is ready" in late.log) == ("sleeping", False)
    assert command("wake").returncode == 0
    assert_serves(late, version, model)


@pytest.mark.long
def test_the_embedded_engine_gives_back_the_memory_of_its_weights(tmp_path):
    model = models.load(folder := models.save_tiny("llama", tmp_path / "model", intermediate_size=2**17))

    def private_bytes():
        status = Path(f"/proc/{fleet.replicas['r0'].pid}/status").read_text()
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1])

    with Fleet(tmp_path, folder).with_replicas(1) as fleet, WeightPublisher(fleet.address) as publisher:
        version, before = publisher.update_weights(model).version, private_bytes()
        with FleetClient(fleet.address).asleep():
            freed = before - private_bytes()
        assert_parity(generate(fleet.balancer), {version: model})
    print(f"freed {freed / 1e6:.0f} MB")
    assert freed > 0.98 * sum(each.nbytes for each in model.parameters())


@pytest.mark.long
@pytest.mark.vllm
def test_vllm_without_sleep_mode_is_ended_and_started_again(llama, base, tmp_path):
    with Fleet(tmp_path, llama, "vllm", ENV).with_replicas(1) as fleet, WeightPublisher(fleet.address) as publisher:
        with FleetClient(fleet.address).asleep():
            assert fleet.replicas["r0"].descendant("EngineCore") is None
            version = publisher.update_weights(model := models.perturbed(base, 1)).version
        assert_serves(fleet.replicas["r0"], version, model)


@pytest.mark.long
@pytest.mark.parametrize("engine", engines.ENGINES)
async def test_twenty_rounds_under_load_with_a_kill_in_each_phase(engine, llama, base, tmp_path):
    kills = dict(enumerate(itertools.product(["sleep", "asleep", "update", "wake"], ["replica", "coordinator"])))
    env, served, responses = ENV | {"BATON_REPLICA_WAIT_SECONDS": "120"}, {0: base}, []

    def kill(target):
        if target == "coordinator":
            fleet.coordinator = fleet.restart(fleet.coordinator)
        else:
            next(each for each in fleet.replicas.values() if each.alive).kill()

    def take_turn(number):
        """Each kill in a call comes when the first replica has reached that phase."""
        phase, target = kills.get(number / 2, (None, None))
        hook = {"sleep": "sleep", "update": "verify", "wake": "load"}.get(phase)
        struck = phases.once(hook, lambda _: kill(target)) if hook else None
        with FleetClient(fleet.address).asleep():
            if phase == "asleep":
                kill(target)
            model = models.perturbed(base, number)
            for _ in range(5):
                with contextlib.suppress(BatonError):
                    publisher.update_weights(model, number + 1)
                    break
            served[number + 1] = model
        assert struck is None or struck.wait(60)
        if target == "replica":
            fleet.wait_serving(fleet.add_replica("--sleep-mode"))

    async def keep_generating(client):
        while len(served) <= 20:
            settings = {"max_tokens": 150, "ignore_eos": True}
            responses.append(await client.generate(prompt_ids=PROMPT, sampling_params=settings))

    with (
        Phases() as phases,
        Fleet(tmp_path, llama, engine, env | phases.env).with_replicas(2, "--sleep-mode") as fleet,
        WeightPublisher(fleet.address) as publisher,
    ):
        async with fleet.client() as client, asyncio.TaskGroup() as group:
            for _ in range(8):
                group.create_task(keep_generating(client))
            for number in range(20):
                await until(lambda: fleet.decoding() >= 4)
                await asyncio.to_thread(take_turn, number)
    for response in responses:
        assert len(response.token_ids) == 150
        assert_parity(response, {span.version: served[span.global_steps or 0] for span in response.spans})
    crossed = sum(len({span.version for span in each.spans}) > 1 for each in responses)
    print(f"{len(responses)} responses, of which {crossed} went through a sleep")
    assert crossed >= 8
