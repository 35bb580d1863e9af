"""The trainer replays recorded routes, and normalises over recorded kept sets."""

import numpy as np
import pytest
import torch

from baton import BatonError, Sample
from baton.model.prompts import PromptEncoder
from baton.replay import KeptSets, Routes
from baton.v1 import common_pb2, trainer_pb2
from baton_trainer.backend.service.batches import BatchReader
from baton_trainer.types import TokenBatch
from tests.support import mixtures, models
from tests.support.backend import (
    TEMPERATURE,
    assert_same_gradients,
    backend_of,
    batch_of,
    grouped_samples,
    plain_log_probs,
    plain_scores,
    take_gradients,
    unclipped,
    uneven_samples,
)
from tests.support.records import with_kept_sets, with_routes


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return mixtures.save("glm4_moe", tmp_path_factory.mktemp("glm"))


@pytest.mark.parametrize("kind", mixtures.GATES)
async def test_gradients_are_those_of_a_plain_pass_on_the_same_routes(kind, tmp_path):
    folder = mixtures.save(kind, tmp_path)
    layers = models.load(folder).config.num_hidden_layers
    batch = batch_of([with_routes(sample, layers) for sample in grouped_samples()])
    async with backend_of(folder, gradient_checkpointing=True, micro_batch_tokens=64) as backend:
        await mixtures.check_against_forced_pass(backend, folder, batch)
        assert abs(await backend.forward(batch) - await backend.forward(batch.without("routes"))).max() > 1e-2


async def test_a_position_without_a_route_goes_where_the_router_sends_it(glm):
    batch = batch_of([with_routes(sample, 3, start=len(sample.prompt_ids) // 2) for sample in uneven_samples()])
    async with backend_of(glm, packing=False) as backend:
        await mixtures.check_against_forced_pass(backend, glm, batch)


async def test_no_split_changes_the_gradient_when_samples_disagree_on_a_shared_prefix(glm):
    batch = batch_of([with_routes(sample, 3, seed) for seed, sample in enumerate(grouped_samples(), 1)])
    gradients = []
    for settings in ({}, {"micro_batch_tokens": 1}, {"packing": False}):
        async with backend_of(glm, **settings) as backend:
            await backend.forward_backward(batch, unclipped())
            gradients.append(take_gradients(backend.worker()))
    assert_same_gradients(gradients[1], gradients[0])
    assert_same_gradients(gradients[2], gradients[0])


@pytest.mark.parametrize(
    ("role", "settings"),
    [("reference", {}), ("reference", {"lora": {"rank": 2}}), ("policy", {"routing_replay": False})],
)
async def test_only_a_policy_that_is_meant_to_replays(glm, role, settings):
    batch = batch_of([with_routes(sample, 3) for sample in uneven_samples()])
    async with backend_of(glm, spec={"needs_reference": True}, **settings) as backend:
        found = await backend.forward(batch, role, TEMPERATURE)
    np.testing.assert_allclose(found, plain_log_probs(models.load(glm), glm, batch), atol=1e-4)


async def test_routes_of_another_model_are_refused_and_the_ranks_go_on(glm):
    async with backend_of(glm) as backend:
        for experts, cause in [
            (np.zeros((2, 4, 2), np.uint8), "4 layers of 2 experts; the model has 3 of 2"),
            (np.zeros((3, 3, 2), np.uint8), "cover 3 positions, and the model computes only 2"),
            (np.full((2, 3, 2), 8, np.uint8), "an expert outside the model's 8"),
        ]:
            with pytest.raises(BatonError, match=f"sample 0: its routes .*{cause}"):
                await backend.forward(TokenBatch.of([Sample([5], [6, 7], routes=Routes(0, experts))]))
        assert len(await backend.forward(TokenBatch.of([Sample([5], [6, 7])]))) == 2


async def test_a_router_that_cannot_replay_is_named(tmp_path, caplog):
    folder = mixtures.save("phimoe", tmp_path)
    async with backend_of(folder):
        assert "without routing replay, because its router does not choose experts with `topk`" in caplog.text
    with pytest.raises(BatonError, match=r"trainer\.routing_replay: the policy cannot replay routes"):
        async with backend_of(folder, routing_replay=True):
            pass


@pytest.mark.parametrize("settings", [{"micro_batch_tokens": 64}, {"packing": False}])
async def test_log_probs_and_gradients_are_those_of_a_softmax_over_the_kept_set(llama, settings):
    samples = [with_kept_sets(sample, seed) for seed, sample in enumerate(grouped_samples())]
    batch = batch_of([*samples, *uneven_samples((3,))])
    model = models.load(llama)
    expected = []
    for segment in batch.segments:
        scores = plain_scores(model, llama, segment)
        sets = (segment.kept_sets or KeptSets.whole(len(scores))).to_lists()
        for row, token, members in zip(scores, segment.response_ids, sets, strict=True):
            expected.append(row[token] - (row[members].logsumexp(0) if members else 0))
    expected = torch.stack(expected)
    columns = {name: torch.tensor(column)[batch.columns["loss_mask"]] for name, column in batch.columns.items()}
    ratios = (expected[batch.columns["loss_mask"]] - columns["log_probs"]).exp()
    (-ratios * columns["advantages"] * columns["loss_weights"]).sum().backward()

    async with backend_of(llama, spec={"needs_reference": True}, **settings) as backend:
        for role in ("policy", "reference"):
            np.testing.assert_allclose(await backend.forward(batch, role, TEMPERATURE), expected.detach(), atol=1e-4)
        assert np.isfinite(await backend.forward(batch, temperature=0.01)).all()
        await backend.forward_backward(batch, unclipped())
        found = take_gradients(backend.worker())
    assert_same_gradients(found, {f"model.{name}": weight.grad for name, weight in model.named_parameters()})


def _sets(sizes, token_ids):
    return {"kept_sets": KeptSets(np.array(sizes), np.array(token_ids)).to_message()}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (_sets([1], [6]), "1 sets for 2 response tokens"),
        (_sets([1, 2], [6, 7]), "must add up"),
        (_sets([1, 2], [6, 7, 7]), "names a token twice"),
        (_sets([1, 1], [6, 8]), "without its own token"),
        (_sets([1, 2], [6, 7, 10**6]), "outside the vocabulary"),
        ({"routes": common_pb2.Routes(layers=2, choices=2, width=1, experts=b"123")}, "whole positions"),
        ({"routes": common_pb2.Routes(layers=2, choices=2, width=3)}, "width must be 1 or 2"),
    ],
)
def test_the_service_refuses_a_malformed_record(llama, fields, cause):
    part = trainer_pb2.BatchPart(samples=[trainer_pb2.Sample(prompt_ids=[5], response_ids=[6, 7], **fields)])
    with pytest.raises(BatonError, match=f"sample 0: .*{cause}"):
        BatchReader(PromptEncoder(llama), None).add_part(part)


@pytest.mark.parametrize(("experts", "dtype", "size"), [(256, np.uint8, 384), (512, np.int16, 768)])
def test_routes_travel_whole_in_one_or_two_bytes_for_each_choice(experts, dtype, size):
    routes = Routes(7, np.random.default_rng(0).integers(0, experts, (100, 48, 8)).astype(dtype))
    message = routes.to_message()
    assert len(message.experts) == 100 * size
    assert Routes.from_message(message).end == 107
    np.testing.assert_array_equal(Routes.from_message(message).experts, routes.experts)
