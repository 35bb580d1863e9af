"""What the engines record lets the trainer compute the log-probs that they sampled with."""

import asyncio

import numpy as np
import pytest
import torch

from baton import BatonError, Sample
from baton_trainer.types import TokenBatch
from tests.support import mixtures, models
from tests.support.backend import backend_of, batch_of
from tests.support.parity import TOLERANCE

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.also_on_card]

PROMPT = [0, *range(50, 90)]
ROUTES = {"routes_from": 0}
KEPT_SETS = {"return_kept_sets": True}


def sample_of(reply):
    return Sample(reply.prompt_ids, reply.token_ids, routes=reply.routes, kept_sets=reply.kept_sets)


async def largest_gap(backend, replies, temperature=1.0):
    found = await backend.forward(TokenBatch.of(map(sample_of, replies)), temperature=temperature)
    return abs(found - np.concatenate([reply.log_probs for reply in replies])).max()


def input_of(reply):
    return reply.prompt_ids + reply.token_ids[:-1]


async def test_replay_closes_the_gap_that_another_selection_bias_opens(mixture_bench, tmp_path):
    bench = mixture_bench
    await bench.update(bench.base)
    # The second pair finds its prompt in vLLM's prefix cache.
    replies = []
    for _ in range(2):
        replies += await asyncio.gather(
            *(bench.start(ids, fields=ROUTES, max_tokens=6) for ids in (PROMPT, PROMPT[:9]))
        )
    other_bias = mixtures.save("glm4_moe", tmp_path, bias_seed=1)
    async with backend_of(other_bias) as backend:
        assert await largest_gap(backend, replies) < TOLERANCE
        await mixtures.check_against_forced_pass(backend, other_bias, batch_of(map(sample_of, replies)))
    async with backend_of(other_bias, routing_replay=False) as backend:
        assert await largest_gap(backend, replies) > 10 * TOLERANCE


async def test_a_token_keeps_its_first_route_across_an_update(mixture_bench):
    bench = mixture_bench
    before = bench.model
    reply = await bench.cut([4], prompt_ids=PROMPT, fields=ROUTES, max_tokens=9)
    routes = np.sort(reply.routes.experts)
    old = mixtures.own_routes(before, input_of(reply))
    new = mixtures.own_routes(bench.model, input_of(reply))
    border = len(PROMPT) + 3
    assert (old[:border] != new[:border]).any()
    np.testing.assert_array_equal(routes, np.concatenate([old[:border], new[border:]]))


async def test_routes_cover_a_response_that_is_kept_through_an_update(mixture_bench):
    bench = mixture_bench
    before = bench.model
    running = bench.start(PROMPT, fields=ROUTES, max_tokens=200)
    await bench.until_decoding(1)
    await bench.update(interrupt="keep")
    reply = await running
    assert [span.stale_kv for span in reply.spans] == [False, True]
    assert (reply.routes.start, reply.routes.end) == (0, len(input_of(reply)))
    old = mixtures.own_routes(before, input_of(reply)[: len(PROMPT) + reply.spans[0].end - 1])
    np.testing.assert_array_equal(np.sort(reply.routes.experts[: len(old)]), old)


async def test_routes_come_only_from_where_they_are_asked_for(mixture_bench):
    bench = mixture_bench
    assert (await bench.start(PROMPT, max_tokens=3)).routes is None
    for first in (7, len(PROMPT) - 1, len(PROMPT) + 1):
        reply = await bench.start(PROMPT, fields={"routes_from": first}, max_tokens=4)
        assert reply.routes.start == first
        expected = mixtures.own_routes(bench.model, input_of(reply))[first:]
        np.testing.assert_array_equal(np.sort(reply.routes.experts), expected)


async def test_a_dense_model_has_no_routes(bench):
    assert (await bench.start(fields=ROUTES, max_tokens=2)).routes is None


@pytest.mark.parametrize("cut", [{"top_p": 0.9, "top_k": 20}, {"top_k": 100, "min_p": 0.3}, {"top_k": 1}])
async def test_the_trainer_has_the_sampled_log_probs_within_the_kept_sets(bench, llama, cut):
    await bench.update(bench.base)
    sampled = [bench.start(fields=KEPT_SETS, max_tokens=8, temperature=0.7, **cut) for _ in range(2)]
    greedy = await bench.start(fields=KEPT_SETS, max_tokens=8, temperature=0, **cut)
    unasked = await bench.start(max_tokens=2, **cut)
    replies = await asyncio.gather(*sampled)
    assert greedy.kept_sets is None
    assert (unasked.kept_sets, unasked.spans[0].constrained) == (None, True)
    assert not any(span.constrained for reply in replies for span in reply.spans)
    assert all(0 < size <= cut["top_k"] for reply in replies for size in reply.kept_sets.sizes)
    async with backend_of(llama) as backend:
        assert await largest_gap(backend, replies, 0.7) < TOLERANCE


async def test_each_token_keeps_its_set_across_an_update(bench):
    before = bench.model
    reply = await bench.cut([3], fields=KEPT_SETS, max_tokens=7, top_k=5)
    with torch.no_grad():
        old = before(torch.tensor([input_of(reply)])).logits[0, -7:-4]
        new = bench.model(torch.tensor([input_of(reply)])).logits[0, -4:]
    expected = torch.cat([old, new]).topk(5).indices.sort().values.tolist()
    assert [sorted(kept) for kept in reply.kept_sets.to_lists()] == expected


async def test_tokens_that_tie_with_the_last_one_kept_leave_the_ratio_at_one(bench):
    flat = models.perturbed(bench.base, 0)
    torch.nn.init.zeros_(flat.model.norm.weight)  # Every logit is then 0.
    await bench.update(flat)
    reply = await bench.start(fields=KEPT_SETS, max_tokens=4, top_k=3)
    await bench.update()
    assert all(token in kept for token, kept in zip(reply.token_ids, reply.kept_sets.to_lists(), strict=True))
    assert reply.log_probs == pytest.approx(-np.log(reply.kept_sets.sizes), abs=1e-4)


async def test_top_p_alone_works_on_the_embedded_engine_and_names_top_k_on_vllm(bench, llama):
    await bench.update(bench.base)
    running = bench.start(fields=KEPT_SETS, max_tokens=4, top_p=0.9)
    if bench.replica.status().engine == "vllm":
        with pytest.raises(BatonError, match="top_k: vLLM can return the tokens that it kept only with"):
            await running
        return
    async with backend_of(llama) as backend:
        assert await largest_gap(backend, [await running]) < TOLERANCE


async def test_a_penalty_keeps_a_span_constrained(bench):
    reply = await bench.start(fields=KEPT_SETS, max_tokens=2, top_k=5, presence_penalty=1)
    assert (reply.kept_sets, reply.spans[0].constrained) == (None, True)
