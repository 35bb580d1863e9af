"""Batches of tokens, made of vLLM's own step messages, keep each token's version and lose none."""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from baton_rollout.engines import EngineRequest, Recorded
from baton_rollout.engines.vllm_outputs import Outputs

pytestmark = pytest.mark.vllm


def step_output(name, token_ids, ends=False):
    from vllm.v1.engine import EngineCoreOutput, FinishReason
    from vllm.v1.outputs import LogprobsLists

    ids = np.array([[token, 7, 8] for token in token_ids])
    scores = LogprobsLists(ids, -ids.astype(np.float32), np.ones(len(ids)))
    return EngineCoreOutput(f"{name}-suffix", token_ids, scores, finish_reason=FinishReason.LENGTH if ends else None)


def outputs_for(count):
    states = {f"{name}-suffix": SimpleNamespace(external_req_id=str(name)) for name in range(count)}
    processor, listener = mock.Mock(request_states=states), mock.Mock()
    seen_by_vllm, outputs = processor.process_outputs, Outputs(processor, listener)
    for name in range(count):
        outputs.expect(EngineRequest(name, [0], None, 999, 0, frozenset(), 1.0, 1.0, 0, None, top_logprobs=name % 3))
    return outputs, processor.process_outputs, listener, seen_by_vllm


@pytest.mark.parametrize("seed", range(5))
def test_wherever_the_flushes_fall_each_token_keeps_its_version_and_its_scores(seed):
    chance, (outputs, step, listener, _) = random.Random(seed), outputs_for(4)
    made, version = {name: [] for name in range(4)}, 0
    for _ in range(200):
        version += chance.random() < 0.1
        tokens = {
            name: chance.choices(range(10, 99), k=chance.choice([1, 1, 3])) for name in chance.sample(range(4), 3)
        }
        step([step_output(*each) for each in tokens.items()], 0.0, None, weight_version=str(version))
        for name, token_ids in tokens.items():
            made[name] += [(token, -token, version) for token in token_ids]
        if chance.random() < 0.2:
            outputs.flush()
    outputs.flush()
    passed_on = {name: [] for name in made}
    for name, token_ids, log_probs, version, likeliest, _ in (call.args for call in listener.on_tokens.mock_calls):
        passed_on[name] += [(*each, version) for each in zip(token_ids, log_probs, strict=True)]
        assert likeliest == [[(7, -7), (8, -8)][: name % 3]] * len(token_ids) * bool(name % 3)
    assert passed_on == made
    assert listener.on_tokens.call_count < 300


def test_vllm_sees_a_requests_first_and_last_step_and_a_cancelled_one_gains_nothing():
    outputs, step, listener, seen_by_vllm = outputs_for(2)
    outputs.forget(1)
    for token in (11, 12, 13):
        step([step_output(0, [token], ends=token == 13), step_output(1, [20])], 0.0, None, weight_version="0")
    seen = [[each.new_token_ids[0] for each in call.args[0]] for call in seen_by_vllm.mock_calls]
    assert seen == [[11, 20], [20], [13, 20]]
    listener.on_tokens.assert_not_called()
    outputs.flush()
    listener.on_tokens.assert_called_once_with(0, [11, 12, 13], [-11, -12, -13], 0, [], Recorded())
