"""What `rollout.quantization` changes in a run's settings, and where it is refused."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton_launcher.cli import jobs
from baton_launcher.config.overrides import parse_overrides, validated
from baton_launcher.config.run_config import RunConfig, load_config
from baton_launcher.machine.hardware import Machine
from baton_launcher.machine.survey import described_machines
from baton_launcher.planning.plan import plan
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines import choose_engine, why_fp8_cannot_run
from baton_rollout.served_model import ServedModel
from baton_trainer.run.resumed_defaults import keep_saved_defaults
from tests.support import models
from tests.support.runs import write_config

FP8 = "rollout.quantization=fp8"
[H100S] = described_machines(8, 80)


def config_of(*overrides):
    return validated(RunConfig, {"model": "/no/such/model", "run_dir": "/no/run"} | parse_overrides(overrides))


@pytest.mark.parametrize(
    ("overrides", "anchor", "max_gap"),
    [
        ([], "rollout", 0.3),
        ([FP8], "trainer", 0.6),
        (["rollout.vllm.quantization=fp8_per_tensor"], "trainer", 0.6),
        ([FP8, "loss.function=cispo"], "trainer", 0.6),
        ([FP8, "batch.anchor=rollout", "batch.max_logprob_gap=0.3"], "rollout", 0.3),
    ],
)
def test_the_correction_is_on_unless_the_user_has_chosen(overrides, anchor, max_gap):
    config = config_of(*overrides)
    config.load_parts()
    assert (config.batch.anchor, config.batch.max_logprob_gap) == (anchor, max_gap)


def test_it_is_on_for_a_loss_of_your_own_and_in_a_run_that_resumes_with_fp8(tmp_path):
    (tmp_path / "own.py").write_text("def loss(batch):\n    return -batch.log_probs * batch.advantages\n")
    own = config_of(FP8, f"loss.function={tmp_path}/own.py:loss")
    own.load_parts()
    resumed = config_of(FP8, "loss.function=gspo", "loss.clip_low=0.2", "loss.clip_high=0.2")
    keep_saved_defaults(resumed, {"loss": {"function": "gspo"}, "batch": {"anchor": "rollout"}})
    assert own.batch.anchor == resumed.batch.anchor == "trainer"


@pytest.mark.slow
async def test_the_plan_says_so(llama, tmp_path, capsys):
    config = load_config(str(write_config(tmp_path, llama, rollout={"quantization": "fp8"})), [])
    await jobs.train(config, dry_run=True, elsewhere=[H100S])
    line = "rollouts: quantized to fp8; tokens get importance weights of at most 2 (batch.anchor: trainer)"
    assert line in capsys.readouterr().out


def test_a_cluster_may_have_a_head_without_gpus():
    head = Machine(name="head", why_no_vllm="this vLLM is built for CUDA, and no GPU is visible")
    assert plan(config_of(FP8, "ray.address=auto"), [head, H100S]).engine == "vllm"


def test_a_plan_is_refused_where_fp8_cannot_run():
    a100 = SimpleNamespace(name="NVIDIA A100", major=8, minor=0)
    a100s = dataclasses.replace(H100S, why_no_fp8=why_fp8_cannot_run([a100]))
    for overrides, machine, cause in [
        ([], a100s, "the NVIDIA A100 has no FP8"),
        ([], Machine(why_no_vllm="vLLM is not installed"), "vLLM is not installed"),
        (["rollout.engine=transformers"], H100S, "engine is transformers"),
    ]:
        with pytest.raises(ValueError, match=rf"rollout\.quantization: fp8 needs vLLM on a GPU, and {cause}"):
            plan(config_of(FP8, *overrides), [machine])


@pytest.mark.vllm
@pytest.mark.skipif(why_fp8_cannot_run([]) is None, reason="Only vLLM's CPU build is refused.")
def test_a_replica_on_the_cpu_build_refuses_it():
    with pytest.raises(ValueError, match=r"rollout\.quantization: .* this vLLM is built for a CPU"):
        choose_engine(ReplicaConfig(quantization="fp8"))


@pytest.mark.parametrize("other", ["rollout.dtype=float32", "rollout.vllm.quantization=mxfp8"])
def test_settings_that_contradict_it_are_refused(other):
    with pytest.raises(ValueError, match=r"rollout: quantization.*leave"):
        config_of(FP8, other)


def test_a_model_that_is_quantized_already_is_refused(tmp_path):
    path = Path(models.save_tiny("llama", tmp_path), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    with pytest.raises(ValueError, match=r"rollout\.quantization: model .* is quantized already"):
        ServedModel.read(str(tmp_path), ReplicaConfig(quantization="fp8"))
