"""A coordinator that is frozen, and one that starts while the only holder of the newest version is."""

import signal
import threading

import pytest

from baton import WeightPublisher
from baton.runtime.limits import timeouts
from tests.support import models
from tests.support.checks import generate
from tests.support.services import HTTP, Fleet
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), llama, env={"BATON_HEARTBEAT_SECONDS": "3"}).with_replicas(2) as fleet:
        yield fleet


def test_a_publisher_waits_for_a_frozen_coordinator_past_its_keep_alives(fleet, base, monkeypatch, request):
    monkeypatch.setenv("BATON_HEARTBEAT_SECONDS", "1")
    request.addfinalizer(timeouts.cache_clear)
    timeouts.cache_clear()
    with WeightPublisher(fleet.address, "grpc") as publisher:
        publisher.update_weights(base, 1)
        fleet.coordinator.signal(signal.SIGSTOP)
        threading.Timer(2.5, fleet.coordinator.signal, [signal.SIGCONT]).start()
        assert publisher.update_weights(base, 2).global_steps == 2


def test_the_version_does_not_fall_while_its_only_holder_is_frozen(fleet, base):
    behind, holder = fleet.replicas.values()
    behind.signal(signal.SIGSTOP)
    wait_until(lambda: f"{behind.id} was silent" in fleet.coordinator.log)
    with WeightPublisher(fleet.address, "grpc") as publisher:
        version = publisher.update_weights(models.perturbed(base, 1), 7).version
    holder.signal(signal.SIGSTOP)
    fleet.balancer.kill()
    fleet.coordinator = fleet.restart(fleet.coordinator)
    behind.signal(signal.SIGCONT)
    wait_until(lambda: f"replica {behind.id} joined" in fleet.coordinator.log)
    fleet.balancer = fleet.restart(fleet.balancer)
    status = wait_until(lambda: (status := fleet.balancer.status())["replicas"] and status)
    assert (status["unheard_replicas"], HTTP.get(f"{fleet.balancer.url}/health").status_code) == (1, 503)
    holder.signal(signal.SIGCONT)
    assert {span.version for span in generate(fleet.balancer).spans} == {version}
