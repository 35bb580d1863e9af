"""A LoRA adapter is sent alone, and both engines apply it beside the model's own weights."""

import asyncio
import copy

import peft
import pytest
import torch

from baton import BatonError, WeightPublisher
from baton.weights.capturing.sources import TensorReader
from tests.support import families, models, parity
from tests.support.adapted_engines import DTYPE, ON_CUDA, TOLERANCE
from tests.support.checks import PROMPT, assert_serves, generate, outcomes
from tests.support.parity import assert_parity
from tests.support.services import Fleet, held_tensors
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.vllm]


def both_engines(folder, model, *flags):
    fleet = Fleet(folder, model, env={"BATON_HEARTBEAT_SECONDS": "30"})
    flags = (f"--dtype={DTYPE}", *flags)
    fleet.add_replica(*flags)
    fleet.engine = "vllm"
    fleet.with_replicas(1, "--lora-rank=8", *flags)
    fleet.engine = "transformers"
    fleet.wait_serving(*fleet.replicas.values())
    return fleet


def adapted(base, seed, rank=4, targets="all-linear", size=0.05):
    torch.manual_seed(seed)
    model = peft.get_peft_model(
        copy.deepcopy(base), peft.LoraConfig(r=rank, lora_alpha=3 * rank, target_modules=targets)
    )
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            parameter.data.normal_(0, size)
    return model.eval()


def adapter_bytes(model):
    count = sum(factor.numel() for name, factor in model.named_parameters() if ".lora_" in name)
    return count * getattr(torch, DTYPE).itemsize


def assert_all_follow(fleet, report, model):
    assert set(outcomes(report).values()) == {"committed"}
    for replica in fleet.replicas.values():
        assert_parity(generate(replica), {report.version: model}, tolerance=TOLERANCE)


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with both_engines(tmp_path_factory.mktemp("fleet"), llama) as fleet:
        yield fleet


@pytest.mark.parametrize("transport", ["shared", "grpc"])
def test_adapters_and_whole_models_take_turns(fleet, base, transport):
    """The prompt is the same each time, so a prefix cache that outlived a version would show."""
    with WeightPublisher(fleet.address, transport, delta=True) as publisher:
        for model in (adapted(base, 1), adapted(base, 2), adapted(base, 3, rank=8, targets=["k_proj", "down_proj"])):
            assert_all_follow(fleet, report := publisher.update_weights(model), model)
            assert report.bytes_sent == adapter_bytes(model)
            parity.assert_no_parity(generate(fleet.replicas["r1"]), base, TOLERANCE)
        assert_all_follow(fleet, publisher.update_weights(whole := models.perturbed(base, 4)), whole)
        assert_all_follow(fleet, publisher.update_weights(model), model)


async def test_a_kept_request_goes_on_under_the_new_adapter(fleet, base):
    """Only the last layer's MLP is adapted, so the cache of the old version is right for the new one too."""
    first, second = (adapted(base, seed, targets=r".*layers\.1\.mlp\.\w+_proj") for seed in (5, 6))
    with WeightPublisher(fleet.address) as publisher:
        versions = {(await asyncio.to_thread(publisher.update_weights, first)).version: first}
        async with fleet.client() as client:
            settings = {"max_tokens": 400, "ignore_eos": True}
            calls = asyncio.gather(*(client.generate(prompt_ids=PROMPT, sampling_params=settings) for _ in range(2)))
            await until(lambda: fleet.decoding() == 2)
            versions[(await asyncio.to_thread(publisher.update_weights, second, None, "keep")).version] = second
            responses = await calls
    assert {span.replica for each in responses for span in each.spans} == {"r0", "r1"}
    for response in responses:
        assert [span.version for span in response.spans] == list(versions)
        assert_parity(response, versions, tolerance=TOLERANCE)


@pytest.mark.parametrize(
    ("rank", "other_base", "cause"),
    [(9, False, "its lora_rank is below the adapter's, 9"), (4, True, "are not those of its model")],
)
def test_an_adapter_that_cannot_be_applied_is_merged_with_one_warning(fleet, base, caplog, rank, other_base, cause):
    model = adapted(models.perturbed(base, 7, only="layers.0.mlp.up") if other_base else base, 8, rank)
    with WeightPublisher(fleet.address, lossy_merge=ON_CUDA) as publisher:
        for _ in range(2):
            report = publisher.update_weights(model)
    assert caplog.text.count(f"merged into the weights, and rounding to {DTYPE} loses") == 1
    assert cause in caplog.text
    assert_all_follow(fleet, report, model)
    if not ON_CUDA:
        assert "loses 0%" in caplog.text
        for replica in fleet.replicas.values():
            assert_serves(replica, report.version, model)


def test_a_new_replica_copies_the_adapter_from_a_peer(fleet, base):
    with WeightPublisher(fleet.address) as publisher:
        version = publisher.update_weights(model := adapted(base, 9)).version
    fleet.wait_serving(late := fleet.add_replica(f"--dtype={DTYPE}"), version=version)
    assert_parity(generate(late), {version: model}, tolerance=TOLERANCE)
    assert sum(each.nbytes for each in held_tensors(late).values()) == adapter_bytes(model)


def test_a_merge_that_would_round_the_adapter_has_to_be_asked_for(llama, base, tmp_path, caplog):
    """The adapter is new, so nothing would be lost yet. The replica cannot apply it, since its base differs."""
    model = adapted(models.perturbed(base, 7), 8, size=0.0)
    with Fleet(tmp_path, llama).with_replicas(1, "--dtype=bfloat16") as fleet:
        refusal = r"merged into bfloat16 weights.* are not those of its model.* update\.lossy_merge"
        with WeightPublisher(fleet.address) as publisher, pytest.raises(BatonError, match=refusal):
            publisher.update_weights(model)
        with WeightPublisher(fleet.address, lossy_merge=True) as publisher:
            report = publisher.update_weights(adapted(models.perturbed(base, 7), 8))
    assert outcomes(report) == {"r0": "committed"}
    assert "rounding to bfloat16 loses" in caplog.text


@pytest.mark.long
def test_an_adapter_that_a_merge_would_lose_is_served_in_bfloat16(llama, tmp_path, caplog):
    """Each MLP has every neuron twice, with large opposite weights. They cancel, and round any small change away."""
    base = models.load(llama).bfloat16().float()
    for mlp in (layer.mlp for layer in base.model.layers):
        for weight in (mlp.gate_proj.weight.data, mlp.up_proj.weight.data):
            weight[1::2] = weight[::2]
        mlp.down_proj.weight.data[:, ::2], mlp.down_proj.weight.data[:, 1::2] = 384, -384
    base.save_pretrained(folder := tmp_path / "model")
    models.tiny_tokenizer().save_pretrained(folder)
    model = adapted(base, 1, targets=["down_proj"], size=0.3)
    merged = dict(TensorReader().read(model))
    assert all(merged[name].bfloat16().equal(each.bfloat16()) for name, each in base.named_parameters())

    def mean_gaps():
        responses = [generate(replica, 40) for replica in fleet.replicas.values()]
        return [torch.tensor(parity.gaps(response, lambda _: model)).mean().item() for response in responses]

    with (
        both_engines(tmp_path, folder, "--dtype=bfloat16") as fleet,
        WeightPublisher(fleet.address, lossy_merge=True) as publisher,
    ):
        publisher.update_weights(model)
        applied = mean_gaps()
        publisher.update_weights(merged)
        lost = mean_gaps()
        publisher.update_weights(adapted(base, 1, rank=9, targets=["down_proj"], size=0.1))
    print(f"gaps on the embedded engine and on vLLM: {applied} with the adapter, {lost} merged")
    assert max(applied) < 0.1 < 0.5 < min(lost)
    assert "rounding to bfloat16 loses 100% of the adapter's change" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "qwen3_vl"])
def test_the_adapter_of_a_model_whose_names_differ_in_the_engine(family, tmp_path, caplog):
    """vLLM's CPU build has no kernel for experts beside LoRA, so there gpt-oss shows the fallback."""
    base = families.load(folder := families.FAMILIES[family](tmp_path / "model"))
    model = adapted(base, 1, targets=r".*layers\.\d+\.self_attn\.\w_proj")
    flags = ["--vllm=skip_mm_profiling=true"] * (family == "qwen3_vl")
    with both_engines(tmp_path, folder, *flags) as fleet, WeightPublisher(fleet.address) as publisher:
        is_merged = family == "gpt_oss" and not ON_CUDA
        assert (publisher.update_weights(model).bytes_sent > adapter_bytes(model)) == is_merged
        assert ("vLLM cannot run this model with LoRA" in caplog.text) == is_merged
        for response in map(generate, fleet.replicas.values()):
            gaps = [max(parity.gaps(response, lambda _, each=each: each)) for each in (model, base)]
            assert gaps[0] < 0.03 < 0.1 < gaps[1]
