"""What every engine must do, under a real replica. Each test runs on each engine."""

import asyncio
import dataclasses
import itertools
import json
import math
import threading
from unittest import mock

import jsonschema
import pytest
import pytest_asyncio
import torch

from baton import BatonError
from baton.request import StructuredOutputs
from baton.runtime.limits import timeouts
from baton.v1 import weights_pb2
from baton_rollout import scoring
from tests.support import models, simulated_card
from tests.support.parity import TOLERANCE, assert_no_parity, assert_parity, log_probs
from tests.support.waiting import until

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.also_on_card]

ON_CARD = simulated_card.is_active()  # It interprets a kernel for each request, which is slow.
ENDLESS = 8000
PROMPT = [0, 50, 60, 70]


@pytest.mark.parametrize("temperature", [0, 0.6, 1, 1.3])
async def test_log_probs_are_those_of_the_sampled_distribution(bench, temperature):
    response = await bench.start(max_tokens=24, temperature=temperature)
    assert (len(response.token_ids), response.stop_reason) == (24, "length")
    assert_parity(response, bench.models, temperature)


@pytest.mark.parametrize("decodes", [True, False])
async def test_given_tokens_get_the_models_own_log_probs(bench, decodes):
    """An engine that cannot be made to decode them, as under speculative decoding, scores them as a prompt."""
    responses = [[0, 1, 2, 300, 40], [77]]
    request = weights_pb2.ScoreRequest(prompt_ids=PROMPT, responses=[{"token_ids": ids} for ids in responses])
    generated = bench.replica.status().tokens_generated
    with mock.patch.object(type(bench.engine), "can_force_tokens", decodes):
        scores = await scoring.score(bench.replica, request)
    expected = torch.cat([log_probs(bench.model, PROMPT, ids) for ids in responses])
    assert list(scores.log_probs) == pytest.approx(expected.tolist(), abs=TOLERANCE)
    assert bench.replica.status().tokens_generated == generated
    request.responses.add(token_ids=[models.VOCAB_SIZE])
    with pytest.raises(BatonError, match="outside the vocabulary"):
        await scoring.score(bench.replica, request)


@pytest.mark.parametrize("setting", [{"top_k": 3}, {"top_p": 0.3}])
async def test_truncated_sampling_reports_the_truncated_distribution(bench, setting):
    with torch.no_grad():
        probabilities, order = bench.model(torch.tensor([PROMPT])).logits[0, -1].softmax(-1).sort(descending=True)
    kept = setting.get("top_k") or int((probabilities.cumsum(0) < 0.3).sum()) + 1
    expected = dict(zip(order.tolist(), (probabilities[:kept] / probabilities[:kept].sum()).tolist(), strict=False))
    responses = await asyncio.gather(*(bench.start(max_tokens=1, seed=seed, **setting) for seed in range(32)))
    assert len({response.token_ids[0] for response in responses}) > 1
    for response in responses:
        assert response.log_probs[0] == pytest.approx(math.log(expected[response.token_ids[0]]), abs=TOLERANCE)


async def test_requests_of_uneven_lengths_join_and_leave_the_batch(bench):
    responses = []
    for index in range(12):
        responses.append(bench.start([0, *range(10, 11 + 17 * index)], max_tokens=5 + 31 * index % 60))
        await until(lambda: bench.replica.jobs.decoding or responses[-1].done())
    for response in await asyncio.gather(*responses):
        assert_parity(response, bench.models)


async def test_a_seed_repeats_whatever_else_is_in_the_batch(bench):
    alone = await bench.start(max_tokens=20, seed=-1)
    crowd = await asyncio.gather(*(bench.start(max_tokens=20, seed=seed) for seed in (1, -1, None, None)))
    assert crowd[1].token_ids == alone.token_ids
    assert len({tuple(response.token_ids) for response in crowd}) == 4


@pytest_asyncio.fixture(loop_scope="module")
async def undecided(bench):
    """Serves a model to which all tokens are nearly alike, so that the random numbers alone decide."""
    model = models.perturbed(bench.base, 0)
    model.model.norm.weight.data *= 0.01
    await bench.update(model)
    yield
    await bench.update()


async def test_either_eos_stops_and_is_returned(bench, undecided):
    responses = await asyncio.gather(*(bench.start(max_tokens=4000, ignore_eos=False, seed=seed) for seed in range(16)))
    assert {response.token_ids[-1] for response in responses} == {models.EOS, models.SECOND_EOS}
    for response in responses:
        assert response.stop_reason == "stop"
        assert not {models.EOS, models.SECOND_EOS} & set(response.token_ids[:-1])


@pytest.mark.parametrize(
    "prompt", [{"prompt": "hi"}, {"prompt": "<s>hi"}, {"messages": [{"role": "user", "content": "hi"}]}]
)
async def test_a_prompt_has_one_bos(bench, prompt):
    response = await bench.start(None, fields=prompt, max_tokens=4)
    assert response.prompt_ids[0] == models.BOS
    assert response.prompt_ids.count(models.BOS) == 1
    assert_parity(response, bench.models)


async def test_three_updates_leave_exactly_max_tokens(bench):
    first = bench.replica.jobs.version
    response = await bench.cut([5, 13, 31], max_tokens=32)
    assert (len(response.token_ids), len(response.log_probs), response.stop_reason) == (32, 32, "length")
    assert [(span.end, span.version - first) for span in response.spans] == [(5, 0), (13, 1), (31, 2), (32, 3)]
    assert response.max_global_steps == response.global_steps == (first + 3) * 10
    assert_parity(response, bench.models)
    assert_no_parity(response, bench.model)


async def test_interrupted_greedy_decoding_equals_uninterrupted(bench):
    whole = await bench.start(max_tokens=48, temperature=0)
    cut = await bench.cut([1, 9, 30], same_weights=True, max_tokens=48, temperature=0)
    assert len(cut.spans) == 4
    assert (cut.token_ids, cut.text) == (whole.token_ids, whole.text)


async def test_without_resume_an_update_ends_the_request_and_the_caller_can_continue(bench):
    before = await bench.update()
    aborted = await bench.cut([7], fields={"resume": False}, max_tokens=20)
    assert (len(aborted.token_ids), aborted.stop_reason, aborted.global_steps) == (7, "aborted", before * 10)
    rest = await bench.start(fields={"generated_ids": aborted.token_ids}, max_tokens=20)
    assert (len(rest.token_ids), rest.stop_reason) == (13, "length")
    assert_parity(rest, bench.models, generated_ids=aborted.token_ids)


def _reciter(bench, text):
    """A model that answers the token `>` with `text`, whose tokens must be distinct."""
    token_ids = bench.served.tokenizer.encode(">" + text, add_special_tokens=False)
    model = models.perturbed(bench.base, 0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        model(torch.tensor([token_ids]), labels=torch.tensor([token_ids])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, token_ids[:1]


async def test_a_cut_inside_a_character_or_a_stop_string_changes_nothing(bench):
    model, prompt = _reciter(bench, "x€y STOP z")
    await bench.update(model)
    arguments = {"prompt_ids": prompt, "temperature": 0, "max_tokens": 30, "stop": ["never", "STOP"]}
    for cuts in ([2], [3], [7], [9], [2, 3, 7, 8, 9]):
        response = await bench.cut(cuts, same_weights=True, **arguments)
        assert (response.text, response.stop_reason, len(response.token_ids)) == ("x€y ", "stop", 10)
    first = await bench.cut([2], same_weights=True, fields={"resume": False}, **arguments)
    rest = await bench.start(fields={"generated_ids": first.token_ids}, **arguments)
    assert (first.text, rest.text) == ("x", "€y ")
    await bench.update()


async def test_min_tokens_counts_across_a_cut(bench, undecided):
    """A third of the tokens stop a response, so one of 20 stops as soon as it may."""
    settings = {"max_tokens": 200, "min_tokens": 10, "stop_token_ids": list(range(100, 200))}
    responses = [await bench.cut([4], same_weights=True, seed=seed, **settings) for seed in range(20)]
    assert {response.stop_reason for response in responses} == {"stop"}
    assert min(len(response.token_ids) for response in responses) == 11


async def test_a_resumed_seed_does_not_replay_its_random_numbers(bench, undecided):
    arguments = {"same_weights": True, "max_tokens": 24, "seed": 3}
    response, again = await bench.cut([12], **arguments), await bench.cut([12], **arguments)
    assert response.token_ids == again.token_ids
    assert sum(abs(a - b) < 3 for a, b in zip(response.token_ids, response.token_ids[12:], strict=False)) < 4


@pytest.mark.parametrize(
    "penalties",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.3},
        {"repetition_penalty": 1.4},
        {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 0.8, "logit_bias": {50: 2.0}},
    ],
)
async def test_penalties_follow_their_definition_with_and_without_a_cut(bench, penalties):
    settings = {"max_tokens": 40, "temperature": 0, **penalties}
    whole, cut = await bench.start(**settings), await bench.cut([7, 21], same_weights=True, **settings)
    assert cut.token_ids == whole.token_ids
    assert cut.log_probs == pytest.approx(whole.log_probs, abs=TOLERANCE)
    assert [span.constrained for span in cut.spans] == [True] * 3
    with torch.no_grad():
        rows = bench.model(torch.tensor([whole.prompt_ids + whole.token_ids])).logits[0, len(whole.prompt_ids) - 1 : -1]
    for place, logits in enumerate(rows):
        for token, bias in penalties.get("logit_bias", {}).items():
            logits[token] += bias
        for token in {*whole.prompt_ids, *whole.token_ids[:place]}:
            logits[token] *= penalties.get("repetition_penalty", 1) ** (-1 if logits[token] > 0 else 1)
            count = whole.token_ids[:place].count(token)
            logits[token] -= penalties.get("frequency_penalty", 0) * count
            logits[token] -= penalties.get("presence_penalty", 0) if count else 0
        assert logits.log_softmax(-1).max().item() == pytest.approx(whole.log_probs[place], abs=TOLERANCE)


async def test_min_p_leaves_only_tokens_near_the_likeliest_and_marks_them(bench):
    response, plain = await bench.start(max_tokens=30, min_p=0.5, seed=1), await bench.start(max_tokens=2)
    with torch.no_grad():
        rows = bench.model(torch.tensor([response.prompt_ids + response.token_ids])).logits[0, -31:-1].softmax(-1)
    kept = rows.where(rows >= 0.5 * rows.max(-1, keepdim=True).values, 0)
    expected = (kept / kept.sum(-1, keepdim=True))[range(30), response.token_ids].log()
    assert response.log_probs == pytest.approx(expected.tolist(), abs=TOLERANCE)
    assert (response.spans[0].constrained, plain.spans[0].constrained) == (True, False)


SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "minLength": 4, "maxLength": 9}, "kind": {"$ref": "#/$defs/kind"}},
    "$defs": {"kind": {"enum": ["cat", "dog"]}},
    "required": ["name", "kind"],
    "additionalProperties": False,
}


async def test_a_schema_holds_across_cuts(bench):
    settings = {"structured_outputs": {"json_schema": SCHEMA}, "ignore_eos": False, "max_tokens": 200, "temperature": 0}
    whole, cut = await bench.start(**settings), await bench.cut([1, 12, 20], same_weights=True, **settings)
    jsonschema.validate(json.loads(cut.text), SCHEMA)
    assert (cut.token_ids, cut.stop_reason, len(cut.spans)) == (whole.token_ids, "stop", 4)


async def test_a_schemas_log_probs_are_over_the_tokens_that_it_allows(bench):
    structure = {"json_schema": SCHEMA}
    settings = {"ignore_eos": False, "max_tokens": 200, "temperature": 0.8, "frequency_penalty": 0.3, "seed": 1}
    response = await bench.cut([1, 14], structured_outputs=structure, **settings)
    assert (response.stop_reason, len({span.version for span in response.spans})) == ("stop", 3)
    grammars = bench.served.grammars
    matcher = grammars.matcher(grammars.write(StructuredOutputs(**structure), bench.served.prompts.chat_format, False))
    for span in response.spans:
        with torch.no_grad():
            logits = bench.models[span.version](torch.tensor([response.prompt_ids + response.token_ids])).logits[0]
        for place in range(span.start, span.end):
            row = logits[len(response.prompt_ids) - 1 + place]
            row -= 0.3 * torch.tensor(response.token_ids[:place], dtype=torch.long).bincount(minlength=len(row))
            allowed = torch.tensor(list(matcher.compute_logit_bias()))[: len(row)] > 0
            expected = (row.where(allowed, -torch.inf) / 0.8).log_softmax(-1)[response.token_ids[place]]
            assert response.log_probs[place] == pytest.approx(expected.item(), abs=TOLERANCE)
            matcher.consume_token(response.token_ids[place])


@pytest.mark.parametrize(
    ("schema", "fields", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, {}, "cannot be enforced.*uniqueItems"),
        ({"$ref": "#/$defs/missing"}, {}, "cannot be enforced"),
        ({"$ref": "http://127.0.0.1:1/schema.json"}, {}, "cannot be enforced"),
        (SCHEMA, {"generated_ids": [70]}, "not the beginning"),
    ],
)
async def test_a_schema_that_cannot_be_kept_is_refused(bench, schema, fields, cause):
    with pytest.raises(BatonError, match=cause):
        await bench.start(structured_outputs={"json_schema": schema}, ignore_eos=False, fields=fields)


async def test_a_padded_vocabulary_row_can_be_sampled_and_fed_back(bench, undecided):
    response = await bench.cut([60], max_tokens=80, seed=0)
    assert max(response.token_ids[:60]) >= len(bench.served.tokenizer)
    assert response.text == bench.served.tokenizer.decode(response.token_ids, skip_special_tokens=True)
    assert_parity(response, bench.models)


async def test_a_tied_head_follows_its_embedding(bench):
    before = bench.model
    await bench.update(models.perturbed(before, 1, only="embed_tokens"))
    response = await bench.start(max_tokens=16)
    assert_parity(response, bench.models)
    assert_no_parity(response, before)


async def test_keep_goes_on_with_the_old_cache_and_says_so(bench):
    names = [f"keep-{index}" for index in range(4)]
    calls = [bench.start([0, 9 + i], fields={"request_id": name}, max_tokens=ENDLESS) for i, name in enumerate(names)]
    await bench.until_decoding(4)
    versions = [bench.replica.jobs.version]
    for _ in range(3):
        versions.append(await bench.update(interrupt="keep"))
        await bench.start(max_tokens=4)  # The others step along with it.
    await bench.abort(*names)
    for response in await asyncio.gather(*calls):
        assert [(span.version, span.stale_kv) for span in response.spans] == [(v, v > versions[0]) for v in versions]
        assert_parity(response, bench.models)
        fresh = log_probs(bench.model, response.prompt_ids, response.token_ids)[response.spans[-1].start :]
        assert (fresh - torch.tensor(response.log_probs[response.spans[-1].start :])).abs().max() > TOLERANCE


async def test_drain_finishes_on_the_old_weights_and_holds_new_requests(bench, monkeypatch):
    patient = dataclasses.replace(timeouts(), drain=600)  # The simulated card is slow, and slower on a busy machine.
    monkeypatch.setattr("baton_rollout.replica.timeouts", lambda: patient)
    before = bench.replica.jobs.version
    running = bench.start(max_tokens=600)
    await bench.until_decoding(1)
    update = asyncio.create_task(bench.update(interrupt="drain"))
    await until(lambda: not bench.replica.jobs.admitting or update.done())
    held = bench.start(max_tokens=8)
    assert [span.version for span in (await running).spans] == [before]
    assert [span.version for span in (await held).spans] == [await update]
    assert_parity(await running, bench.models)
    assert_parity(await held, bench.models)


async def test_drain_becomes_abort_at_its_deadline(bench):
    running = bench.start(fields={"resume": False}, max_tokens=ENDLESS)
    await bench.until_decoding(1)
    with mock.patch("baton_rollout.replica.timeouts", return_value=dataclasses.replace(timeouts(), drain=0.05)):
        await bench.update(interrupt="drain")
    assert (await running).stop_reason == "aborted"


@pytest.mark.parametrize("interrupt", ["abort", "keep", "drain"])
async def test_a_cached_prompt_gets_the_new_weights(bench, interrupt):
    prompt = [0, *(10 + index * 7 % 250 for index in range(400))]
    await bench.start(prompt, max_tokens=1)
    if bench.replica.identity.engine == "vllm":
        assert await _cached_tokens(bench, prompt) >= 256
    before = bench.model
    await bench.engine.pause()  # So that this one is still queued when the commit begins.
    queued = bench.start(prompt, max_tokens=8)
    await until(lambda: bench.replica.jobs.running)
    with mock.patch("baton_rollout.replica.timeouts", return_value=dataclasses.replace(timeouts(), drain=0.05)):
        version = await bench.update(interrupt=interrupt)
    for response in (await queued, await bench.start(prompt, max_tokens=8)):
        assert [(span.version, span.stale_kv) for span in response.spans] == [(version, False)]
        assert_parity(response, bench.models)
        assert_no_parity(response, before)


async def _cached_tokens(bench, prompt):
    from vllm.outputs import RequestOutput

    seen, original = [], RequestOutput.__init__

    def record(self, *args, **kwargs):
        original(self, *args, **kwargs)
        seen.append(self.num_cached_tokens)

    with mock.patch.object(RequestOutput, "__init__", record):
        await bench.start(prompt, max_tokens=1)
    return seen[0]


@pytest.mark.parametrize("bench", ["transformers"], indirect=True)
@pytest.mark.parametrize("fault", ["raises", "stalls"])
async def test_a_broken_embedded_engine_is_replaced_and_the_response_goes_on(bench, fault):
    """vLLM's is a process, which `tests/fleet` kills and freezes."""
    version, broken, released = await bench.update(), bench.engine, threading.Event()
    with mock.patch("baton_rollout.replica.timeouts", return_value=dataclasses.replace(timeouts(), stall=1)):
        running = bench.start(max_tokens=500)
        await bench.until_decoding(1)
        broken._batch.step = mock.Mock(side_effect=RuntimeError if fault == "raises" else lambda _: released.wait(60))
        response = await running
    released.set()
    assert bench.engine is not broken
    assert (len(response.token_ids), {span.version for span in response.spans}) == (500, {version})
    assert_parity(response, bench.models)


async def _through_fifty_updates(bench, clients, interrupts, max_tokens):
    responses, updating = [], True

    async def client(index):
        for turn in itertools.count():
            budget = max_tokens // 2 + (index * 7 + turn) % (max_tokens // 2)
            responses.append((budget, await bench.start([0, 10 + index, 10 + turn % 200], max_tokens=budget)))
            if not updating:
                return

    running = [asyncio.create_task(client(index)) for index in range(clients)]
    for interrupt in itertools.islice(itertools.cycle(interrupts), 50):
        await bench.until_decoding(1)
        await bench.update(interrupt=interrupt)
    updating = False
    await asyncio.gather(*running)
    await until(lambda: len(bench.replica.jobs) == 0)
    for budget, response in responses:
        assert (len(response.token_ids), response.stop_reason) == (budget, "length")
        assert_parity(response, bench.models)
    return [response for _, response in responses]


async def test_every_request_survives_fifty_updates(bench):
    clients = 8 if ON_CARD else 80
    responses = await _through_fifty_updates(bench, clients, ["abort", "keep", "abort", "keep", "drain"], max_tokens=16)
    assert any(len(response.spans) > 1 for response in responses)


@pytest.mark.vllm
@(pytest.mark.long if ON_CARD else pytest.mark.slow)
async def test_queued_and_preempted_requests_survive_fifty_updates(cramped_vllm):
    from prometheus_client import REGISTRY

    def preemptions():
        metrics = [metric for metric in REGISTRY.collect() if metric.name == "vllm:num_preemptions"]
        return sum(sample.value for metric in metrics for sample in metric.samples if sample.name.endswith("total"))

    long_ones = [cramped_vllm.start([0, 200 + index], max_tokens=400) for index in range(10)]
    await until(preemptions)
    await _through_fifty_updates(cramped_vllm, 12, ["abort"], max_tokens=40)
    responses = await asyncio.gather(*long_ones)
    assert any(len(response.spans) > 1 for response in responses)
    for response in responses:
        assert len(response.token_ids) == 400
        assert_parity(response, cramped_vllm.models)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt_ids": [0, models.VOCAB_SIZE]}, "prompt_ids: token id 320"),
        ({"stop_token_ids": [9999]}, "stop_token_ids: token id 9999"),
        ({"fields": {"generated_ids": [999]}}, "generated_ids: token id 999"),
        ({"prompt_ids": [5] * models.CONTEXT}, "prompt is too long: 8192 tokens"),
        ({"max_tokens": models.CONTEXT}, "max_tokens: .* 8192 > 8192"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens: 3"),
        ({"max_tokens": 2, "fields": {"generated_ids": [5, 6, 7]}}, "generated_ids: 3 tokens"),
        ({"fields": {"min_version": 2**60}}, "below min_version"),
    ],
)
async def test_a_request_that_cannot_be_served_is_refused_with_the_cause(bench, arguments, cause):
    with pytest.raises(BatonError, match=cause):
        await bench.start(**arguments)
    assert len(bench.replica.jobs) == 0
