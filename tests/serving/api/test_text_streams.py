"""Text that is streamed equals the whole response, wherever it is cut: stop strings and tool calls."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.model.chat_format import THINK, ChatFormat, Markers
from baton.model.tool_calls import PARSERS, ToolCall
from baton.serving.api.message_stream import MessageStream, ToolStream
from baton.serving.api.native import NativeAnswer
from baton.serving.call import Call, DeltaReader
from baton.v1.rollout_pb2 import GenerateRequest, Progress
from baton_rollout.text import TextStream, TokenBytes
from tests.support.models import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
CALL = ToolCall("weather", {"city": "007", "days": 2})
AS_JSON = json.dumps({"name": CALL.name, "arguments": CALL.arguments})
AS_XML = "<function=weather>\n<parameter=city>\n007\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
AS_PYTHON = "[weather(city='007', days=2)]"


@pytest.mark.parametrize(
    ("parser", "text", "content", "calls"),
    [
        ("hermes", f"Look.\n<tool_call>\n{AS_JSON}\n</tool_call>\n<tool_call>{AS_JSON}", "Look.", 2),
        ("hermes", f"<tool_call>{AS_JSON}</think> <tool_call>{AS_JSON}", f"<tool_call>{AS_JSON}</think>", 1),
        ("hermes", f"<think><tool_call>{AS_JSON}", f"<think><tool_call>{AS_JSON}", 0),
        ("qwen_xml", f"<tool_call>\n{AS_XML}\n</tool_call>", "", 1),
        ("json", f" {AS_JSON.replace('arguments', 'parameters')}; {AS_JSON}", "", 2),
        ("json", f"[{AS_JSON}]", "", 1),
        ("pythonic", AS_PYTHON, "", 1),
    ],
)
def test_each_parser_reads_its_models_calls(parser, text, content, calls):
    assert PARSERS[parser].split(text, TOOLS) == (content, [CALL] * calls)


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize(
    "inside",
    [
        AS_JSON[:-1],
        AS_JSON.replace("weather", "other"),
        AS_JSON.replace("2", "NaN"),
        '{"name": ["weather"]}',
        '{"name": "weather", "arguments": "\\ud800"}',
        "[" * 5000,
        "[weather(city=open('x'))]",
        "[weather(city={1})]",
        "[]",
    ],
    ids=range(9),
)
def test_what_is_no_call_stays_text(parser, inside):
    for text in (inside, f"a <tool_call>{inside}</tool_call> "):
        assert PARSERS[parser].split(text, TOOLS) == (text, [])


FRAGMENTS = ["<tool_call>", "</tool_call>", "<tool", "<", AS_JSON, AS_XML, AS_PYTHON, " ", "\n", "word", "{", "["]
FRAGMENTS += ["<think>", "</think>", "</th", "[TOOL_CALLS]", "to=functions.weather<|message|>{}", "<|channel|>", "to"]


@given(st.sampled_from(list(PARSERS)), st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.integers(1, 9))
def test_streamed_content_and_calls_equal_the_whole(parser, text, size):
    stream = ToolStream(PARSERS[parser], TOOLS)
    parts = [stream.feed(text[at : at + size], is_last=False) for at in range(0, len(text), size)]
    last, calls = stream.feed("", is_last=True)
    assert ("".join(content for content, _ in parts) + last, calls) == PARSERS[parser].split(text, TOOLS)


@given(st.text("ab€ ", min_size=1), st.lists(st.text("ab€ ", min_size=1, max_size=4), max_size=3), st.integers(1, 4))
def test_no_part_of_a_stop_string_is_streamed(text, stop, read_every):
    call = Call(GenerateRequest(sampling_params={"stop": stop}))
    feed, decoder, pieces = DeltaReader(call), TextStream(TOKENIZER, stop), []
    for count, token in enumerate(TOKENIZER.encode(text, add_special_tokens=False)):
        characters, trim = decoder.feed(token)
        call.add_progress(Progress(version=count // 3, token_ids=[token], text=characters, trim=trim), "r0")
        if trim:
            break
        if count % read_every == 0:
            pieces.append(feed.take())
    whole = call.response("stop")
    pieces.append(feed.take())
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
    spans = [span for piece in pieces for span in piece.spans]
    assert [(at, span["version"]) for span in spans for at in range(span["start"], span["end"])] == [
        (at, at // 3) for at in range(len(whole.token_ids))
    ]


@given(st.text(st.characters(codec="utf-8")))
def test_the_bytes_of_tokens_join_to_their_text(text):
    token_ids = TOKENIZER.encode(text + "</s>", add_special_tokens=False)
    assert b"".join(map(TokenBytes(TOKENIZER), token_ids)).decode() == text + "</s>"


@given(st.text(st.sampled_from("a€\n\r\x85\u2028\u2029\x1c\\")))
def test_an_event_is_one_line_for_any_client(text):
    line, blank = NativeAnswer(None).encode([{"text": text}]).decode().splitlines()
    assert (json.loads(line.removeprefix("data: ")), blank) == ({"text": text}, "")


@given(
    st.sampled_from([THINK, Markers("<think>", "</think>", "<|channel|>")]),
    st.lists(st.sampled_from(FRAGMENTS)).map("".join),
    st.sampled_from(["", "<think>", " <think>a</think>"]),
    st.integers(1, 9),
)
def test_streamed_reasoning_equals_the_whole(markers, text, start, size):
    text, chat_format = start + text, ChatFormat(reasoning=markers)
    stream, whole = (MessageStream(chat_format, chat_format.parser, TOOLS) for _ in range(2))
    parts = [stream.feed(text[at : at + size], False) for at in range(0, len(text), size)] + [stream.feed("", True)]
    reasoning, content, calls = zip(*parts, strict=True)
    assert ("".join(reasoning), "".join(content), calls[-1]) == whole.feed(text, True)
