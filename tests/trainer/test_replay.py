"""Whole runs on a mixture, with routes and kept sets from real replicas."""

import asyncio

import numpy as np
import pytest

from baton import BatonError, RolloutClient
from tests.support import mixtures, models
from tests.support.in_process import Job, backend_over_grpc, own_backend
from tests.support.runs import write_config
from tests.support.services import Fleet

pytestmark = pytest.mark.slow

TRUNCATED = {"max_tokens": 8, "top_p": 0.9, "top_k": 20}
THREE_TURNS = """
async def run(task, policy):
    chat = policy.chat("Count.")
    for _ in range(2):
        await chat.reply()
        chat.add("Again.")
    last = await chat.reply()
    assert last.routes.start == chat.replies[1].routes.end > 0
    return policy.trajectory(chat.replies if task.row_number % 2 else [last], sum(last.token_ids) % 2)
"""


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return mixtures.save("glm4_moe", tmp_path_factory.mktemp("glm"))


@pytest.fixture(scope="module")
def fleet(glm, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), glm).with_replicas(2) as fleet:
        yield fleet


@pytest.mark.parametrize("backend", [own_backend, backend_over_grpc])
async def test_turns_are_trained_on_their_routes_and_kept_sets(fleet, glm, tmp_path, backend):
    (tmp_path / "turns.py").write_text(THREE_TURNS)
    settings = {"sampling": TRUNCATED, "environment": {"function": "turns.py:run"}, "data": {"train": "train.jsonl"}}
    config = write_config(tmp_path, glm, max_staleness=0, steps=2, **settings)
    batches = []

    def keep_batches(backend):
        train = backend.forward_backward
        backend.forward_backward = lambda batch, loss: batches.append(batch) or train(batch, loss)

    job = await Job(fleet, config, backend=backend, hook=keep_batches).run()
    for row in job.rows():
        assert row["logprob_gap/mean"] < 1e-4
        assert row["routes/recorded"] == 1
    model = models.load(glm)
    first_step = [segment for batch in batches for segment in batch.segments][:32]
    assert len(first_step) == 32
    for segment in first_step:
        expected = mixtures.own_routes(model, [*segment.prompt_ids, *segment.response_ids[:-1]])
        np.testing.assert_array_equal(np.sort(segment.routes.experts), expected)


async def test_a_run_that_requires_routes_stops_if_none_come(fleet, glm, tmp_path, caplog, monkeypatch):
    generate = RolloutClient.generate

    def without_routes(client, **request):
        return generate(client, **request | {"routes_from": None})

    monkeypatch.setattr(RolloutClient, "generate", without_routes)
    config = write_config(tmp_path, glm, steps=1)
    with pytest.raises(BatonError, match=r"trainer\.routing_replay: replica \S+ records no routes"):
        await Job(fleet, config, "trainer.routing_replay=true", f"run_dir={tmp_path}/required").run()
    job = await Job(fleet, config).run()
    assert "routes/recorded" not in job.rows()[0]
    assert caplog.text.count("trained without routing replay") == 1


async def test_routes_go_on_across_a_failover(fleet, glm):
    async with fleet.client() as client:
        sampling = TRUNCATED | {"max_tokens": 400, "ignore_eos": True}
        request = {"prompt_ids": [0, 50, 60], "sampling_params": sampling, "routes_from": 0, "return_kept_sets": True}
        running = asyncio.create_task(client.generate(**request))
        busy = []
        while not busy and not running.done():
            busy = [replica["id"] for replica in (await client.status())["replicas"] if replica["decoding"]]
        fleet.replicas[busy[0]].kill()
        reply = await running
    assert len({span.replica for span in reply.spans}) == 2
    assert (reply.routes.start, reply.routes.end) == (0, 402)
    assert all(token in kept for token, kept in zip(reply.token_ids, reply.kept_sets.to_lists(), strict=True))
