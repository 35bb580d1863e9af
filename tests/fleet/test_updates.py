"""Updates over every transport to real replicas, with nothing killed."""

import copy
import json
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from baton import BatonError, WeightPublisher
from baton.errors import Code
from baton.runtime import rpc
from baton.v1.coordinator_pb2 import UpdateId
from baton.v1.coordinator_pb2_grpc import CoordinatorStub
from baton.weights.sending.session import UpdateSession
from baton.weights.transports import collective
from tests.support import models
from tests.support.checks import COLLECTIVE, IN_BUCKETS, TRANSPORTS, assert_serves, generate, outcomes
from tests.support.parity import assert_no_parity
from tests.support.phases import acting_at
from tests.support.services import BATON, Fleet, assert_same_bits, held_tensors, torchrun

pytestmark = pytest.mark.slow

Q_PROJ = "model.layers.1.self_attn.q_proj.weight"
BOTH = {"r0": "committed", "r1": "committed"}
in_buckets = pytest.mark.parametrize("publisher", IN_BUCKETS, indirect=True)


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    env = {"BATON_HEARTBEAT_SECONDS": "10"}  # The default, under which a replica that is 5 s late is not lost.
    with Fleet(tmp_path_factory.mktemp("fleet"), llama, env=env).with_replicas(2) as fleet:
        yield fleet


@pytest.fixture(scope="module", params=TRANSPORTS)
def publisher(request, fleet):
    with WeightPublisher(fleet.address, request.param, bucket_megabytes=0.02, delta=True) as publisher:
        yield publisher


def assert_all_serve(fleet, report, model):
    assert outcomes(report) == BOTH
    for replica in fleet.replicas.values():
        assert_serves(replica, report.version, model)


def test_an_update_arrives_bit_for_bit_and_the_report_says_how(fleet, publisher, base):
    model = models.perturbed(base, 1)
    report = publisher.update_weights(model, global_steps=7)
    assert_all_serve(fleet, report, model)
    assert report.bytes_sent == sum(parameter.nbytes for parameter in model.parameters())
    assert all(each.pause_seconds > 0 and each.stage_seconds > 0 for each in report.replicas)
    assert (report.global_steps, report.unacknowledged_balancers) == (7, [])
    assert (fleet.balancer.status()["version"], fleet.balancer.status()["global_steps"]) == (report.version, 7)
    assert_no_parity(generate(fleet.balancer), base)


def test_labels_may_be_null_repeat_or_fall_while_versions_rise(fleet, publisher, base):
    versions = []
    for label in (5, 5, None, 0, -1):
        versions.append(publisher.update_weights(base, label).version)
        assert generate(fleet.balancer).global_steps == label
    assert versions == sorted(set(versions))


def test_the_group_is_kept_between_updates(fleet, base):
    def group_and_helpers():
        helpers = [replica.helper for replica in fleet.replicas.values()]
        [only_one_on_the_node] = filter(None, helpers)
        return [publisher._pipeline._sender._current.named(COLLECTIVE)._sender._helper.group, only_one_on_the_node]

    with WeightPublisher(fleet.address, COLLECTIVE, bucket_megabytes=0.02) as publisher:
        publisher.update_weights(base)
        before = group_and_helpers()
        assert all(before)
        publisher.update_weights(base)
        assert group_and_helpers() == before


@in_buckets
def test_a_delta_is_small_and_exact_and_a_changed_tensor_goes_whole(fleet, publisher, base):
    whole = publisher.update_weights(first := models.perturbed(base, 2)).bytes_sent
    report = publisher.update_weights(second := models.perturbed(first, 3, share=0.002))
    assert report.bytes_sent < whole / 25
    assert_all_serve(fleet, report, second)
    assert publisher.update_weights(second).bytes_sent == 0
    report = publisher.update_weights(third := models.perturbed(second, 4, only=Q_PROJ))
    assert report.bytes_sent == third.get_parameter(Q_PROJ).nbytes
    assert_all_serve(fleet, report, third)


@in_buckets
def test_replicas_with_another_base_get_a_full_snapshot(fleet, publisher, base):
    whole = publisher.update_weights(first := models.perturbed(base, 5)).bytes_sent
    with WeightPublisher(fleet.address, "grpc") as other:
        other.update_weights(models.perturbed(base, 6))
    report = publisher.update_weights(second := models.perturbed(first, 7, share=0.002))
    assert report.bytes_sent == whole
    assert_all_serve(fleet, report, second)


@pytest.mark.parametrize("names", ["embedding only", "head only", "both"])
def test_tied_weights_arrive_under_either_name(fleet, publisher, base, names):
    model = models.perturbed(base, len(names), only="embed_tokens")
    left_out = {"embedding only": "lm_head.weight", "head only": "model.embed_tokens.weight"}.get(names)
    tensors = [(name, tensor) for name, tensor in model.state_dict().items() if name != left_out]
    assert_all_serve(fleet, publisher.update_weights(iter(reversed(tensors))), model)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({Q_PROJ: None}, f"{Q_PROJ}' is missing"),
        ({"model.extra": torch.ones(1)}, "'model.extra' is not in the served model"),
        ({Q_PROJ: torch.ones(64, 128)}, f"{Q_PROJ}' has shape"),
        ({Q_PROJ: torch.ones(128, 64).index_fill(0, torch.tensor(77), torch.nan)}, f"{Q_PROJ}' holds NaN"),
        ({Q_PROJ: torch.full((128, 64), 1e300, dtype=torch.float64)}, f"{Q_PROJ}' holds NaN or infinity"),
        ({"lm_head.weight": torch.ones(320, 64)}, "'lm_head.weight' differs from 'model.embed_tokens.weight'"),
    ],
)
def test_a_bad_tensor_is_refused_by_name_and_the_old_version_serves(fleet, publisher, base, change, cause):
    before = publisher.update_weights(base)
    tensors = models.perturbed(base, 8).state_dict() | change
    with pytest.raises(BatonError, match=cause) as refusal:
        publisher.update_weights({name: tensor for name, tensor in tensors.items() if tensor is not None})
    assert (refusal.value.code, refusal.value.retryable) == ("refused", False)
    assert_all_serve(fleet, before, base)


@in_buckets
@pytest.mark.parametrize("share", [1, 0.01], ids=["whole", "delta"])
def test_bytes_altered_on_the_way_are_refused_by_name(fleet, publisher, base, share):
    before = publisher.update_weights(base)

    def alter(capture):
        assert capture.own_digests  # They are of the right bytes.
        capture.layout.tensor_of(capture.array, capture.layout.index[Q_PROJ])[0, 0] += 1

    with acting_at("transfer", alter), pytest.raises(BatonError, match=f"{Q_PROJ}' did not arrive whole"):
        publisher.update_weights(models.perturbed(base, 9, share=share))
    assert_all_serve(fleet, before, base)


def test_a_second_publisher_is_told_busy_and_the_first_is_unharmed(fleet, publisher, base):
    model, errors = models.perturbed(base, 10), []

    def intrude():
        with WeightPublisher(fleet.address, "grpc") as second, pytest.raises(BatonError, match="busy") as busy:
            second.update_weights(base)
        errors.append(busy.value)

    def tensors():
        for name, tensor in model.named_parameters():
            if name == Q_PROJ:
                (thread := threading.Thread(target=intrude)).start()
                thread.join(60)
            yield name, tensor

    assert_all_serve(fleet, publisher.update_weights(tensors()), model)
    assert [(error.code, error.retryable) for error in errors] == [("busy", True)]


def test_a_busy_fleet_costs_no_capture(fleet, base):
    shards = []
    with WeightPublisher(fleet.address) as publisher, rpc.blocking_channel(fleet.address) as channel:
        publisher.update_weights(base)
        with (
            UpdateSession(channel, fleet.address, ()),
            acting_at("shard", shards.append),
            pytest.raises(BatonError, match="busy"),
        ):
            publisher.update_weights(base)
    assert not shards


def test_an_update_that_ends_during_the_capture_is_begun_again_for_the_same_capture(fleet, base, caplog):
    model = models.perturbed(base, 14)
    versions = []

    def tensors_that_can_be_read_once():
        for name, tensor in model.named_parameters():
            if name == Q_PROJ:
                with rpc.blocking_channel(fleet.address) as channel:
                    CoordinatorStub(channel).Cancel(UpdateId(version=versions[0]), timeout=60)
            yield name, tensor

    with WeightPublisher(fleet.address) as publisher, acting_at("begun", versions.append):
        report = publisher.update_weights(tensors_that_can_be_read_once())
    assert versions[1:] == [report.version]
    assert "2 more tries" in caplog.text
    assert_all_serve(fleet, report, model)


def test_a_receiver_that_is_five_seconds_late_succeeds(fleet, base, caplog):
    model, victim = models.perturbed(base, 13), fleet.replicas["r0"]
    thaw = threading.Timer(5, victim.signal, [signal.SIGCONT])

    def tensors():
        """The update has begun by the time that they are read."""
        for name, tensor in model.named_parameters():
            if name == Q_PROJ:
                victim.signal(signal.SIGSTOP)
                thaw.start()
            yield name, tensor

    with WeightPublisher(fleet.address, COLLECTIVE, bucket_megabytes=0.02) as publisher:
        report = publisher.update_weights(tensors())
    assert "more tries" not in caplog.text
    assert_all_serve(fleet, report, model)


def test_a_compiled_model_in_another_dtype_is_cast(fleet, base):
    half = models.perturbed(base, 11).bfloat16()
    with WeightPublisher(fleet.address, "grpc") as publisher:
        report = publisher.update_weights(torch.compile(half))
    expected = copy.deepcopy(base)
    expected.load_state_dict(half.state_dict())
    assert_all_serve(fleet, report, expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without GPUs")
def test_nccl_without_gpus_is_refused_with_the_fix(fleet, base):
    with WeightPublisher(fleet.address, "nccl") as publisher, pytest.raises(BatonError, match=r"no GPU.*'auto'"):
        publisher.update_weights(base)


def test_auto_falls_back_to_grpc_and_does_not_try_a_failed_transport_again(fleet, base, tmp_path, monkeypatch):
    tries = []

    def break_gloo(transport):
        if isinstance(transport, collective.Gloo):
            tries.append(transport)
            raise BatonError("no route", Code.TRANSFER_FAILED)

    monkeypatch.setenv("BATON_SOCKET_DIR", str(tmp_path))  # The publisher is on another node.
    with acting_at("connect", break_gloo), WeightPublisher(fleet.address) as publisher:
        assert [publisher.update_weights(base).transport for _ in range(3)] == ["grpc"] * 3
    assert len(tries) == 2


def test_shared_from_another_node_is_refused_with_the_fix(fleet, base, tmp_path, monkeypatch):
    monkeypatch.setenv("BATON_SOCKET_DIR", str(tmp_path))
    with WeightPublisher(fleet.address, "shared") as publisher, pytest.raises(BatonError, match=r"another.*'auto'"):
        publisher.update_weights(base)


def test_the_replicas_of_a_node_map_the_same_two_slots_whatever_they_got_before(fleet, base):
    def slots_of(replica):
        files = Path(f"/proc/{replica.pid}/fd").iterdir()
        return {each.stat().st_ino for each in files if each.exists() and each.stat().st_size == size}

    for seed, transport in enumerate(["grpc", "auto", COLLECTIVE, "auto"]):
        with WeightPublisher(fleet.address, transport) as publisher:
            for step in range(3):
                model = models.perturbed(base, 20 + 3 * seed + step)
                assert_all_serve(fleet, report := publisher.update_weights(model), model)
            size = publisher._pipeline._sender.served.nbytes
        first, second = map(slots_of, fleet.replicas.values())
        assert (report.transport, len(first), len(first | second)) == (transport.replace("auto", "shared"), 2, 2)


def test_push_and_status_commands(fleet, base, tmp_path):
    (model := models.perturbed(base, 12)).save_pretrained(tmp_path)
    to_fleet = ["--coordinator", fleet.address]
    subprocess.run([*BATON, "push", tmp_path, *to_fleet, "--global-steps", "41"], check=True, timeout=200)
    status = json.loads(subprocess.check_output([*BATON, "status", *to_fleet, "--json"], timeout=60))
    assert [replica["global_steps"] for replica in status["replicas"]] == [41, 41]
    assert "global_steps 41" in subprocess.check_output([*BATON, "status", *to_fleet], text=True, timeout=60)
    assert_serves(fleet.replicas["r0"], status["version"], model)
    assert_same_bits(held_tensors(fleet.replicas["r1"]), load_file(tmp_path / "model.safetensors"))


def test_every_rank_of_a_torchrun_script_returns_or_raises(fleet, llama):
    """The script checks each wrapper's weights at the replica, and that failures reach both ranks."""
    done = torchrun(2, "tests.fleet.torchrun_script", fleet.address, fleet.replicas["r0"].grpc, llama)
    assert done.returncode == 0, done.stderr[-5000:]
    assert done.stdout.count("all cases passed") == 2
