"""The layout that a run chooses by itself, and what it is told if none fits, for real models' sizes."""

import dataclasses
import re
import shlex

import pytest
import yaml

from baton.types import GB
from baton_launcher.cli import jobs
from baton_launcher.config.overrides import parse_overrides, validated
from baton_launcher.config.run_config import RunConfig, load_config
from baton_launcher.machine.hardware import Machine
from baton_launcher.machine.survey import described_machines
from baton_launcher.planning.layout_report import describe_layout
from baton_launcher.planning.layouts import GpuLayout
from baton_launcher.planning.plan import plan
from baton_launcher.planning.workload import Workload
from tests.support import real_sizes
from tests.support.runs import write_config

[H100S] = described_machines(8, 80)
[SMALL_CARD] = described_machines(1, 24)
LONG = "batch.prompts=64 sampling.max_tokens=16000"
TINY = "batch.prompts=8 sampling.max_tokens=32"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sizes")
    return {name.partition("/")[2]: real_sizes.save_config(name, root) for name in real_sizes.SIZES}


@pytest.fixture
def planned(folders):
    def planned(overrides, machine=H100S, model="Qwen3-8B", **kind):
        settings = {"model": folders[model], "run_dir": "/no/run"} | parse_overrides(shlex.split(overrides))
        config = validated(RunConfig, settings)
        return plan(config, [machine], Workload.of(config, 1024, **kind))

    return planned


def gpus_of(made):
    return set().union(*made.placement.replicas, *made.placement.roles.values())


def verdict(made):
    return list(made.describe_memory())[-1]


def remedies_of(made):
    """Returns each remedy's settings, and those with which the error ends."""
    lines = []
    with pytest.raises(ValueError, match="this does not fit") as refusal:
        for line in made.describe_memory():
            lines.append(line)
    listed = "\n".join(lines).partition("what would fit:\n")[2]
    return re.findall(r"  (.*) \(", listed), str(refusal.value).partition("It would with ")[2]


@pytest.mark.parametrize("model", ["Qwen3-8B", "Qwen3.5-9B", "Qwen3-30B-A3B"])
async def test_a_dry_run_of_a_model_data_a_reward_and_long_responses_uses_all_of_8_h100s(
    model, folders, tmp_path, capsys
):
    path = write_config(tmp_path, folders[model], rows=64)
    given = {
        key: value for key, value in yaml.safe_load(path.read_text()).items() if key in ("model", "data", "reward")
    }
    path.write_text(yaml.safe_dump(given))
    await jobs.train(load_config(str(path), LONG.split()), dry_run=True, elsewhere=[H100S])
    said = capsys.readouterr().out
    assert "512 samples" in said
    assert re.search(r"layout: .*, chosen for 8 GPUs of 80 GB\n  a step takes about \d+ s by estimate", said)
    used = set()
    for first, last in re.findall(r"GPUs? (\d)(?:-(\d))?", re.search("placement: .*", said)[0]):
        used.update(range(int(first), int(last or first) + 1))
    assert used == set(range(8))
    assert said.endswith("it fits 8 GPUs of 80 GB\n")


def test_the_printed_layout_can_be_set_and_is_then_kept(planned):
    chosen = planned(LONG)
    printed = re.match("layout: (.*), chosen", next(describe_layout(chosen)))[1]
    kept = planned(f"{LONG} {printed}")
    assert kept.placement == chosen.placement
    assert next(describe_layout(kept)).endswith(", as set, on 8 GPUs of 80 GB")
    assert planned(f"{LONG} rollout.replicas=auto trainer.ranks=auto").placement == chosen.placement


def test_a_small_run_takes_few_gpus_and_says_why(planned):
    made = planned(TINY, model="Qwen3-0.6B")
    assert len(gpus_of(made)) <= 4
    assert re.fullmatch(r"  idle: GPUs \d-7, since more would not make a step faster", list(describe_layout(made))[1])


def test_a_set_layout_is_kept_with_its_idle_gpus_and_a_faster_one_named(planned):
    made = planned(f"{LONG} rollout.replicas=1 trainer.ranks=3")
    assert GpuLayout.of(made.config) == GpuLayout(1, 1, 3, colocate=False)
    _, idle, own, faster = describe_layout(made)
    assert idle == "  idle: GPUs 4-7"
    assert "a step takes about" in own
    assert len(gpus_of(planned(f"{LONG} {faster.partition(' with ')[2]}"))) == 8


@pytest.mark.parametrize(
    ("overrides", "for_replicas", "ranks", "colocate"),
    [
        ("rollout.replicas=5", 5, 3, False),
        ("rollout.replicas=2 rollout.tensor_parallel_size=2", 4, 4, False),
        ("trainer.ranks=4", 4, 4, False),
        ("trainer.ranks=4 colocate=true", 8, 4, True),
        ("trainer.ranks=8", 8, 8, True),
        ("rollout.replicas=3 trainer.context_parallel=2", 3, 4, False),
        ("rollout.replicas=3 models.judge.gpu=true", 3, 4, False),
        ("rollout.replicas=3 kl.coefficient=0.01 trainer.reference.ranks=1", 3, 4, False),
    ],
)
def test_with_one_number_set_the_other_fills_the_rest(planned, overrides, for_replicas, ranks, colocate):
    made = planned(f"{LONG} {overrides}")
    config = made.config
    assert config.rollout.replicas * config.rollout.gpus == for_replicas
    assert (config.trainer.ranks, config.colocate) == (ranks, colocate)
    assert verdict(made) == "it fits 8 GPUs of 80 GB"


@pytest.mark.parametrize("overrides", ["colocate=false", "update.transport=nccl"])
def test_gpus_are_not_shared_if_the_config_rules_it_out(planned, overrides):
    assert planned(f"{LONG} max_staleness=0").placement.shared
    assert not planned(f"{LONG} max_staleness=0 {overrides}").placement.shared


def test_a_small_host_rules_out_taking_turns(planned):
    made = planned(f"{LONG} max_staleness=0", dataclasses.replace(H100S, host_memory=200 * GB))
    assert not made.config.colocate
    assert verdict(made) == "it fits 8 GPUs of 80 GB"


def test_a_replica_is_as_wide_as_its_model_needs_and_its_engine_allows(planned):
    [machine] = described_machines(8, 48)
    wide = planned(f"{TINY} trainer.lora.rank=8", machine, "Qwen3-30B-A3B")
    assert wide.replica.tensor_parallel_size > 1
    assert verdict(wide) == "it fits 8 GPUs of 48 GB"
    assert planned(f"{LONG} rollout.engine=transformers").replica.tensor_parallel_size == 1
    assert planned(f"{LONG} rollout.tensor_parallel_size=1").replica.tensor_parallel_size == 1


def test_a_replica_is_no_wider_than_its_heads_divide(tmp_path):
    odd = real_sizes.save_config("Qwen/Qwen3-8B", tmp_path, num_key_value_heads=2, num_attention_heads=2, head_dim=512)
    config = validated(RunConfig, {"model": odd, "run_dir": "/no/run"} | parse_overrides(LONG.split()))
    assert plan(config, [H100S], Workload.of(config, 1024)).replica.tensor_parallel_size <= 2


def test_one_card_is_shared_by_a_small_model_and_taken_in_turns_by_a_larger_one(planned):
    assert not planned(TINY, SMALL_CARD, "Qwen3-0.6B").config.colocate
    assert planned(f"{TINY} trainer.lora.rank=32", SMALL_CARD, "Qwen3-4B").config.colocate


def test_supervised_training_gets_ranks_and_no_replicas(planned):
    made = planned("method=sft batch.prompts=2048")
    assert (made.placement.replicas, made.placement.roles) == ([], {"policy": range(8)})


@pytest.mark.parametrize(("visible", "idle"), [(None, "1,2,4,5,6,7"), ("7,6,5,4,3,2,1,0", "6,5,3,2,1,0")])
def test_gpus_that_other_programs_use_are_left_alone(planned, visible, idle):
    machine = dataclasses.replace(H100S, busy_gpus=(0, 3), visible=visible)
    made = planned(LONG, machine)
    assert (made.machines[0].visible, gpus_of(made)) == (idle, set(range(6)))
    assert "  other programs use GPUs 0, 3; the numbers below count only the rest" in describe_layout(made)
    assert planned(f"{LONG} rollout.replicas=4 trainer.ranks=4", machine).machines == (machine,)


def test_without_an_idle_gpu_a_run_is_told_how_to_start_all_the_same(planned):
    with pytest.raises(ValueError, match=r"other programs use 1 of the 1 visible GPUs.*set both rollout\.replicas"):
        planned(TINY, dataclasses.replace(SMALL_CARD, busy_gpus=(0,)), "Qwen3-0.6B")


@pytest.mark.parametrize(
    ("overrides", "machine", "kind"),
    [
        ("", Machine(cpus=8), {}),
        ("ray.address=auto", H100S, {}),
        ("coordinator=127.0.0.1:1", H100S, {}),
        ("", H100S, {"is_run": False}),
        ("", H100S, {"trainer": False}),
    ],
    ids=["no GPU", "a cluster", "a running fleet", "baton up", "baton eval"],
)
def test_elsewhere_unset_means_1(planned, overrides, machine, kind):
    made = planned(f"{LONG} trainer.ranks=auto {overrides}", machine, **kind)
    assert GpuLayout.of(made.config) == GpuLayout(1, 1, 1, colocate=False)
    with pytest.raises(ValueError, match="trainer: context_parallel is 2, which does not divide ranks, 1"):
        planned(f"trainer.context_parallel=2 {overrides}", machine, **kind)


def test_a_small_card_is_offered_lora_first_and_each_remedy_fits(planned):
    remedies, in_error = remedies_of(planned("", SMALL_CARD))
    lora, offload = remedies
    assert in_error == lora
    assert lora.startswith("trainer.lora.rank=32")
    assert offload.startswith("trainer.cpu_offload=true")
    for remedy in remedies:
        assert verdict(planned(remedy, SMALL_CARD)) == "it fits 1 GPU of 24 GB"


def test_offloading_is_not_offered_to_a_host_that_is_too_small(planned):
    [remedy], _ = remedies_of(planned("", dataclasses.replace(SMALL_CARD, host_memory=64 * GB)))
    assert remedy.startswith("trainer.lora.rank=32")


def test_a_model_that_nothing_makes_fit_gets_no_remedy(planned):
    with pytest.raises(ValueError, match="No setting helps enough"):
        planned("", SMALL_CARD, "Qwen3-30B-A3B").check_memory()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            f"{LONG} rollout.replicas=4 trainer.ranks=4 trainer.gradient_checkpointing=false",
            "trainer.gradient_checkpointing=auto",
        ),
        ("rollout.replicas=4 trainer.ranks=4 rollout.vllm.gpu_memory_utilization=0.3", "rollout.max_model_len=3072"),
        ("rollout.replicas=7 trainer.ranks=1", r"rollout.replicas=\d .*trainer.ranks=[2-8].*"),
        ("ray.address=auto", r"rollout.replicas=\d .*trainer.ranks=[2-8].*"),
    ],
)
def test_a_set_layout_is_changed_only_if_no_free_setting_is_enough(planned, overrides, expected):
    [remedy], _ = remedies_of(planned(overrides))
    assert re.fullmatch(expected, remedy)
    assert verdict(planned(f"{overrides} {remedy}")) == "it fits 8 GPUs of 80 GB"


def test_samples_too_long_for_one_gpu_are_offered_context_parallelism(planned):
    overrides = "sampling.max_tokens=250000 rollout.vllm.hf_overrides.max_position_embeddings=262144"
    [remedy], _ = remedies_of(planned(overrides))
    assert remedy.startswith("trainer.context_parallel=")
    assert verdict(planned(f"{overrides} {remedy}")) == "it fits 8 GPUs of 80 GB"
