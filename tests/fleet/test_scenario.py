"""The whole spine in separate processes: two vLLM replicas, two FSDP ranks, and updates by the trainer's RPC."""

import asyncio
import contextlib
import itertools
import random

import pytest
import torch
from safetensors.torch import load_file

from baton import RolloutClient, Sample, TrainerClient
from tests.support import engines, forks, models
from tests.support.checks import PROMPT, generate, outcomes
from tests.support.parity import assert_no_parity, assert_parity
from tests.support.runs import Launch, write_config
from tests.support.services import Fleet, assert_same_bits, held_tensors
from tests.support.waiting import until

pytestmark = pytest.mark.slow

REQUESTS = 16
LONG = 3000 if torch.cuda.is_available() else 800


class Spine:
    """Trains a step at a time, and keeps each step's weights by version."""

    def __init__(self, fleet, trainer_address):
        self.fleet, self.address = fleet, trainer_address
        self.models, self.saved = {0: models.load(fleet.model)}, {}
        self.step, self._saves = 0, itertools.count()

    async def train_and_update(self, label="step"):
        self.step += 1
        choices = random.Random(self.step)
        samples = [Sample(PROMPT, choices.choices(range(300), k=9)) for _ in range(4)]
        folder = self.fleet.folder / f"weights-{next(self._saves)}"
        async with TrainerClient(self.address) as trainer:
            with self.engines_held():
                rows = await trainer.compute_log_probs(samples)
                batch = [
                    Sample(each.prompt_ids, each.response_ids, row, [1.0] * 9)
                    for each, row in zip(samples, rows, strict=True)
                ]
                await trainer.train_step(batch, learning_rate=0.01)
                await trainer.save_model(folder)
            report = await trainer.update_weights(self.step if label == "step" else label)
        assert set(outcomes(report).values()) == {"committed"}
        self.saved[report.version] = folder
        return report.version

    @contextlib.contextmanager
    def engines_held(self):
        """So that short responses outlast a training step, however slow it is."""
        cores = [core for each in self.fleet.replicas.values() if (core := each.descendant("EngineCore"))]
        with contextlib.ExitStack() as held:
            for core in cores:
                core.suspend()
                held.callback(core.resume)
            yield

    def load_models(self):
        self.models |= {
            version: models.load(folder) for version, folder in self.saved.items() if version not in self.models
        }
        return self.models

    async def start_requests(self, client, **options):
        settings = {"max_tokens": LONG, "ignore_eos": True}
        calls = [
            asyncio.create_task(client.generate(prompt_ids=[0, 10 + index], sampling_params=settings, **options))
            for index in range(REQUESTS)
        ]
        await self.until_all_decode()
        return calls

    async def until_all_decode(self):
        await until(lambda: self.fleet.decoding() == REQUESTS)

    def assert_replicas_hold(self, version):
        assert_no_parity(generate(self.fleet.balancer), self.models[0])
        for replica in self.fleet.replicas.values():
            assert_same_bits(held_tensors(replica), load_file(self.saved[version] / "model.safetensors"))
            assert_parity(generate(replica), {version: self.load_models()[version]})


def spine_of(folder, model, engine, replicas, **options):
    with Fleet(folder, model, engine, {"BATON_HEARTBEAT_SECONDS": "20"}) as fleet:
        arguments = ("--coordinator", fleet.address, "trainer.ranks=2")
        with Launch("trainer", write_config(folder, model), *arguments, env=forks.WITH_TORCH) as trainer:
            fleet.with_replicas(replicas, **options)
            yield Spine(fleet, trainer.wait_for(lambda: fleet.balancer.status()["trainers"])[0])


@pytest.fixture(scope="class")
def spine(llama, tmp_path_factory):
    yield from spine_of(tmp_path_factory.mktemp("spine"), llama, "vllm", replicas=2)


@pytest.mark.vllm
class TestTwoVllmReplicasAndTwoRanks:
    async def test_an_update_without_a_label_gives_null(self, spine):
        await spine.train_and_update()
        version = await spine.train_and_update(label=None)
        response = generate(spine.fleet.balancer)
        assert (response.stop_reason, response.global_steps, response.spans[0].global_steps) == ("length", None, None)
        spine.assert_replicas_hold(version)

    async def test_without_resume_an_update_aborts_with_the_old_label(self, spine):
        before = await spine.train_and_update()
        async with RolloutClient(spine.fleet.balancer.grpc) as client:
            for _ in range(3):
                calls = await spine.start_requests(client, resume=False)
                after = await spine.train_and_update()
                for response in await asyncio.gather(*calls):
                    assert (response.stop_reason, response.global_steps) == ("aborted", spine.step - 1)
                    assert 0 < len(response.token_ids) < LONG
                    assert [span.version for span in response.spans] == [before]
                    assert_parity(response, spine.load_models())
                    assert_no_parity(response, spine.models[after])
                before = after

    async def test_with_resume_requests_live_through_three_updates(self, spine):
        versions, submitted_at = [await spine.train_and_update()], spine.step
        async with RolloutClient(spine.fleet.balancer.grpc) as client:
            calls = await spine.start_requests(client)
            for _ in range(3):
                await spine.until_all_decode()
                versions.append(await spine.train_and_update())
                # A request that runs after the update proves that the statuses are from after it too.
                await client.generate(prompt_ids=PROMPT, sampling_params={"max_tokens": 8, "ignore_eos": True})
            responses = await asyncio.gather(*calls)
        assert {span.replica for response in responses for span in response.spans} == {"r0", "r1"}
        for response in responses:
            assert (response.stop_reason, len(response.token_ids)) == ("length", LONG)
            assert (response.min_global_steps, response.max_global_steps) == (submitted_at, submitted_at + 3)
            assert sorted({span.version for span in response.spans}) == versions
            assert_parity(response, spine.load_models())
        for version in versions:
            assert_no_parity(responses[0], spine.models[version])


@pytest.mark.vllm
@pytest.mark.long
async def test_tensor_parallel_vllm_takes_an_update_from_two_ranks(qwen3, tmp_path):
    for spine in spine_of(tmp_path, qwen3, "vllm", replicas=1, tensor_parallel_size=2):
        spine.assert_replicas_hold(await spine.train_and_update())


@pytest.mark.vllm
@pytest.mark.long
async def test_a_mixture_of_experts_reaches_both_engines_from_two_ranks(qwen3_moe, tmp_path):
    for spine in spine_of(tmp_path, qwen3_moe, "vllm", replicas=1):
        spine.fleet.engine = engines.ENGINES[0]
        spine.fleet.with_replicas(1)
        version = await spine.train_and_update()
        spine.assert_replicas_hold(version)
        held = held_tensors(spine.fleet.replicas["r0"])
        assert held.keys() == load_file(f"{qwen3_moe}/model.safetensors").keys()
        assert "model.layers.0.mlp.experts.3.up_proj.weight" in held
