"""The official client against real replicas, one on each engine."""

import json
import signal
from types import SimpleNamespace

import httpx
import openai
import pytest
import torch
import transformers

from baton import Span
from tests.support import models, parity
from tests.support.services import HTTP

pytestmark = [pytest.mark.slow, pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

HELLO = [{"role": "user", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
ENDLESS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module", autouse=True)
def untaught(fleet):
    """Another module may have left a model that gives one answer only."""
    fleet.publish()


@pytest.fixture
def client(fleet):
    connection = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{fleet.balancer.url}/v1", api_key="x", max_retries=0, http_client=connection
    ) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(tool_user):
    return transformers.AutoTokenizer.from_pretrained(tool_user)


def as_generation(*parts):
    """From one choice or event, or from all the chunks of one."""
    parts = [part if isinstance(part, dict) else part.model_dump() for part in parts]
    spans = []
    for span in (Span(**each) for part in parts for each in part["spans"]):
        if spans and (spans[-1].version, spans[-1].replica) == (span.version, span.replica):
            assert spans[-1].end == span.start
            span = Span(**vars(span) | {"start": spans.pop().start})
        spans.append(span)
    joined = {name: [value for part in parts for value in part[name]] for name in ("token_ids", "log_probs")}
    return SimpleNamespace(
        prompt_ids=parts[-1].get("prompt_token_ids") or parts[-1]["prompt_ids"], spans=spans, **joined
    )


def test_a_chat_has_choices_usage_and_what_training_needs(client, fleet, tokenizer):
    [model] = client.models.list()
    reply = client.chat.completions.create(model="any", messages=HELLO, n=3, max_completion_tokens=9, **ENDLESS)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert client.models.retrieve("org/name").id == reply.model == model.id == fleet.model
    prompt_ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt_ids), 27)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 3
    for index, choice in enumerate(reply.choices):
        assert (choice.index, choice.finish_reason, choice.prompt_token_ids) == (index, "length", prompt_ids)
        assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
        parity.assert_parity(as_generation(choice), fleet.models)


def test_the_likeliest_tokens_are_the_models_on_both_engines(client, fleet):
    seen = set()
    for number in range(4):
        reply = client.completions.create(model="m", prompt=[0, 40 + number], logprobs=3, max_tokens=4, **ENDLESS)
        openai.types.Completion.model_validate(reply.to_dict())
        [choice] = reply.choices
        [span] = choice.spans
        seen.add(span["replica"])
        with torch.no_grad():
            logits = fleet.models[span["version"]](torch.tensor([choice.prompt_token_ids + choice.token_ids])).logits
        best = logits[0, 1:-1].log_softmax(-1).topk(1).values[:, 0].tolist()
        assert [max(top.values()) for top in choice.logprobs.top_logprobs] == pytest.approx(best, abs=1e-3)
        assert choice.logprobs.token_logprobs == choice.log_probs
    assert seen == {"r0", "r1"}
    [choice] = client.chat.completions.create(
        model="m", messages=HELLO, logprobs=True, top_logprobs=5, temperature=0
    ).choices
    for token, log_prob in zip(choice.logprobs.content, choice.log_probs, strict=True):
        assert len(token.top_logprobs) == 5
        assert (token.bytes, token.logprob) == (token.top_logprobs[0].bytes, log_prob)


def test_a_batch_of_prompts_streams_with_usage(client):
    settings = {"model": "m", "prompt": ["one", "three"], "n": 2, "temperature": 0, "logprobs": 0, **ENDLESS}
    whole = client.completions.create(**settings)
    *chunks, last = client.completions.create(**settings, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == 4 * 16
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [at for each in own for at in each.logprobs.text_offset] == choice.logprobs.text_offset
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]


def test_template_arguments_reach_the_template(client, tokenizer):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    [choice] = client.chat.completions.create(model="m", messages=parts, extra_body=extra, stop=None).choices
    assert tokenizer.decode(choice.prompt_token_ids) == "<s>system: ab</s>\nassistant: (brief) "


def test_an_agent_calls_a_tool_and_reads_its_result(client, fleet, tokenizer):
    call = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    first = "<s>tools: add\nuser: hello</s>\nassistant: "
    second = f"{first}So.{call}</s>\ntool: 3</s>\nassistant: "
    answers = {first: f"So.{call}", second: "It is 3€. Bye"}
    lessons = {tuple(tokenizer.encode(prompt, add_special_tokens=False)): text for prompt, text in answers.items()}
    fleet.publish(models.taught(fleet.models[0], lessons))
    settings = {"model": "m", "tools": TOOLS, "temperature": 0, "max_tokens": 100}

    [whole] = client.chat.completions.create(messages=HELLO, **settings).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(messages=HELLO, stream=True, **settings):
        state.handle_chunk(openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict()))
    for choice in (whole, state.get_final_completion().choices[0]):
        [called] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.role, choice.message.content) == ("tool_calls", "assistant", "So.")
        assert (called.function.name, json.loads(called.function.arguments)) == ("add", {"a": 1})
        chat = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": called.id, "content": "3"}]
        chunks = list(client.chat.completions.create(messages=chat, stop=". B", stream=True, **settings))
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "It is 3€"
        assert chunks[-1].choices[0].finish_reason == "stop"
    [plain] = client.chat.completions.create(messages=HELLO, tool_choice="none", **settings).choices
    assert (plain.message.content, plain.message.tool_calls) == (f"So.{call}", None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("settings", "param"),
    [
        ({"n": 129}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 9000}, "max_tokens"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "stop"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"tools": [{"type": "function"}]}, "tools.0"),
        ({"extra_body": {"typo": 1}}, "typo"),
        ({"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}}, "chat_template_kwargs"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://x"}}]}]},
            "images.0",
        ),
    ],
)
def test_a_refusal_has_openais_shape_and_names_the_field(client, settings, param, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**{"model": "m", "messages": HELLO, "stream": stream} | settings)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


def test_an_aborted_stream_ends_with_what_it_has(client, fleet):
    extra = {"ignore_eos": True, "request_id": "mine"}
    stream = client.chat.completions.create(
        model="m", messages=HELLO, max_tokens=8000, n=2, stream=True, extra_body=extra
    )
    assert next(stream).id == "mine"
    with pytest.raises(openai.ConflictError):
        client.chat.completions.create(model="m", messages=HELLO, n=2, extra_body=extra)
    HTTP.post(f"{fleet.balancer.url}/abort", json={"request_id": "mine"})
    ends = [(each.finish_reason, each.stop_reason) for chunk in stream for each in chunk.choices if each.finish_reason]
    assert ends == [("length", "aborted")] * 2


def test_the_clients_stream_helper_puts_several_choices_together(client):
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(model="m", messages=HELLO, n=12, logprobs=True, stream=True, **ENDLESS):
        state.handle_chunk(chunk)
    choices = state.current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [6] * 12
    assert not any(hasattr(choice, "token_ids") for choice in choices)  # It would keep only one chunk's.


def chat_stream(client, fleet):
    extra = {"ignore_eos": True, "request_id": "chat_stream"}
    for chunk in client.chat.completions.create(
        model="m", messages=HELLO, max_tokens=8000, stream=True, extra_body=extra
    ):
        if chunk.choices[0].delta.role is None:
            yield chunk.choices[0].model_dump() | {"text": chunk.choices[0].delta.content}


def native_stream(client, fleet):
    settings = {"max_tokens": 8000, "ignore_eos": True}
    body = {"request_id": "native_stream", "prompt": "hi", "stream": True, "sampling_params": settings}
    with httpx.stream("POST", f"{fleet.balancer.url}/generate", json=body, timeout=120, trust_env=False) as reply:
        assert reply.headers["content-type"] == "text/event-stream"
        yield from (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))


@pytest.mark.parametrize("route", [chat_stream, native_stream])
def test_a_stream_passes_through_an_update_and_a_failover_without_a_seam(client, fleet, tokenizer, route):
    stream = route(client, fleet)
    parts = [next(stream)]
    fleet.publish()
    while parts[-1]["spans"][-1]["version"] != max(fleet.models):
        parts.append(next(stream))
    home = fleet.replicas[parts[-1]["spans"][-1]["replica"]]
    home.signal(signal.SIGSTOP)
    try:
        while parts[-1]["spans"][-1]["replica"] == home.id:
            parts.append(next(stream))
        HTTP.post(f"{fleet.balancer.url}/abort", json={"request_id": route.__name__})
    finally:
        home.signal(signal.SIGCONT)
    parts += stream
    fleet.wait_serving(home)

    generation = as_generation(*parts)
    parity.assert_parity(generation, fleet.models)
    assert len({span.version for span in generation.spans}) == 2
    decoded = tokenizer.decode(generation.token_ids, skip_special_tokens=True)
    assert "".join(part["text"] for part in parts).rstrip("\ufffd") == decoded.rstrip("\ufffd")
    tag = f'request_id="{route.__name__}"'
    assert fleet.balancer.log.count(f"{tag} goes on after") >= 2
    assert any(f"{tag} left=interrupted" in replica.log for replica in fleet.replicas.values())
