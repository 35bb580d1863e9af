"""The chat formats side by side: the same conversation gives the same request, and a reply the same parts."""

import base64

import anthropic
import openai
import pydantic

from baton.model.chat_format import THINK, ChatFormat
from baton.serving.api.base import Reply
from baton.serving.api.chat import ChatRequest
from baton.serving.api.messages import MessagesRequest
from baton.serving.api.responses import ResponsesRequest
from baton.serving.call import Call, Delta
from baton.v1.rollout_pb2 import GenerateResponse

IMAGE = base64.b64encode(b"picture").decode()
URL, SCHEMA = f"data:image/png;base64,{IMAGE}", {"type": "object"}
FUNCTION = {"name": "f", "description": "Does.", "parameters": SCHEMA}
ROUTES = {"/v1/chat/completions": ChatRequest, "/v1/responses": ResponsesRequest, "/v1/messages": MessagesRequest}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            {"role": "system", "content": "Be kind."},
            {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "Q"}],
            },
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "content": "So.",
                "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"a": 1}'}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "3"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "reasoning_effort": "low",
        "max_tokens": 9,
    },
    "/v1/responses": {
        "instructions": "Be kind.",
        "input": [
            {
                "role": "user",
                "content": [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "Q"}],
            },
            {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "So.", "annotations": []}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a": 1}'},
            {"type": "function_call_output", "call_id": "c", "output": "3"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "max_output_tokens": 9,
    },
    "/v1/messages": {
        "system": "Be kind.",
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "image", "source": {"type": "base64", "data": IMAGE}},
                    {"type": "text", "text": "Q"},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    {"type": "text", "text": "So.", "cache_control": {"type": "ephemeral"}},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "3"}]},
        ],
        "tools": [{"name": "f", "description": "Does.", "input_schema": SCHEMA}],
        "output_config": {"effort": "low"},
        "max_tokens": 9,
    },
}
TEXT = '<think> Hm, so. </think>Well.<tool_call>{"name": "f", "arguments": {"a": 2}}</tool_call>'


def test_a_conversation_means_the_same_in_every_format():
    chat, *others = (ROUTES[path].parse(body).choices("id")[0][0].model_dump() for path, body in BODIES.items())
    assert others == [chat] * (len(BODIES) - 1)
    assert (chat["images"], chat["messages"][1]["content"]) == ([b"picture"], "<image>Q")
    assert chat["chat_template_kwargs"] == {"reasoning_effort": "low", "enable_thinking": True}


def answered(path):
    """The whole answer, and the events of the same reply when it comes a character at a time."""
    call = Call.ended_with(GenerateResponse(text=TEXT, stop_reason="stop"), ChatFormat(reasoning=THINK))
    whole, stream = (ROUTES[path].parse(BODIES[path]).answer(Reply("id", [call], lambda: "m")) for _ in range(2))
    events = list(stream.opening_events())
    for at, character in enumerate(TEXT, 1):
        events += stream.events(0, Delta(call, 0, 0, character, is_last=at == len(TEXT)))
    return whole.whole([Delta.all_of(call)]), [*events, *stream.closing_events()]


def test_a_response_has_items_for_reasoning_text_and_calls():
    whole, events = answered("/v1/responses")
    events = pydantic.TypeAdapter(list[openai.types.responses.ResponseStreamEvent]).validate_python(events)
    for response in (openai.types.responses.Response.model_validate(whole), events[-1].response):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text, call.arguments) == ("Hm, so.", "Well.", '{"a": 2}')
    assert "".join(each.delta for each in events if each.type == "response.reasoning_text.delta") == "Hm, so."


def test_a_message_has_blocks_for_thinking_text_and_calls():
    whole, events = answered("/v1/messages")
    thinking, text, call = anthropic.types.Message.model_validate(whole).content
    assert (thinking.thinking, text.text, call.input) == ("Hm, so.", "Well.", {"a": 2})
    events = pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(events)
    deltas = [(each.index, each.delta) for each in events if each.type == "content_block_delta"]
    assert "".join(delta.thinking for index, delta in deltas if index == 0) == "Hm, so."
    assert events[-2].delta.stop_reason == "tool_use"
