"""Real clients, given only a base URL and a key, against a replica on each engine."""

import asyncio
import json
import signal
from typing import Literal

import agents
import anthropic
import jsonschema
import openai
import pydantic
import pytest
import torch
import transformers
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI

from tests.serving.api.test_openai import HELLO, as_generation
from tests.support import models, parity
from tests.support.services import HTTP
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.vllm, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
PARAMETERS = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_old: bool


def add(a: int) -> str:
    """Adds two."""
    return str(a + 2)


@pytest.fixture(scope="module")
def tokenizer(tool_user):
    return transformers.AutoTokenizer.from_pretrained(tool_user)


@pytest.fixture(scope="module")
def taught(fleet, tokenizer):
    first = "<s>tools: add\nuser: hello</s>\nassistant: "
    answers = {
        "<s>user: hello</s>\nassistant: ": "Hi €!",
        first: CALL,
        f"{first}{CALL}</s>\ntool: 3</s>\nassistant: ": "3.",
        f"{first}{CALL}</s>\ntool: cat</s>\nassistant: ": '{"kind": "cat", "is_old": true}',
    }
    lessons = {tuple(tokenizer.encode(prompt, add_special_tokens=False)): text for prompt, text in answers.items()}
    model = models.taught(fleet.models[0], lessons)
    with torch.no_grad():  # Clients sample at temperature 1 by default, so the model must be all but certain.
        model.model.norm.weight *= 8
    return model


@pytest.fixture(autouse=True)
def served(fleet, taught, monkeypatch):
    if fleet.models[max(fleet.models)] is not taught:
        fleet.publish(taught)
    variables = {"OPENAI_BASE_URL": f"{fleet.balancer.url}/v1", "ANTHROPIC_BASE_URL": fleet.balancer.url}
    variables |= {"OPENAI_API_KEY": "x", "ANTHROPIC_API_KEY": "x", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    for name, value in (variables | {"LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false"}).items():
        monkeypatch.setenv(name, value)
    agents.set_tracing_disabled(True)


BUDGET = {"model": "m", "max_tokens": 100}


def test_openai_chat_gets_a_typed_answer_and_forced_calls():
    chat = openai.OpenAI().chat.completions
    assert isinstance(chat.parse(messages=HELLO, response_format=Pet, **BUDGET).choices[0].message.parsed, Pet)
    tools = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("add", "sub")]
    named = {"type": "function", "function": {"name": "sub"}}
    for choice, names in [("required", {"add", "sub"}), (named, {"sub"})]:
        [reply] = chat.create(messages=HELLO, tools=tools, tool_choice=choice, verbosity="low", **BUDGET).choices
        [call] = reply.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
        assert (call.function.name in names, reply.finish_reason) == (True, "tool_calls")
        assert [span["constrained"] for span in reply.spans] == [True]


def test_effort_and_a_begun_reply_reach_the_template(tokenizer):
    def prompt_of(messages, **settings):
        [choice] = openai.OpenAI().chat.completions.create(model="m", messages=messages, **settings).choices
        return tokenizer.decode(choice.prompt_token_ids)

    assert prompt_of(HELLO, reasoning_effort="none").endswith("assistant: (brief) ")
    assert prompt_of(HELLO, reasoning_effort="high").endswith("assistant: ")
    begun = [*HELLO, {"role": "assistant", "content": "Hi"}]
    assert prompt_of(begun, extra_body={"continue_final_message": True}).endswith("assistant: Hi")
    assert anthropic.Anthropic().messages.create(messages=begun, **BUDGET).content[0].text == " €!"


def test_prompt_logprobs_are_the_models_on_both_engines(fleet, taught):
    seen = set()
    for number in range(4):
        prompt = [0, *torch.randint(3, 250, (300,), generator=torch.Generator().manual_seed(number)).tolist()]
        for _ in range(2):  # The second time, the prompt is in the engine's cache.
            reply = openai.OpenAI().completions.create(model="m", prompt=prompt, extra_body={"prompt_logprobs": 1})
            [choice], log_probs = reply.choices, taught(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
            seen.add(choice.spans[0]["replica"])
            first, *others = choice.prompt_logprobs
            assert first is None
            for token, entry, row in zip(prompt[1:], others, log_probs, strict=True):
                assert entry[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=5e-3)
                assert entry[str(token)]["rank"] == pytest.approx((row >= row[token]).sum().item(), abs=1)
                assert max(each["logprob"] for each in entry.values()) == pytest.approx(row.max().item(), abs=5e-3)
    assert seen == {"r0", "r1"}


def test_openai_responses(fleet):
    responses, budget = openai.OpenAI().responses, {"model": "m", "max_output_tokens": 100}
    whole = responses.create(input="hello", text={"verbosity": "low"}, **budget)
    openai.types.responses.Response.model_validate(whole.to_dict())
    assert (whole.output_text, whole.status, whole.usage.output_tokens) == ("Hi €!", "completed", len(whole.token_ids))
    parity.assert_parity(as_generation(whole), fleet.models)
    assert responses.create(input="hello", model="m", max_output_tokens=2).status == "incomplete"

    tools, history = [{"type": "function", "name": "add", "parameters": PARAMETERS}], list(HELLO)
    for expected in ("", "3."):
        with responses.stream(input=history, tools=tools, **budget) as stream:
            events = list(stream)
            final = stream.get_final_response()
        assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == expected
        assert [each.sequence_number for each in events] == list(range(len(events)))
        history += final.output
        for call in (each for each in final.output if each.type == "function_call"):
            history.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": add(**json.loads(call.arguments))}
            )
    assert isinstance(responses.parse(input="hello", text_format=Pet, **budget).output_parsed, Pet)
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        responses.create(input="more", previous_response_id=whole.id, **budget)


def test_anthropic(fleet):
    messages = anthropic.Anthropic().messages
    whole = messages.create(messages=HELLO, **BUDGET)
    anthropic.types.Message.model_validate(whole.to_dict())
    assert (whole.content[0].text, whole.stop_reason) == ("Hi €!", "end_turn")
    parity.assert_parity(as_generation(whole), fleet.models)
    stopped = messages.create(messages=HELLO, stop_sequences=["?", "€"], **BUDGET)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Hi ", "stop_sequence", "€")

    tools = [{"name": "add", "input_schema": PARAMETERS}]
    with messages.stream(messages=HELLO, tools=tools, **BUDGET) as stream:
        called = stream.get_final_message()
    [call] = called.content
    assert (called.stop_reason, call.name, call.input) == ("tool_use", "add", {"a": 1})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": add(**call.input)}
    history = [*HELLO, {"role": "assistant", "content": called.content}, {"role": "user", "content": [result]}]
    with messages.stream(messages=history, tools=tools, **BUDGET) as stream:
        assert "".join(stream.text_stream) == "3."
    assert isinstance(messages.parse(messages=HELLO, output_format=Pet, **BUDGET).parsed_output, Pet)
    with pytest.raises(anthropic.BadRequestError, match="max_tokens") as refusal:
        messages.create(messages=HELLO, model="m", max_tokens=9000)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")


async def test_openai_agents():
    def agent(**options):  # The replicas here have a default budget of six tokens.
        return agents.Agent("a", model_settings=agents.ModelSettings(max_tokens=100), **options)

    assert (await agents.Runner.run(agent(), "hello")).final_output == "Hi €!"
    streamed = agents.Runner.run_streamed(agent(tools=[agents.function_tool(add)]), "hello")
    names = [event.name async for event in streamed.stream_events() if event.type == "run_item_stream_event"]
    assert (names, streamed.final_output) == (["tool_called", "tool_output", "message_output_created"], "3.")
    tool = agents.function_tool(lambda a: "cat", name_override="add", strict_mode=False)
    typed = await agents.Runner.run(agent(tools=[tool], output_type=Pet), "hello")
    assert typed.final_output == Pet(kind="cat", is_old=True)
    assert typed.new_items[0].type == "tool_call_item"
    assert isinstance((await agents.Runner.run(agent(model="m", output_type=Pet), "hello")).final_output, Pet)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(use_responses_api):
    model = ChatOpenAI(**BUDGET, use_responses_api=use_responses_api)
    assert model.invoke("hello").text == "".join(chunk.text for chunk in model.stream("hello")) == "Hi €!"
    with_tool = model.bind_tools([adder := langchain_tool(add)])
    called = with_tool.invoke("hello")
    assert with_tool.invoke([*HELLO, called, adder.invoke(called.tool_calls[0])]).text == "3."
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Pet, method=method, strict=True).invoke("hello"), Pet)


async def test_schemas_hold_through_an_update_and_a_failover(fleet):
    """`tests/fleet/test_structured.py` does the same at full size."""
    schema = {"type": "array", "items": Pet.model_json_schema() | {"additionalProperties": False}}
    schema |= {"minItems": 20, "maxItems": 20}
    response_format = {"type": "json_schema", "json_schema": {"name": "pets", "schema": schema}}
    async with openai.AsyncOpenAI() as client:
        request = {"model": "m", "messages": HELLO, "response_format": response_format, "max_tokens": 2000}
        replies = asyncio.gather(*(client.chat.completions.create(**request) for _ in range(8)))
        await until(lambda: fleet.decoding() == 8)
        await asyncio.to_thread(fleet.publish)
        frozen = fleet.replicas["r0"]
        frozen.signal(signal.SIGSTOP)
        try:
            choices = [reply.choices[0] for reply in await replies]
        finally:
            frozen.signal(signal.SIGCONT)
    fleet.wait_serving(frozen)
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    assert any(len({span["replica"] for span in choice.spans}) == 2 for choice in choices)


def anthropic_client(fleet):
    connection = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=fleet.balancer.url, api_key="x", max_retries=0, http_client=connection)


def openai_client(fleet):
    connection = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{fleet.balancer.url}/v1", api_key="x", max_retries=0, http_client=connection)


TOO_LONG = [{"role": "user", "content": "x" * 9000}]


def test_a_prompts_tokens_are_counted_even_past_the_context(fleet):
    with anthropic_client(fleet) as claude, openai_client(fleet) as gpt:
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        reply = claude.beta.messages.create(model="m", max_tokens=2, messages=HELLO, context_management=edits)
        assert claude.messages.count_tokens(model="m", messages=HELLO).input_tokens == reply.usage.input_tokens
        assert gpt.responses.input_tokens.count(model="m", input=HELLO).input_tokens == reply.usage.input_tokens
        long = claude.messages.count_tokens(model="m", messages=TOO_LONG).input_tokens
    assert 9000 < long < 9000 + reply.usage.input_tokens


def test_a_prompt_past_the_context_gets_each_apis_own_error(fleet):
    with anthropic_client(fleet) as claude, openai_client(fleet) as gpt:
        for request in ({"messages": TOO_LONG}, {"messages": HELLO, "max_tokens": 9000, "stream": True}):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 8192") as refusal:
                gpt.chat.completions.create(model="m", **request)
            assert refusal.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 8191 maximum"):
            claude.messages.create(model="m", max_tokens=2, messages=TOO_LONG)
        with pytest.raises(anthropic.BadRequestError, match=r"exceed context limit: \d+ \+ 9000 > 8192"):
            claude.messages.create(model="m", max_tokens=9000, messages=HELLO)
    stream = HTTP.post(f"{fleet.balancer.url}/v1/responses", json={"input": TOO_LONG, "stream": True})
    last = json.loads(stream.text.rpartition("data: ")[2])
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
