"""A load replaces every parameter of the engine, or its commit fails."""

import re
import signal
import subprocess
import sys

import pytest

from baton import BatonError, WeightPublisher
from tests.support import families, models
from tests.support.checks import assert_serves
from tests.support.phases import Phases
from tests.support.services import Fleet

LAYER = "model.layers.1"


@pytest.mark.parametrize(
    ("family", "engine", "skipped", "named"),
    [
        ("llama", "transformers", f"{LAYER}.self_attn.k_proj.weight", f"{LAYER}.self_attn.k_proj.weight"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("gpt_oss", "vllm", f"{LAYER}.self_attn.sinks", f"{LAYER}.attn.sinks"),
                ("llama", "vllm", f"{LAYER}.self_attn.k_proj.weight", f"{LAYER}.self_attn.qkv_proj.weight"),
                ("qwen3_moe", "vllm", f"{LAYER}.mlp.experts.2.up_proj.weight", f"{LAYER}.mlp.experts"),
                ("qwen3_moe", "transformers", f"{LAYER}.mlp.gate.weight", f"{LAYER}.mlp.gate.weight"),
            ]
        ),
    ],
)
@pytest.mark.slow
@pytest.mark.vllm
def test_a_loader_that_skips_one_tensor_fails_the_commit(family, engine, skipped, named, tmp_path):
    base = families.load(folder := families.FAMILIES[family](tmp_path / "model"))
    with (
        Phases() as phases,
        Fleet(tmp_path, folder, engine, phases.env | {"PHASES_SKIPPED_TENSOR": skipped}).with_replicas(1) as fleet,
        WeightPublisher(fleet.address) as publisher,
    ):
        version = publisher.update_weights(first := models.perturbed(base, 1)).version
        phases.once("skip", lambda _: "fail")
        with pytest.raises(
            BatonError, match=rf"cannot update model .*\({family}\): it did not load {named}"
        ) as refusal:
            publisher.update_weights(models.perturbed(base, 2))
        assert not refusal.value.retryable
        fleet.wait_serving(replica := fleet.replicas["r0"], version=version)
        assert_serves(replica, version, first)


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.long])])
def test_a_model_whose_reload_gives_other_values_is_refused_at_the_start(engine, llama, tmp_path):
    """Two tensors of one shape change places, so every count of loaded elements is right."""
    env = Phases.hooks_env() | {"PHASES_SWAPS_OWN_WEIGHTS": "1"}
    with Fleet(tmp_path, llama, engine, env) as fleet:
        refused = fleet.add_replica()
        assert refused.popen.wait(120) != 0
        assert re.search(r"cannot update model .*\(llama\): it did not load .*check_reload", refused.log)
        if engine == "transformers":
            fleet.wait_serving(fleet.add_replica("--no-check-reload"))


def test_a_write_to_a_mapping_that_forbids_it_ends_the_writer_and_changes_nothing(tmp_path):
    (tmp_path / "slot").write_bytes(b"weights")
    code = "from baton.weights.snapshot.mappings import Mappings; Mappings(False, read_only=True).of('slot')[0] = 0"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, timeout=120).returncode == -signal.SIGSEGV
    assert (tmp_path / "slot").read_bytes() == b"weights"
