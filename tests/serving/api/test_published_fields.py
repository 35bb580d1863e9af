"""A published field of OpenAI's or Anthropic's API is refused only if it would change a token."""

import pytest
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from baton.model.chat_format import ChatFormat
from baton.model.prompts import PromptEncoder
from baton.serving.api.base import Reply
from baton.serving.api.chat import ChatRequest
from baton.serving.api.completions import CompletionRequest
from baton.serving.api.messages import MessagesRequest
from baton.serving.api.responses import ResponsesRequest
from baton.serving.call import Call, Delta
from baton.v1.rollout_pb2 import GenerateResponse
from tests.support.chat_models import ENDS, save_with_template

HI = [{"role": "user", "content": "hi"}]
HEADERS = {"betas", "user_profile_id", "workspace_id"}


@pytest.mark.parametrize(
    ("ours", "theirs", "change_tokens"),
    [
        (
            ChatRequest,
            chat_params.CompletionCreateParamsStreaming,
            {"functions", "function_call", "web_search_options"},
        ),
        (CompletionRequest, completion_params.CompletionCreateParamsStreaming, set()),
        (ResponsesRequest, response_create_params.ResponseCreateParamsStreaming, {"prompt"}),
        (MessagesRequest, message_create_params.MessageCreateParamsStreaming, {"compaction"}),
    ],
)
def test_every_field_of_the_official_clients_is_known(ours, theirs, change_tokens):
    assert theirs.__annotations__.keys() - ours.model_fields.keys() - HEADERS <= change_tokens


def request_of(kind, fields):
    [[request]] = kind.parse(fields).choices("id")
    return request


CACHED = [
    {"role": "user", "content": [{"type": "text", "text": "hi", "prompt_cache_breakpoint": {"mode": "explicit"}}]}
]
REDACTED = [{"role": "user", "content": [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "hi"}]}]
CLEARED = [{"role": "system", "content": "Once.", "clear_at": "next_user_message"}, *HI]


@pytest.mark.parametrize(
    ("kind", "plain", "hints"),
    [
        (ChatRequest, "messages", {"store": True, "stream_options": {"include_obfuscation": True}, "messages": CACHED}),
        (ResponsesRequest, "input", {"store": True, "truncation": "auto", "max_tool_calls": 1, "top_logprobs": 2}),
        (MessagesRequest, "messages", {"context_management": {"edits": []}, "mcp_servers": [], "messages": REDACTED}),
        (MessagesRequest, "messages", {"thread": {"type": "create"}, "messages": CLEARED}),
    ],
)
def test_hints_leave_the_request_as_it_is(kind, plain, hints):
    assert request_of(kind, {plain: HI} | hints) == request_of(kind, {plain: HI})


def test_a_forced_call_may_come_with_stop_strings():
    tools = [{"type": "function", "function": {"name": "f"}}]
    fields = {"messages": HI, "tools": tools, "tool_choice": "required", "stop": ["Observation:"]}
    assert request_of(ChatRequest, fields).sampling_params.structured_outputs.tools == tools


def test_a_tool_in_a_namespace_is_offered_called_and_sent_back_under_one_name():
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}]
    body = ResponsesRequest.parse({"input": HI, "tools": tools})
    text = '<tool_call>{"name": "files__read", "arguments": {}}</tool_call>'
    call = Call.ended_with(GenerateResponse(text=text, stop_reason="stop"), ChatFormat())
    [item] = body.answer(Reply("id", [call], str)).whole([Delta.all_of(call)])["output"]
    assert (item["namespace"], item["name"]) == ("files", "read")
    again = request_of(ResponsesRequest, {"input": [*HI, item], "tools": tools})
    assert again.messages[1].tool_calls[0]["function"]["name"] == again.tools[0]["function"]["name"] == "files__read"


@pytest.mark.parametrize("template", sorted(ENDS.keys() - {"mistral_v3"}))  # That one takes none at all.
def test_a_system_message_reaches_the_model_from_any_place(template, tmp_path):
    encoder = PromptEncoder(save_with_template(template, tmp_path))
    roles = ["system", "system", "user", "system", "assistant", "system", "user", "system"]
    chat = [{"role": role, "content": f"Text{number}"} for number, role in enumerate(roles)]
    text = encoder.render(encoder.chat_format.fitted(chat))
    assert all(message["content"] in text for message in chat)
