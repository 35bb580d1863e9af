"""Grammars for real chat templates, walked by a sampler that knows nothing."""

import random
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch

from baton.model.prompts import PromptEncoder
from baton.serving.api.chat import ChatRequest
from baton_rollout.engines.logit_rules import LogitRules, RuleState
from baton_rollout.grammars import Grammars
from tests.support.chat_models import ENDS, save_with_template

ANSWER = {
    "type": "object",
    "properties": {"name": {"const": "add"}},
    "required": ["name"],
    "additionalProperties": False,
}
ARGUMENTS = {
    "properties": {"a": {"$ref": "#/$defs/small"}},
    "$defs": {"small": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": ARGUMENTS}} for name in ("add", 'odd "one"')]


@pytest.mark.parametrize("template", sorted(ENDS))
def test_any_walk_through_the_grammar_is_an_answer_or_a_call(template, tmp_path):
    prompts = PromptEncoder(save_with_template(template, tmp_path))
    tokenizer, chat_format, chooser = prompts.tokenizer, prompts.chat_format, random.Random(0)
    grammars, left_out = Grammars(tokenizer, len(tokenizer), prompts.end_ids), prompts.unmarked_ids(chat_format)
    response_format = {"type": "json_schema", "json_schema": {"schema": ANSWER}}
    request = ChatRequest(messages=[{"role": "user", "content": "Hi"}], tools=TOOLS, response_format=response_format)
    [[generate]] = request.choices("id")
    opened = prompts.opened_by(prompts.encode([{"role": "user", "content": "Hi"}]), chat_format)
    grammar = grammars.write(generate.sampling_params.structured_outputs, chat_format, bool(opened))
    closing, kinds = tokenizer.encode(chat_format.markers.closing, add_special_tokens=False), set()
    for _ in range(30):
        matcher, token_ids = grammars.matcher(grammar), []
        while not token_ids or token_ids[-1] not in prompts.end_ids:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            is_done_thinking = len(allowed) > 100 and chooser.random() < 0.2 and matcher.validate_tokens(closing)
            token_ids += (step := closing if is_done_thinking else [chooser.choice(allowed)])
            assert step[0] in prompts.end_ids or matcher.consume_tokens(step), matcher.get_error()
        text = opened + tokenizer.decode([token for token in token_ids if token not in left_out])
        reasoning, content, calls = request.message_stream(SimpleNamespace(chat_format=chat_format), "auto").feed(
            text, True
        )
        assert (len(calls), content) in [(0, '{"name": "add"}'), (1, "")], text
        for call in calls:
            jsonschema.validate(call.arguments, ARGUMENTS)
        kinds |= {"call" if calls else "answer", *(["reasoning"] if reasoning else [])}
    assert kinds == {"call", "answer", *(["reasoning"] if chat_format.reasoning else [])}


def processor_for_cuda(rules, token_ids):
    """Its slot 1 has the rules, and its slot 0 had them for an earlier request. Each prompt has four tokens."""
    from baton_rollout.engines.vllm_logit_rules import SlotProcessor, options_for

    requests = SimpleNamespace(
        prompt_len=SimpleNamespace(np=np.array([4, 4])), all_token_ids=SimpleNamespace(gpu=token_ids.repeat(2, 1))
    )
    processor = SlotProcessor(None, requests)
    for slot in (0, 1):
        assert processor.add_request(slot, SimpleNamespace(**options_for(rules, [])))
    assert not processor.add_request(0, SimpleNamespace(extra_args=None))
    return processor


def step_of(slots, length):
    return SimpleNamespace(idx_mapping_np=np.array(slots), seq_lens_upper_bound_np=np.array([length, length]))


@pytest.mark.vllm
def test_the_processor_for_cuda_follows_slots_as_rows_move():
    token_ids = [0, 50, 7, 8, 7, 9, 9, 50]
    rules = LogitRules(1.2, 0.5, 0.1, None, earlier=2)
    processor = processor_for_cuda(rules, torch.tensor(token_ids, dtype=torch.int32))
    for length in range(3, len(token_ids)):
        slots, logits = [length % 2, 1 - length % 2], torch.randn(2, 320)
        expected = logits.clone()
        if length >= 4:
            RuleState(rules, token_ids[:4]).apply(expected[slots.index(1)], token_ids[4:length])
        assert torch.equal(processor.apply(logits, step_of(slots, length)), expected)


@pytest.mark.vllm
@pytest.mark.parametrize("forced_ids", [(), (5, 6, 7, 8)])
def test_the_processor_for_cuda_reads_nothing_from_the_device(forced_ids):
    """A meta tensor has no values, so reading one raises."""
    rules = LogitRules(1.2, 0.5, 0.1, 'start: "a"', earlier=2, forced_ids=forced_ids)
    processor = processor_for_cuda(rules, torch.empty(8, dtype=torch.int32, device="meta"))
    for length in range(4, 8):
        logits = torch.empty(2, 320, device="meta")
        assert processor.apply(logits, step_of([0, 1], length)) is logits


@pytest.mark.vllm
@pytest.mark.parametrize("earlier", [0, 3])
def test_a_grammar_needs_no_logits_processor(earlier):
    from baton_rollout.engines.vllm_logit_rules import SlotProcessor, options_for

    options = options_for(LogitRules(1.2, 0, 0, 'start: "a"', earlier), [1])
    assert options["structured_outputs"] is not None
    assert not SlotProcessor(None, None).add_request(0, SimpleNamespace(**options))
