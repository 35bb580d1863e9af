"""A new run adapts a mixture's experts wherever its engine can apply that, and a resumed run keeps its layers."""

import dataclasses
import json
import shlex

import pytest

from baton_launcher.cli import jobs
from baton_launcher.config.overrides import parse_overrides, validated
from baton_launcher.config.run_config import RunConfig, load_config
from baton_launcher.machine.hardware import Machine
from baton_launcher.machine.survey import described_machines
from baton_launcher.planning.plan import plan
from baton_launcher.planning.preview import describe_trained_weights
from baton_launcher.planning.workload import Workload
from baton_trainer.run.checkpoints import RunCheckpoints
from tests.support import models, real_sizes
from tests.support.adapters import with_adapted_experts
from tests.support.in_process import Job
from tests.support.runs import write_config

GPUS = described_machines(2, 80)
CPU_WITH_VLLM = [Machine(cpus=8)]
LAPTOP = [dataclasses.replace(CPU_WITH_VLLM[0], why_no_vllm="vLLM is not installed")]
ATTENTION = "q_proj, k_proj, v_proj, o_proj"


def planned(model, machines, overrides="", rank=4):
    settings = {"model": model, "run_dir": "/no/run"} | parse_overrides(
        [f"trainer.lora.rank={rank}", *overrides.split()]
    )
    config = validated(RunConfig, settings)
    return plan(config, machines, Workload.of(config, 1024))


@pytest.mark.parametrize(
    ("machines", "overrides"),
    [(GPUS, ""), (LAPTOP, ""), ([], ""), (CPU_WITH_VLLM, "method=sft"), (CPU_WITH_VLLM, "rollout.engine=transformers")],
)
def test_experts_are_adapted_by_default(qwen3_moe, machines, overrides):
    made = planned(qwen3_moe, machines, overrides)
    assert f"LoRA weights on {ATTENTION}, experts; frozen" in describe_trained_weights(made)
    assert made.replica.lora_experts


@pytest.mark.parametrize(
    ("machines", "overrides", "cause"),
    [
        (CPU_WITH_VLLM, "", ", because vLLM cannot adapt experts on a CPU"),
        (GPUS, "rollout.vllm.moe_backend=deep_gemm", "with rollout.vllm.moe_backend: deep_gemm"),
        (GPUS, "rollout.lora_experts=false", ", because rollout.lora_experts is false"),
        (GPUS, "rollout.lora_rank=0", "a rank of only 0 (rollout.lora_rank)"),
        (GPUS, "trainer.lora.targets=[q_proj,k_proj,v_proj,o_proj]", "which LoRA does not adapt"),
    ],
)
def test_the_plan_says_why_they_are_not(qwen3_moe, machines, overrides, cause):
    made = planned(qwen3_moe, machines, overrides)
    line = describe_trained_weights(made)
    assert f"LoRA weights on {ATTENTION}; frozen" in line
    assert line.endswith(cause)
    assert made.config.backend_spec().trainer.lora.targets == ATTENTION.split(", ")
    assert not made.replica.lora_experts


@pytest.mark.parametrize(("matrices", "layers"), [(["down_proj"], "q_proj, experts"), ([], "q_proj")])
def test_an_adapter_that_is_trained_further_keeps_its_layers(qwen3_moe, tmp_path, matrices, layers):
    with_adapted_experts(models.load(qwen3_moe), 0, matrices).save_pretrained(tmp_path)
    for machines in (GPUS, CPU_WITH_VLLM):
        made = planned(str(tmp_path), machines, rank=3)
        assert sorted(made.config.trainer.lora.targets) == sorted(layers.split(", "))
        assert made.replica.lora_experts == bool(matrices)


async def test_a_resumed_run_keeps_its_checkpoints_layers(qwen3_moe, tmp_path, capsys):
    settings = {"method": "sft", "steps": 1, "data": {"train": "train.jsonl", "response_key": "answer"}}
    path = write_config(tmp_path, qwen3_moe, **settings)
    job = await Job(None, path, "trainer.lora.rank=2", "trainer.lora.targets=v_proj").run()
    index = RunCheckpoints(job.run_dir).folder(1) / "checkpoint.json"
    assert json.loads(index.read_text())["lora_targets"] == ["v_proj"]
    await jobs.train(load_config(str(path), ["trainer.lora.rank=2", f"run_dir={job.run_dir}"]), dry_run=True)
    assert "LoRA weights on v_proj; frozen" in capsys.readouterr().out


def test_the_estimate_counts_the_adapter_and_a_shortage_offers_to_leave_the_experts_out(tmp_path):
    model = real_sizes.save_config("Qwen/Qwen3-30B-A3B", tmp_path)
    apart = "rollout.max_model_len=2048 rollout.replicas=1 trainer.ranks=1"
    made = planned(model, GPUS, apart, rank=32)
    assert describe_trained_weights(made).startswith("trained: 1.29 billion LoRA weights")
    without = planned(model, GPUS, f"{apart} rollout.lora_experts=false", rank=32)
    assert describe_trained_weights(without).startswith("trained: 26,738,688 LoRA weights")
    assert list(without.describe_memory())[-1] == "it fits 2 GPUs of 80 GB"
    with pytest.raises(ValueError, match=r"GPU 1 needs 8\d\.\d GB for the policy"):
        list(made.describe_memory())

    small_card = described_machines(1, 68)
    settings = "colocate=true trainer.cpu_offload=true rollout.max_model_len=2048"
    settings += " rollout.vllm.gpu_memory_utilization=0.9"
    with pytest.raises(ValueError, match=r"a replica needs .* It would with 'trainer\.lora\.targets=") as refusal:
        list(planned(model, small_card, settings, rank=32).describe_memory())
    [change] = shlex.split(str(refusal.value).partition("It would with ")[2])
    assert parse_overrides([change]) == {"trainer": {"lora": {"targets": ATTENTION.split(", ")}}}
