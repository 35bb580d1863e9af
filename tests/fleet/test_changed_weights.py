"""A replica serves the weights that its spans name, or nothing, whatever happens to its files and its memory."""

import contextlib
import copy
import os
import shutil
from pathlib import Path

import peft
import pytest

from baton import FleetClient, WeightPublisher
from tests.support import models
from tests.support.checks import assert_serves, generate
from tests.support.parity import assert_parity
from tests.support.services import Fleet
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def other(llama, tmp_path_factory):
    """The folder of the same architecture with other weights."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("other") / "model")
    models.perturbed(models.load(llama), 1).save_pretrained(folder)
    return folder


def state_of(fleet, replica):
    return fleet.replica_statuses().get(replica.id, {}).get("state")


def zero_the_slots(replica):
    for slot in Path(f"/proc/{replica.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:baton" in str(slot.readlink()):
                with slot.open("r+b") as file:
                    file.write(bytes(4096))


def test_version_0_stays_the_weights_that_the_fleet_started_from(llama, other, base, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    with Fleet(tmp_path, folder).with_replicas(1) as fleet:
        first = fleet.replicas["r0"]
        control = FleetClient(fleet.address)
        (folder / WEIGHTS).rename(tmp_path / "kept")
        shutil.copy(other / WEIGHTS, folder)
        late = fleet.add_replica()
        control.sleep()
        control.wake()
        assert_serves(first, 0, base)

        wait_until(lambda: state_of(fleet, late) == "quarantined")
        assert "are not those that the fleet started from" in fleet.replica_statuses()[late.id]["quarantine"]
        fleet.coordinator = fleet.restart(fleet.coordinator)
        assert {generate(fleet.balancer).spans[0].replica for _ in range(4)} == {first.id}

        # A write into the file that the first replica has open leaves it no way back to version 0.
        control.sleep()
        with (tmp_path / "kept").open("r+b") as file:
            file.seek(-4096, os.SEEK_END)
            file.write(bytes(4096))
        with WeightPublisher(fleet.address) as publisher:
            control.wake()
            wait_until(lambda: not first.alive)
            assert "have changed since the replica started" in first.log
            version = publisher.update_weights(base).version
        assert_serves(late, version, base)


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    """The second replica keeps its snapshots in files, and so shares no memory with the first."""
    folder = tmp_path_factory.mktemp("fleet")
    with Fleet(folder, llama) as fleet:
        fleet.wait_serving(fleet.add_replica(), fleet.add_replica(f"--store-dir={folder}"))
        yield fleet


def test_a_snapshot_that_changed_during_a_sleep_is_copied_from_a_peer(fleet, base):
    replica = fleet.replicas["r0"]
    model = models.perturbed(base, 2)
    with WeightPublisher(fleet.address, "grpc") as publisher:
        version = publisher.update_weights(model).version
    with FleetClient(fleet.address).asleep():
        zero_the_slots(replica)
    wait_until(lambda: f"caught up to version {version}" in replica.log)
    assert f"of version {version} has changed since it was verified" in replica.log
    assert_serves(replica, version, model)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_adapter_of_a_base_in_another_order_is_merged(fleet, base, caplog, axis):
    reordered = copy.deepcopy(base)
    weight = reordered.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.flip(axis)
    adapted = peft.get_peft_model(reordered, peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False))
    with WeightPublisher(fleet.address) as publisher:
        version = publisher.update_weights(adapted).version
    assert "the weights under the adapter are not those of its model" in caplog.text
    assert_parity(generate(fleet.balancer), {version: adapted})
