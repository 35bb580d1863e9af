"""Structured output on vLLM, through updates, a sleep and a killed replica."""

import asyncio
import json

import jsonschema
import pytest

from baton import FleetClient, WeightPublisher
from tests.support import models
from tests.support.services import Fleet
from tests.support.waiting import until

pytestmark = [pytest.mark.long, pytest.mark.vllm]

ITEM = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "maxLength": 12},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["word", "count"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM, "minItems": 8, "maxItems": 10}


async def test_200_requests_all_fit_their_schema(llama, tmp_path):
    sampling = {"structured_outputs": {"json_schema": SCHEMA}, "max_tokens": 2000, "presence_penalty": 0.2}
    with (
        Fleet(tmp_path, llama, "vllm").with_replicas(2, "--max-requests", 16, "--sleep-mode") as fleet,
        WeightPublisher(fleet.address) as publisher,
    ):
        async with fleet.client() as client:
            requests = [
                asyncio.create_task(client.generate(prompt=f"{n}", sampling_params=sampling)) for n in range(200)
            ]
            for step in range(10):
                await until(lambda step=step: sum(each.done() for each in requests) >= 12 * step and fleet.decoding())
                await asyncio.to_thread(publisher.update_weights, models.perturbed(models.load(llama), step), step)
                if step == 3:
                    await asyncio.to_thread(FleetClient(fleet.address).sleep, 1)
                if step == 5:
                    await until(lambda: fleet.replica_statuses()["r0"]["decoding"])
                    fleet.replicas["r0"].kill()
            responses = await asyncio.gather(*requests)
    for response in responses:
        jsonschema.validate(json.loads(response.text), SCHEMA)
    assert len({span.version for each in responses for span in each.spans}) >= 10
    assert any(len({span.replica for span in each.spans}) == 2 for each in responses)
    print(f"{sum(len(each.spans) > 1 for each in responses)} of {len(responses)} responses were cut at least once")
