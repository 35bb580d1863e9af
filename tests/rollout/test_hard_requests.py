"""Requests that once killed an engine, and what becomes of one that still does."""

import asyncio
import dataclasses
from unittest import mock

import pytest
from prometheus_client import REGISTRY

from baton.errors import BatonError
from baton.runtime.device import has_gpu
from baton.runtime.limits import timeouts
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines.batch import KvBatch
from baton_rollout.engines.vllm_engine import VllmEngine
from baton_rollout.served_model import ServedModel
from tests.support import engines
from tests.support.lone_replica import lone_replica


def _preemptions():
    metrics = [metric for metric in REGISTRY.collect() if metric.name == "vllm:num_preemptions"]
    return sum(sample.value for metric in metrics for sample in metric.samples if sample.name.endswith("total"))


@pytest.mark.vllm
async def test_a_seed_gives_the_same_tokens_however_the_prompt_is_cut_cached_or_preempted(llama):
    room = {"max_num_batched_tokens": 48, "max_num_seqs": 8, "block_size": 32, "num_gpu_blocks_override": 17}
    options = engines.VLLM_OPTIONS | room | {"disable_log_stats": False}
    config = ReplicaConfig(engine="vllm", dtype="float32", max_model_len=256, vllm=options)
    prompts = [[0, 10 + index, *[50, 60] * 34] for index in range(6)]
    async with lone_replica(llama, config) as lone:

        async def tokens(prompt):
            return (await lone.generate(prompt, max_tokens=70, seed=7)).token_ids

        cut = [await tokens(prompt) for prompt in prompts]
        assert await tokens(prompts[-1]) == cut[-1]  # Its prompt is cached now, and takes one step.
        before = _preemptions()
        assert await asyncio.gather(*map(tokens, prompts)) == cut
        assert _preemptions() > before


@pytest.mark.skipif(has_gpu(), reason="Only vLLM's CPU build is refused.")
@pytest.mark.parametrize("options", [{"speculative_config": {"method": "ngram"}}, {"spec_method": "ngram"}])
async def test_speculative_decoding_is_refused_on_a_cpu(llama, options):
    config = ReplicaConfig(engine="vllm", lora_rank=8, vllm=options)
    engine = VllmEngine(ServedModel.read(config.model_source(str(llama)), config), config, mock.Mock())
    with pytest.raises(ValueError, match="CPU build samples from the wrong distribution"):
        await engine.start()


async def test_a_request_that_kills_engines_fails_alone(llama):
    fatal, add = [0, 13], KvBatch.add

    def add_or_die(batch, prompts):
        assert fatal not in prompts
        return add(batch, prompts)

    quick = dataclasses.replace(timeouts(), heartbeat=0.5)
    with (
        mock.patch.object(KvBatch, "add", add_or_die),
        mock.patch("baton_rollout.replica.timeouts", return_value=quick),
    ):
        async with lone_replica(llama, ReplicaConfig(engine="transformers")) as lone:
            requests = [lone.generate(prompt, max_tokens=20) for prompt in ([0, 11], fatal, [0, 12], [0, 14])]
            first, failure, *rest = await asyncio.gather(*requests, return_exceptions=True)
    assert isinstance(failure, BatonError)
    assert failure.code == "invalid_request"
    assert "the engine keeps dying" in str(failure)
    assert [len(each.token_ids) for each in (first, *rest)] == [20] * 3
