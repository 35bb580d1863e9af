"""What a replica gives up when vLLM refuses to start, what it must not give up, and what a start prepares."""

import json
from unittest import mock

import pytest

from baton import BatonError
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines.vllm_start import Attempt, StartHistory
from baton_rollout.served_model import ServedModel
from tests.support import families, models, parity, vision
from tests.support.lone_replica import lone_replica

pytestmark = [pytest.mark.card, pytest.mark.vllm]
PROMPT = [0, *range(50, 58)]


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """Returns what the workers have noted so far."""
    path = tmp_path / "notes"
    path.touch()
    monkeypatch.setenv("WORKER_NOTES", str(path))
    return lambda: [json.loads(line) for line in path.read_text().splitlines()]


def replica_with(worker, folder, vllm=None, **settings):
    options = {"worker_cls": f"tests.card.workers.{worker}", **(vllm or {})}
    return lone_replica(folder, ReplicaConfig(**{"engine": "vllm", "dtype": "float32", "vllm": options} | settings))


@pytest.mark.parametrize(
    ("worker", "cause", "workers"),
    [
        ("ShortOfMemory", "CUDA out of memory", 1),
        pytest.param("ShortOfMemory", "CUDA out of memory", 2, marks=pytest.mark.long),
        pytest.param("FailsOnce", "a shard could not be read", 1, marks=pytest.mark.long),
    ],
)
async def test_another_error_turns_off_neither_lora_nor_routes(qwen3_moe, notes, worker, cause, workers):
    with pytest.raises(BatonError, match=f"vLLM could not start: .*{cause}"):
        async with replica_with(worker, qwen3_moe, dtype="float16", lora_rank=8, tensor_parallel_size=workers):
            pass
    assert 1 <= len(notes()) <= workers


@pytest.mark.long
async def test_a_router_whose_routes_cannot_be_recorded_costs_only_the_routes(qwen3_moe, caplog):
    async with replica_with("UnknownRouter", qwen3_moe, dtype="float16", lora_rank=8) as lone:
        assert vision.text_gap(await lone.generate(PROMPT, max_tokens=2, seed=0), models.load(qwen3_moe)) < 0.02
        assert lone.engine.why_adapter_is_refused(dict.fromkeys(lone.served.expert_matrices, 8)) is None
    assert "vLLM records no routes for this model, and is started without: Routed-experts capture" in caplog.text


@pytest.mark.long
async def test_a_hybrids_batch_is_cut_to_the_states_that_fit(tmp_path, notes, caplog):
    async with replica_with("ChecksAsForGraphs", families.FAMILIES["qwen3_5"](tmp_path / "model")) as lone:
        first_blocks, blocks = notes()
        assert first_blocks < 1024
        assert 0.8 * blocks < lone.engine.batch_size <= blocks
        assert f"rollout.vllm.max_num_seqs={lone.engine.batch_size} " in caplog.text


@pytest.mark.long
async def test_an_engine_restarts_beside_a_trainer_with_the_cache_that_it_had(qwen3, notes):
    async with replica_with("BesideATrainer", qwen3) as lone:
        await lone.kill_vllm_and_wait_for_the_next()
        parity.assert_parity(await lone.generate(PROMPT, max_tokens=2), {0: models.load(qwen3)})
    first_blocks, blocks = notes()
    assert blocks == first_blocks


async def test_no_request_is_the_first_to_use_a_kernel_of_top_k_or_top_p(qwen3, notes):
    async with replica_with("NotesTopP", qwen3) as lone:
        warmed = notes()
        for limits in ({"top_k": 5}, {"top_p": 0.5}, {"top_k": 5, "top_p": 0.5}):
            await lone.generate(PROMPT, max_tokens=1, **limits)
        used = notes()[len(warmed) :]
    assert len(used) >= 3
    assert all(use in warmed for use in used)


@pytest.mark.long
async def test_lora_in_float32_is_left_out_and_the_key_is_named(qwen3, caplog):
    async with lone_replica(qwen3, ReplicaConfig(engine="vllm", dtype="float32", lora_rank=8)) as lone:
        assert "rollout.dtype" in lone.engine.why_adapter_is_refused(dict.fromkeys(lone.served.linear_layers, 8))
    assert "is tried without" not in caplog.text


@pytest.mark.parametrize(
    ("options", "largest_graph"), [({}, 1024), ({"max_num_seqs": 900}, 900), ({"max_cudagraph_capture_size": 64}, 64)]
)
def test_the_largest_batch_has_a_cuda_graph_unless_the_user_chose_the_sizes(qwen3, options, largest_graph):
    from baton_rollout.engines import vllm_options
    from tests.support.simulated_card.platform import SimulatedPlatform

    settings = ReplicaConfig(engine="vllm", dtype="bfloat16", vllm=options)
    plain = Attempt(lora_rank=0, adapts_experts=False, records_routes=False, needs_lora=False)
    arguments = vllm_options.engine_options(ServedModel.read(qwen3, settings), settings, plain, StartHistory())
    # The simulated card would turn graphs off.
    with mock.patch.object(SimulatedPlatform, "apply_config_platform_defaults"), mock.patch.dict("os.environ"):
        config = vllm_options.engine_config(arguments, with_routes=False)
    assert largest_graph <= config.compilation_config.max_cudagraph_capture_size < largest_graph + 16
    assert config.cache_config.gpu_memory_utilization == 0.92


@pytest.mark.long
async def test_a_parameter_that_only_the_second_engine_missed_fails_the_update(qwen3):
    async with replica_with("SecondEngineMissesATensor", qwen3, {"data_parallel_size": 2}) as lone:
        with pytest.raises(BatonError, match=r"it did not load model\.norm\.weight"):
            await lone.update(models.perturbed(models.load(qwen3), 1))


async def test_a_sleep_keeps_the_tensors_that_are_neither_parameters_nor_buffers(tmp_path):
    """Qwen3-VL has such tensors. The simulated card fails the wake if one is lost."""
    folder = vision.save_tiny_qwen3_vl(tmp_path)
    newer = models.perturbed(vision.load(folder), 1)
    async with replica_with("SleepsAsTheOldestRelease", folder, sleep_mode=True) as lone:
        await lone.update(newer)
        async with lone.asleep():
            pass
        assert vision.text_gap(await lone.generate(PROMPT, max_tokens=2), newer) < parity.TOLERANCE


@pytest.mark.long
async def test_a_model_with_a_vision_tower_speculates_and_samples_no_placeholder(tmp_path):
    folder = vision.save_tiny_qwen3_vl(tmp_path)
    speculation = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}}
    async with lone_replica(folder, ReplicaConfig(engine="vllm", dtype="float32", vllm=speculation)) as lone:
        response = await lone.generate(PROMPT * 2, max_tokens=6, seed=0)
    # The placeholders' share of the probability is about 1%, so the gap shows whether they were left out.
    assert vision.text_gap(response, vision.load(folder)) < parity.TOLERANCE


@pytest.mark.long
async def test_a_sleep_keeps_a_draft_model(qwen3, tmp_path, notes):
    draft = models.save_tiny("qwen3", tmp_path / "draft")
    speculation = {"speculative_config": {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}}
    newer = models.perturbed(models.load(qwen3), 1)
    async with replica_with("NotesItsDraft", qwen3, speculation, sleep_mode=True) as lone:
        await lone.update(newer)
        async with lone.asleep():
            pass
        before, after = notes()
        assert after == before
        parity.assert_parity(await lone.generate(PROMPT, max_tokens=4), {1: newer})
