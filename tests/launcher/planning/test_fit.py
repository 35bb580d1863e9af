"""Whether a run fits its GPUs, for real models' sizes."""

import dataclasses
import re
import shlex

import pytest
import torch
import transformers

from baton.types import GB
from baton_launcher.config.run_config import load_config
from baton_launcher.machine.survey import described_machines
from baton_launcher.planning.fit import Fit, Hardware
from baton_launcher.planning.plan import plan
from baton_launcher.planning.workload import Workload
from baton_rollout.config import ReplicaConfig
from baton_rollout.memory import ReplicaMemory, ServedSizes
from baton_trainer import train
from tests.support import families, published, real_sizes
from tests.support.forks import WITH_TORCH
from tests.support.runs import Launch, write_config
from tests.support.services import ROOT

PROMPT = 1024
RECIPES = {
    path.stem: match.groups()
    for path in sorted((ROOT / "examples").glob("*.yaml"))
    if (match := re.search(rf"# baton train {path.stem} --dry-run --gpus (\d+) --gpu-memory (\d+)\n", path.read_text()))
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("sizes")
    return {name: real_sizes.save_config(name, root) for name in real_sizes.SIZES}


@pytest.fixture
def planned(folders):
    def planned(name, gpus, gigabytes, *overrides):
        folder = folders[load_config(name, overrides).model]
        config = load_config(name, [*overrides, f"model={folder}"])
        work = Workload.of(config, config.data.max_prompt_tokens or PROMPT, trainer=True)
        return plan(config, described_machines(int(gpus), float(gigabytes), bool(config.ray.address)), work)

    return planned


@pytest.fixture
def case(planned):
    def case(*arguments):
        made = planned(*arguments)
        return made.config, made.work, made.hardware

    return case


def test_there_is_a_recipe_for_each_kind_of_machine():
    assert set(RECIPES.values()) == {("1", "24"), ("8", "80"), ("16", "80")}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_fits_by_its_own_dry_run_with_room_to_spare(planned, name):
    gpus, gigabytes = RECIPES[name]
    made = planned(name, gpus, 0.95 * float(gigabytes))
    *lines, verdict = made.describe_memory()
    assert verdict.startswith(f"it fits {gpus} GPU")
    assert int(re.search(r"holds (\d+) responses of full length", "\n".join(lines))[1]) >= made.config.batch.group_size


EIGHT_B = ["model=Qwen/Qwen3-8B", "rollout.max_model_len=4096", "rollout.replicas=1", "trainer.ranks=1"]
NEVER = "trainer.gradient_checkpointing=false"
LONG = ["sampling.max_tokens=16000", "rollout.max_model_len=17024"]


def test_a_budget_below_one_samples_length_saves_nothing(case):
    def policy(budget):
        lines = Fit(*case("serve", 8, 80, *EIGHT_B, *LONG, f"trainer.micro_batch_tokens={budget}")).describe()
        return next(line for line in lines if "policy" in line)

    assert policy(1024) == policy(8192) != policy(32768)


def test_more_memory_means_fewer_recomputed_layers(case):
    def recomputed(gigabytes, *overrides):
        lines = Fit(*case("serve", 8, gigabytes, *EIGHT_B, *LONG, "trainer.ranks=4", *overrides)).describe()
        return [int(count) for count in re.findall(r"recomputes about (\d+) of 36 layers", "\n".join(lines))]

    [small], [medium], [large] = recomputed(48), recomputed(80), recomputed(192)
    assert 36 == small > medium > large == 0
    assert recomputed(80, NEVER) == []


@pytest.mark.parametrize(("kind", "cause"), [("gemma2", "its attention caps"), ("bloom", "attention code of its own")])
def test_context_parallelism_is_refused_before_the_start_for_a_model_that_cannot_be_packed(kind, cause, tmp_path):
    path = write_config(tmp_path, families.save_odd(kind, tmp_path / kind), trainer={"context_parallel": 2})
    config = load_config(str(path), [])
    with pytest.raises(ValueError, match=f"trainer.context_parallel: .*{cause}"):
        train.check(config, config.backend_spec())
    config = load_config(str(path), [f"model={families.FAMILIES['qwen3_5'](tmp_path / 'hybrid')}"])
    train.check(config, config.backend_spec())


def test_a_conversation_is_planned_at_the_length_of_the_context(case):
    config, work, _ = case("serve", 8, 80, *EIGHT_B, "environment.function=tools")
    assert work.samples(config).response == 4096 - PROMPT


def test_a_start_stops_only_for_a_shortage_that_is_certain(planned, caplog):
    planned("serve", 8, 80, *EIGHT_B, *LONG, NEVER, "trainer.ranks=4").check_memory()
    assert re.search("with samples of full length, this does not fit 8 GPUs of 80 GB.*It would with", caplog.text)
    with pytest.raises(ValueError, match=r"GPU 1 needs 1\d\d\.\d GB for the policy\. It would with rollout\.replicas="):
        planned("serve", 8, 80, *EIGHT_B).check_memory()


def test_a_small_host_is_named(case):
    config, work, _ = case("one_gpu_full", 1, 24)
    assert not Fit(config, work, Hardware([1], 24 * GB, host_memory=62 * GB)).shortages
    [shortage] = Fit(config, work, Hardware([1], 24 * GB, host_memory=32 * GB)).shortages
    assert re.fullmatch(r"a host needs \d+\.\d GB of memory, and has 32\.0 GB", shortage.finding)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3", "gemma4", "gemma4_moe"])
def test_the_kv_cache_is_as_large_as_the_one_that_transformers_fills(family, tmp_path):
    (families.FAMILIES | published.PUBLISHED)[family](tmp_path)
    model = families.load(tmp_path)
    layers = model(torch.ones(1, 100, dtype=torch.long), use_cache=True).past_key_values.layers
    estimate = ReplicaMemory.of(ServedSizes.of(model.config), ReplicaConfig(dtype="float32")).cache_for(100)
    # transformers keeps one token less than the window.
    assert estimate == pytest.approx(sum(layer.keys.nbytes + layer.values.nbytes for layer in layers), rel=0.07)


def memory_of(folder, **settings):
    return ReplicaMemory.of(ServedSizes.of(transformers.AutoConfig.from_pretrained(folder)), ReplicaConfig(**settings))


def test_a_hybrids_state_is_as_large_as_the_one_that_transformers_fills(tmp_path):
    families.FAMILIES["qwen3_5"](tmp_path)
    model = families.load(tmp_path)
    layer = model(torch.ones(1, 9, dtype=torch.long), use_cache=True).past_key_values.layers[0]
    sizes = ServedSizes.of(model.config)
    assert (sizes.recurrent_layers, sizes.recurrent_state) == (1, layer.recurrent_states[0].numel())
    # vLLM keeps one token less than the kernel's width.
    assert sizes.convolution_state == layer.conv_states[0][..., 1:].numel()


def test_a_hybrids_cache_is_counted_in_vllms_blocks(folders):
    memory = memory_of(folders["Qwen/Qwen3.5-9B"])
    # A layer's state has 2,146,304 bytes and a token 4,096. Its 24 recurrent layers are three groups of eight.
    block = 528 * 4096 * 8
    assert (memory.states_for(1024), memory.cache_for(529)) == (1024 * block, (2 * 3 + 2) * block)


@pytest.mark.parametrize("asked", [[], ["rollout.vllm.max_num_seqs=1024"]])
def test_a_hybrid_with_fewer_blocks_than_its_batch_fits_with_the_batch_that_the_engine_takes(case, asked):
    hybrid = ["model=Qwen/Qwen3.5-9B", "rollout.max_model_len=4096", "trainer.ranks=7", "rollout.replicas=1"]
    hybrid += ["rollout.vllm.gpu_memory_utilization=0.33", "sampling.max_tokens=16", "data.max_prompt_tokens=16"]

    def described(*overrides):
        fit = Fit(*case("serve", 8, 80, *hybrid, *asked, *overrides))
        assert not fit.shortages
        return "\n".join(fit.describe())

    # The first start leaves 0.65 GB, which is 39 blocks. The second needs 7 GB less for logits, and would hold 70.
    assert "holds 35 responses of full length at once\n    its recurrent states leave room for a batch" in described()
    assert "starts twice" not in described("rollout.vllm.enforce_eager=true")
    [shortage] = Fit(*case("serve", 8, 80, *hybrid, *asked, "rollout.vllm.gpu_memory_utilization=0.32")).shortages
    assert "to hold a context of 4096 tokens" in shortage.finding


def test_an_update_needs_room_for_a_layer_outside_vllms_share(case):
    small = [*EIGHT_B, "trainer.ranks=7", "trainer.lora.rank=8"]
    assert not Fit(*case("serve", 8, 24, *small)).shortages
    [shortage] = Fit(*case("serve", 8, 24, *small, "rollout.vllm.gpu_memory_utilization=0.97")).shortages
    assert (shortage.finding, shortage.is_certain) == ("GPU 0 needs 24.4 GB for a replica", False)


def test_a_sleeping_replicas_copy_is_rounded_up_as_torch_locks_it(folders):
    memory = memory_of(folders["Qwen/Qwen3-30B-A3B"])
    assert memory.asleep / memory.weights == pytest.approx(4 / 3, rel=0.01)  # A layer's experts take 768 and 384 MB.


@pytest.mark.parametrize(
    ("name", "gigabytes", "batch"),
    [("NVIDIA H100 80GB HBM3", 79.2, 1024), ("NVIDIA A100-SXM4-80GB", 79.2, 256), ("NVIDIA L40S", 44.4, 256)],
)
def test_the_batch_is_vllms_for_the_card(case, name, gigabytes, batch):
    config, work, _ = case(
        "serve",
        8,
        80,
        "model=Qwen/Qwen3-0.6B",
        "rollout.replicas=1",
        "sampling.max_tokens=16",
        "data.max_prompt_tokens=16",
    )
    [machine] = described_machines(8, gigabytes)
    lines = plan(config, [dataclasses.replace(machine, gpu_name=name)], work).describe_memory()
    assert f"  a replica holds {batch} responses of full length at once" in lines


def test_fp8_halves_the_decoders_matrices_and_no_embedding(folders):
    whole = memory_of(folders["Qwen/Qwen3-8B"]).weights
    embeddings = 2 * 151_936 * 4096 * 2
    quantized = memory_of(folders["Qwen/Qwen3-8B"], quantization="fp8").weights
    assert quantized == pytest.approx(embeddings + (whole - embeddings) / 2, rel=1e-3)


@pytest.mark.slow
def test_a_dry_run_for_another_machine_needs_no_weights_and_its_advice_can_be_pasted(folders, tmp_path):
    config = write_config(tmp_path, folders["Qwen/Qwen3-8B"], trainer={"ranks": 1}, rollout={}, run_dir="/nowhere/run")
    machine = ["--dry-run", "--gpus=8", "--gpu-memory=80"]
    with Launch("train", config, *machine, env=WITH_TORCH) as run:
        advice = run.finish(1).log.strip().rpartition("It would with ")[2]
    with Launch("train", config, *machine, *shlex.split(advice), env=WITH_TORCH) as run:
        assert run.finish().log.endswith("it fits 8 GPUs of 80 GB\n")
