"""Plans for machines that are only described: no Ray, no GPU, and no model's files."""

import dataclasses
import json

import pytest

from baton_launcher.config.overrides import parse_overrides, validated
from baton_launcher.config.run_config import RunConfig
from baton_launcher.deploy.workers import rollout_command
from baton_launcher.doctor.trial_run import trial_plan
from baton_launcher.machine.hardware import Machine
from baton_launcher.machine.survey import described_machines
from baton_launcher.planning.plan import plan
from baton_launcher.planning.routing import describe_routing
from baton_launcher.planning.workload import Workload
from tests.support import mixtures

[H100S] = described_machines(8, 80)
H100S = dataclasses.replace(H100S, name="first", cpus=96)
ONE_CARD = dataclasses.replace(described_machines(1, 24)[0], cpus=16)
LAPTOP = Machine(cpus=8, why_no_vllm="vLLM is not installed")
TWO_NODES = [H100S, dataclasses.replace(H100S, name="second", cpus=64)]


def config_of(overrides=""):
    """The layout is set, since choosing one reads the model's config."""
    settings = parse_overrides(["rollout.replicas=1", "trainer.ranks=1", *overrides.split()])
    return validated(RunConfig, {"model": "/no/such/model", "run_dir": "/no/run"} | settings)


def test_eight_gpus_are_divided():
    made = plan(config_of("rollout.replicas=2 rollout.tensor_parallel_size=2 trainer.ranks=4"), [H100S])
    assert list(made.describe()) == [
        "placement: replica r0: GPUs 0-1; replica r1: GPUs 2-3; policy: GPUs 4-7",
        "engine: vllm",
    ]
    assert (made.replica.vllm, made.replica.sleep_mode, made.threads) == ({}, False, 12)


def test_two_nodes_keep_each_replica_on_one_and_get_the_smaller_share_of_cores():
    made = plan(
        config_of("ray.address=auto rollout.replicas=2 rollout.tensor_parallel_size=4 trainer.ranks=8"), TWO_NODES
    )
    assert (made.placement.nodes, made.placement.roles, made.threads) == ([4, 4, 8], {"policy": range(8, 16)}, 8)
    assert str(made.hardware) == "16 GPUs of 80 GB on 2 nodes"


def test_colocated_replicas_are_started_with_what_the_plan_prints():
    made = plan(config_of("colocate=true rollout.replicas=8 trainer.ranks=8 trainer.lora.rank=16"), [H100S])
    placement, engine = made.describe()
    assert placement.endswith("replica r7: GPU 7; policy: GPUs 0-7; replicas and trainer take turns")
    assert engine == "engine: vllm, with 80% of a GPU"
    settings = json.loads(rollout_command(made)[-1].removeprefix("--config-json="))
    assert settings["vllm"] == {"gpu_memory_utilization": 0.8}
    assert (settings["sleep_mode"], settings["lora_rank"]) == (True, 16)


def test_only_the_replicas_on_the_trainers_gpus_sleep_and_leave_it_room():
    made = plan(config_of("colocate=true rollout.replicas=4 rollout.tensor_parallel_size=2 trainer.ranks=3"), [H100S])
    placement, engine = made.describe()
    assert placement.endswith("GPUs 0-2; the trainer takes turns with r0, r1, and the other replicas never stop")
    assert engine.startswith("engine: vllm, with 80% of a GPU that the trainer uses too, and 9")
    settings = [json.loads(rollout_command(made, index)[-1].removeprefix("--config-json=")) for index in range(4)]
    sharing = ({"gpu_memory_utilization": 0.8}, True)
    assert [(one["vllm"], one["sleep_mode"]) for one in settings] == [sharing, sharing, ({}, False), ({}, False)]


@pytest.mark.parametrize(("overrides", "share"), [("", "35%"), ("rollout.vllm.gpu_memory_utilization=0.5", "50%")])
def test_one_card_is_shared(overrides, share):
    placement, engine = plan(config_of(overrides), [ONE_CARD]).describe()
    assert placement.startswith("placement: replica r0: GPU 0; policy: GPU 0; replicas and trainer share GPUs")
    assert engine == f"engine: vllm, with {share} of a GPU"


def test_without_a_gpu_the_cores_are_divided():
    made = plan(config_of("rollout.replicas=2 trainer.ranks=2 sampling.top_p=0.9"), [LAPTOP])
    assert (made.placement.gpus, made.engine, made.threads, made.hardware) == (False, "transformers", 2, None)


def test_a_run_that_joins_a_fleet_places_only_what_the_fleet_lacks():
    config = config_of("coordinator=127.0.0.1:1 rollout.replicas=99 trainer.ranks=8")
    assert list(plan(config, [H100S]).describe()) == ["fleet: 127.0.0.1:1", "placement: policy: GPUs 0-7"]
    assert list(plan(config, [], Workload.of(config, trainer=False)).describe()) == ["fleet: 127.0.0.1:1"]


def test_a_cluster_that_was_not_asked_is_not_found_lacking():
    config = config_of("ray.address=auto update.transport=nccl models.judge.gpu=true trainer.ranks=64")
    assert list(plan(config, []).describe()) == ["placement: by the Ray cluster at auto"]


@pytest.mark.parametrize(
    ("overrides", "machines", "cause"),
    [
        ("trainer.ranks=9", [H100S], "the trainer 9, but there are 8"),
        ("ray.address=auto rollout.tensor_parallel_size=12", TWO_NODES, "needs 12 GPUs on one node"),
        ("ray.address=auto", [H100S, dataclasses.replace(H100S, name="b", has_compiler=False)], "node b: .*compiler"),
        ("update.transport=nccl", [ONE_CARD], "each end needs its own"),
        ("update.transport=nccl", [LAPTOP], "there is no GPU"),
        ("sampling.top_p=0.9", [H100S], "sampling.top_k: .*1 to 256"),
        ("rollout.engine=vllm", [LAPTOP], "engine vllm cannot run: vLLM is not installed"),
        ("rollout.tensor_parallel_size=2", [LAPTOP], "needs engine vllm"),
    ],
)
def test_what_the_machines_cannot_run_is_refused(overrides, machines, cause):
    with pytest.raises(ValueError, match=cause):
        plan(config_of(overrides), machines)


def test_only_a_run_takes_turns():
    config = config_of("colocate=true")
    with pytest.raises(ValueError, match="only `baton train` takes turns"):
        plan(config, [H100S], Workload.of(config, is_run=False))


@pytest.mark.parametrize(
    ("overrides", "machine", "expected"),
    [
        ("rollout.replicas=5", H100S, "replica r0: GPU 0; policy: GPUs 1-2"),
        ("rollout.tensor_parallel_size=4", H100S, "replica r0: GPUs 0-3; policy: GPUs 4-5"),
        ("rollout.vllm.tensor_parallel_size=2", H100S, "replica r0: GPUs 0-1; policy: GPUs 2-3"),
        ("rollout.tensor_parallel_size=8 colocate=true", H100S, "replica r0: GPUs 0-7; policy: GPUs 0-1; replicas and"),
        ("rollout.tensor_parallel_size=8 ray.address=auto", ONE_CARD, "replica r0: GPU 0; policy: GPU 0"),
    ],
)
def test_the_doctors_replica_is_as_wide_as_the_configs(overrides, machine, expected, tmp_path):
    assert next(trial_plan(config_of(overrides), machine, tmp_path).describe()).startswith(f"placement: {expected}")


def test_the_plan_says_whether_routes_are_replayed(llama, tmp_path):
    mixture = mixtures.save("qwen3_moe", tmp_path)
    cpu_with_vllm = Machine(cpus=8)

    def said(overrides, machine, model=mixture):
        lines = describe_routing(plan(config_of(f"model={model} {overrides}"), [machine]))
        return [line.removeprefix("routing replay: ") for line in lines]

    assert said("", H100S) == said("", LAPTOP) == ["on"]
    assert said("", H100S, llama) == []
    assert said("", cpu_with_vllm) == ["off, because vLLM's CPU build records no routes"]
    assert said("trainer.routing_replay=false", H100S) == ["off, because trainer.routing_replay is false"]
    assert said("rollout.vllm.enable_prefix_caching=false", H100S)[0].endswith("enable_prefix_caching is false")
    with pytest.raises(ValueError, match=r"trainer\.routing_replay: vLLM's CPU build"):
        said("trainer.routing_replay=true", cpu_with_vllm)


def test_the_doctors_replica_takes_fp8_and_no_other_option(tmp_path):
    config = config_of("rollout.vllm.kv_cache_dtype=fp8 rollout.vllm.quantization=awq rollout.vllm.max_num_seqs=900")
    options = trial_plan(config, H100S, tmp_path).replica.vllm
    assert options == {"kv_cache_dtype": "fp8", "gpu_memory_utilization": 0.2, "max_num_seqs": 16}
    command = rollout_command(trial_plan(config_of("rollout.quantization=fp8"), H100S, tmp_path))
    assert json.loads(command[-1].removeprefix("--config-json="))["quantization"] == "fp8"
