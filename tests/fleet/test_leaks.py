"""Nothing grows with the number of updates or requests."""

import asyncio
from pathlib import Path

import psutil
import pytest

from baton import WeightPublisher
from tests.support import engines, models
from tests.support.checks import COLLECTIVE, PROMPT
from tests.support.services import Fleet
from tests.support.waiting import until

pytestmark = pytest.mark.long

# What a process may gain between update 30 and update 100. A leak of one per update would be 70.
SLACK = {"processes": 0, "descriptors": 6, "threads": 8, "shared mappings": 2, "megabytes": 20}
# On a CPU, vLLM keeps up to 1,024 compiled kernels, one for each batch size. A small cache is full before we measure.
SMALL_KERNEL_CACHE = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16"}


def usage(root):
    processes = [psutil.Process(root.pid), *root.descendants()]
    mappings = [line for each in processes for line in Path(f"/proc/{each.pid}/maps").read_text().splitlines()]
    return {
        "processes": len(processes),
        "descriptors": sum(each.num_fds() for each in processes),
        "threads": sum(each.num_threads() for each in processes),
        "shared mappings": sum("memfd:" in line or "/dev/shm" in line for line in mappings),
        "megabytes": sum(each.memory_info().rss for each in processes) / 1e6,
    }


@pytest.mark.parametrize("transport", [COLLECTIVE, "shared"])
@pytest.mark.parametrize("engine", engines.ENGINES)
async def test_resources_level_off_over_100_updates_and_2000_requests(engine, transport, llama, base, tmp_path):
    async def one_round(step):
        names = [f"{step}/{index}" for index in range(20)]
        settings = [{"max_tokens": 4000 if index % 2 else 6, "ignore_eos": True} for index in range(20)]
        calls = [
            asyncio.create_task(client.generate(request_id=name, prompt_ids=PROMPT, sampling_params=each))
            for name, each in zip(names, settings, strict=True)
        ]
        await asyncio.gather(*calls[::2])
        interrupt = "keep" if step % 2 else "abort"
        await asyncio.to_thread(publisher.update_weights, models.perturbed(base, step, share=0.05), step, interrupt)
        await asyncio.gather(*map(client.abort, names[1::2]))
        assert {response.stop_reason for response in await asyncio.gather(*calls[1::2])} == {"aborted"}

    def measure():
        own = psutil.Process()
        services = {each.role: usage(each) for each in (fleet.coordinator, fleet.balancer, fleet.replicas["r0"])}
        return services | {"publisher": {"descriptors": own.num_fds(), "threads": own.num_threads()}}

    with (
        Fleet(tmp_path, llama, engine, SMALL_KERNEL_CACHE).with_replicas(1) as fleet,
        WeightPublisher(fleet.address, transport, 0.1, delta=True) as publisher,
    ):
        async with fleet.client() as client:
            for step in range(100):
                if step == 30:
                    before = measure()
                await one_round(step)
            await until(lambda: fleet.replicas["r0"].status()["replicas"][0]["in_flight"] == 0)
            after = measure()
    growth = {(role, name): after[role][name] - count for role in before for name, count in before[role].items()}
    assert not {key: gain for key, gain in growth.items() if gain > SLACK[key[1]]}, growth
