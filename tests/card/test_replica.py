"""What only vLLM's GPU worker can show: its defaults, its two levels of sleep, LoRA in half precision, two workers."""

import pytest

from baton_rollout.config import ReplicaConfig
from tests.support import models, parity
from tests.support.lone_replica import lone_replica

pytestmark = [pytest.mark.card, pytest.mark.vllm]
PROMPT = [0, *range(50, 70)]


async def test_the_weights_are_whole_after_each_level_of_sleep(qwen3):
    base = models.load(qwen3)
    newer = models.perturbed(base, 1)
    async with lone_replica(qwen3, ReplicaConfig(engine="vllm", dtype="float32", sleep_mode=True)) as lone:
        async with lone.asleep():
            pass
        parity.assert_parity(await lone.generate(PROMPT, max_tokens=4), {0: base})
        await lone.update(newer)
        async with lone.asleep():
            pass
        parity.assert_parity(await lone.generate(PROMPT, max_tokens=4), {1: newer})
