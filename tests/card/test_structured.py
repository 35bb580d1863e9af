"""Structured output under vLLM's asynchronous scheduling, where a step's bitmask waits for the step before."""

import asyncio
import json

import jsonschema
import pytest

from baton_rollout.config import ReplicaConfig
from tests.support import models, parity
from tests.support.lone_replica import lone_replica
from tests.support.waiting import until

pytestmark = [pytest.mark.card, pytest.mark.vllm]
PROMPT = [0, *range(50, 70)]
SCHEMA = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 32, "maxItems": 32}


async def test_a_schema_holds_through_updates_and_a_sleep_beside_a_free_request(llama):
    served = {0: models.load(llama)}
    config = ReplicaConfig(engine="vllm", dtype="float32", sleep_mode=True)
    settings = {"structured_outputs": {"json_schema": SCHEMA}, "ignore_eos": False}
    settings["logit_bias"] = {models.SECOND_EOS: 50}  # vLLM's own grammars know only the first end token.
    async with lone_replica(llama, config) as lone:
        jobs = lone.replica.jobs

        async def more_tokens():
            before = jobs.tokens_generated
            await until(lambda: jobs.decoding == 2 and jobs.tokens_generated >= before + 4)

        structured = asyncio.create_task(lone.generate(PROMPT, max_tokens=200, **settings))
        free = asyncio.create_task(lone.generate(PROMPT, max_tokens=100))
        for version, interrupt in enumerate(["abort", "keep"], 1):
            served[version] = models.perturbed(served[0], version)
            await more_tokens()
            await lone.update(served[version], interrupt)
        await more_tokens()
        async with lone.asleep():
            pass
        response = await structured
        parity.assert_parity(await free, served)
    assert (response.stop_reason, response.token_ids[-1]) == ("stop", models.SECOND_EOS)
    assert [(span.version, span.stale_kv) for span in response.spans] == [(0, False), (1, False), (2, True), (2, False)]
    jsonschema.validate(json.loads(response.text), SCHEMA)
