"""Training runs on real replicas, some of which do not compute the trainer's function."""

import pytest
import transformers

from baton import BatonError
from baton_trainer.run.updates import Colocation
from tests.support import engines, models, parity
from tests.support.adapted_engines import DTYPE, ON_CUDA, TOLERANCE
from tests.support.in_process import Job, before_call
from tests.support.phases import Phases
from tests.support.runs import write_config
from tests.support.services import Fleet

pytestmark = pytest.mark.slow
PATIENT = {"BATON_HEARTBEAT_SECONDS": "30"}
# With an entropy bonus no sample is skipped, so a row's gaps cover every token of its batch.
EVERY_SAMPLE = ["loss.entropy_bonus=1e-4", "data.validation=null"]
MLA_LORA = [
    "trainer.lora.rank=8",
    "trainer.lora.targets=[kv_b_proj, o_proj]",
    "optimizer.learning_rate=1e-2",
    "max_staleness=0",
    "steps=3",
    "data.validation=null",
]


@pytest.fixture(scope="module")
def switch(tmp_path_factory):
    """While this file exists, replica r1 spoils the weights that it loads."""
    return tmp_path_factory.mktemp("switch") / "on"


@pytest.fixture(scope="module")
def three(llama, switch, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), llama, env=PATIENT) as fleet:
        for env in ({}, Phases.hooks_env() | {"PHASES_SPOILS_WHILE": str(switch)}, {}):
            fleet.add_replica(env=env)
        fleet.wait_serving(*fleet.replicas.values())
        yield fleet


def steps_with(job, replica):
    return [row["step"] for row in job.rows() if f"logprob_gap/replicas/{replica}" in row]


@pytest.mark.parametrize(
    "mode",
    [pytest.param("in turn", marks=pytest.mark.long), "overlapping", pytest.param("colocated", marks=pytest.mark.long)],
)
async def test_a_spoiled_replica_is_named_and_left_out_until_it_agrees(three, llama, switch, tmp_path, mode):
    """The weights of steps 2 to 5 are spoiled as r1 loads them."""

    async def spoil(_):
        switch.touch()

    async def mend(_):
        switch.unlink()

    def hook(backend):
        before_call("optim_step", 2, spoil)(backend)
        before_call("optim_step", 6, mend)(backend)

    staleness = int(mode == "overlapping")
    config = write_config(tmp_path, llama, rows=200, steps=11, max_staleness=staleness)
    job = Job(three, config, *EVERY_SAMPLE, "optimizer.learning_rate=1e-5", hook=hook)
    if mode == "colocated":
        job.colocation = Colocation(three.address)
    try:
        await job.run()
    finally:
        if job.colocation:
            await job.colocation.to_replicas(job.backend.count_optimizer_steps)
    rows = job.rows()
    assert len(rows) == 11
    assert job.log.count("departs from the others") == job.log.count("replica r1 departs") == 1
    assert min(row["step"] for row in rows if row["replicas/quarantined"]) <= 3 + staleness
    assert not {4, 5, 6} & set(steps_with(job, "r1"))
    assert max(row["logprob_gap/mean"] for row in rows) < (0.01 if staleness else parity.TOLERANCE)
    assert [row["groups/trained"] for row in rows] == [4] * 11
    assert "replica r1 agrees with the trainer" in job.log
    assert steps_with(job, "r1")[-1] > 6
    assert "restarting the engine: on the weights of step" in three.replicas["r1"].log


async def test_the_gap_is_split_into_rounding_and_staleness(three, llama, tmp_path):
    job = await Job(three, write_config(tmp_path, llama, steps=4, max_staleness=1), *EVERY_SAMPLE).run()
    first, *later = job.rows()
    assert "logprob_gap/stale" not in first
    assert first["logprob_gap/fresh"] == pytest.approx(first["logprob_gap/mean"], abs=1e-7)
    assert max(row["logprob_gap/numerical"] for row in job.rows()) < 1e-4
    assert min(row["logprob_gap/stale"] for row in later) > 0.01
    for row in later:
        by_replica = [value for name, value in row.items() if name.startswith("logprob_gap/replicas/")]
        assert min(by_replica) - 1e-6 <= row["logprob_gap/mean"] <= max(by_replica) + 1e-6


async def test_a_gross_gap_at_the_start_stops_the_run(llama, tmp_path):
    env = PATIENT | Phases.hooks_env() | {"PHASES_SPOILS_WHILE": str(tmp_path)}
    with Fleet(tmp_path, llama, env=env).with_replicas(1) as fleet:
        job = Job(fleet, write_config(tmp_path, llama), "batch.max_logprob_gap=0.3")
        with pytest.raises(BatonError, match=r"no replica computes the trainer's function \(r0\).*step 0"):
            await job.run()
    assert job.rows() == job.rows("validation") == []


@pytest.mark.long
@pytest.mark.parametrize("engine", engines.ENGINES)
async def test_a_healthy_run_in_bfloat16_raises_no_alarm(engine, tmp_path):
    model = models.save_tiny("qwen3_moe", tmp_path / "model")
    with Fleet(tmp_path, model, engine, PATIENT).with_replicas(2, "--dtype=bfloat16") as fleet:
        config = write_config(tmp_path, model, rows=400, steps=50)
        job = await Job(fleet, config, "trainer.dtype=bfloat16", "data.validation=null").run()
    rows = job.rows()
    gaps = [row["logprob_gap/numerical"] for row in rows]
    share = max(row["logprob_gap/numerical"] / row["logprob_gap/numerical_limit"] for row in rows)
    print(f"{engine}: gaps of {min(gaps):.4f} to {max(gaps):.4f}, at most {share:.0%} of the limit")
    assert len(rows) == 50
    assert len(set(gaps)) > 25
    assert share < 0.5
    assert "departs" not in job.log


@pytest.fixture(scope="module")
def mla(tmp_path_factory):
    """vLLM's CPU kernel for DeepSeek's attention takes only the real model's head sizes."""
    sizes = models.SIZES | {"num_key_value_heads": 4, "initializer_range": 0.05, "max_position_embeddings": 256}
    del sizes["head_dim"]
    sizes |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    sizes |= {"moe_intermediate_size": 32, "first_k_dense_replace": 2, "q_lora_rank": 32}
    transformers.set_seed(0)
    folder = tmp_path_factory.mktemp("mla")
    config = transformers.AutoConfig.for_model("deepseek_v3", **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    models.tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.vllm
async def test_lora_on_a_layer_that_vllm_absorbs_is_served_with_parity(mla, tmp_path, caplog):
    with Fleet(tmp_path, mla, "vllm", PATIENT).with_replicas(1, "--lora-rank=8", f"--dtype={DTYPE}") as fleet:
        job = await Job(fleet, write_config(tmp_path, mla), *MLA_LORA, f"update.lossy_merge={ON_CUDA}").run()
    first, *later = (row["logprob_gap/mean"] for row in job.rows())
    assert max(later) < max(3 * first, TOLERANCE)
    assert "vLLM cannot adapt model.layers.0.self_attn.kv_b_proj" in caplog.text


@pytest.mark.long
@pytest.mark.vllm
async def test_the_comparison_alone_stops_a_run_whose_adapter_vllm_leaves_out(mla, tmp_path):
    env = PATIENT | Phases.hooks_env() | {"PHASES_ADAPTS_ABSORBED_LAYERS": "1"}
    with Fleet(tmp_path, mla, "vllm", env).with_replicas(1, "--lora-rank=8", f"--dtype={DTYPE}") as fleet:
        for _ in ("the run", "its resumption"):
            job = Job(fleet, write_config(tmp_path, mla), *MLA_LORA, "trainer.lora.targets=[kv_b_proj]")
            with pytest.raises(BatonError, match=r"leaves out a part of the LoRA adapter.*lora\.targets") as stop:
                await job.run()
            print(stop.value)
            assert len(job.rows()) == 1
    assert not (job.run_dir / "model").exists()
