"""What Baton makes of real chat templates: calls, reasoning, and the ends of turns."""

import dataclasses
import functools

import openai
import pytest

from baton.model.chat_format import ChatFormat, Markers
from baton.model.prompts import PromptEncoder
from baton.model.tool_calls import ToolCall
from baton_trainer.rollouts.environments import cases
from baton_trainer.rollouts.rewards import maths
from tests.support import chat_models, models
from tests.support.chat_models import formatter_of, reply_of
from tests.support.groups import TASK
from tests.support.services import Fleet

PROPERTIES = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "When."}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells.", "parameters": PARAMETERS}}]
CALL = ToolCall("weather", {"city": "007", "days": 2})
JSON = '{"city": "007", "days": 2}'
XML = "<function=weather>\n<parameter=city>\n007\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"

# For each template: its parser, a reply that calls a tool, and what must follow that reply for the result `sunny`.
CALLS = {
    "qwen3": (
        "hermes",
        f'<think>\nHm.\n</think>\n\n<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call><|im_end|>',
        "\n<|im_start|>user\n<tool_response>\nsunny\n</tool_response><|im_end|>\n<|im_start|>assistant\n",
    ),
    "qwen3_5_think": (
        "qwen_xml",
        f"Hm.\n</think>\n\n<tool_call>\n{XML}\n</tool_call><|im_end|>",
        "\n<|im_start|>user\n<tool_response>\nsunny\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n",
    ),
    "llama3_1": (
        "json",
        f'{{"name": "weather", "parameters": {JSON}}}<|eom_id|>',
        '<|start_header_id|>ipython<|end_header_id|>\n\n"sunny"<|eot_id|>'
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "mistral_large_4": (
        "mistral",
        f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{JSON}</s>",
        "[TOOL_RESULTS]sunny[/TOOL_RESULTS]",
    ),
    "gemma4_v10": (
        "gemma",
        '<|tool_call>call:weather{city:<|"|>007<|"|>,days:2}<tool_call|><|tool_response>',
        'response:weather{value:<|"|>sunny<|"|>}<tool_response|>',
    ),
    "gptoss": (
        "harmony",
        ANALYSIS.format("Hm.")
        + f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}<|call|>",
        '<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"sunny"<|end|><|start|>assistant',
    ),
    "glm4moe": (
        "glm",
        "\n<think>Hm.</think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>007</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>",
        "\n<tool_response>\nsunny\n</tool_response><|assistant|>",
    ),
    "lfm2_2_5": (
        "lfm",
        "<|tool_call_start|>[weather(city='007', days=2)]<|tool_call_end|><|im_end|>",
        "\n<|im_start|>tool\nsunny<|im_end|>\n<|im_start|>assistant\n",
    ),
}


@pytest.fixture(scope="module")
def formatter(tmp_path_factory):
    return functools.cache(
        lambda name: formatter_of(chat_models.save_with_template(name, tmp_path_factory.mktemp(name)))
    )


def bridged(formatter, reply, messages):
    return formatter.encoder.tokenizer.decode(formatter.bridge(reply_of(formatter, reply).token_ids[-1], messages))


@pytest.mark.parametrize("name", CALLS)
def test_the_parser_follows_the_template_and_a_result_follows_one_end_of_turn(name, formatter):
    own, (parser, reply, following) = formatter(name), CALLS[name]
    assert (own.format.tool_parser, own.shows_tools) == (parser, True)
    assert own.format.calls_in(own.read(reply_of(own, reply)).to_parse, TOOLS) == [CALL]
    assert bridged(own, reply, [{"role": "tool", "name": "weather", "content": "sunny"}]) == following


@pytest.mark.parametrize(
    ("name", "reply", "following"),
    [
        ("qwen3", "Hi<|im_end|>", "\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen3", "It was cut", "<|im_end|>\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen3", "Hi</s>", "\n<|im_start|>user\nMore<|im_end|>\n<|im_start|>assistant\n"),
        ("gemma3", "Hi<end_of_turn>", "\n<start_of_turn>user\nMore<end_of_turn>\n<start_of_turn>model\n"),
        ("gptoss", "Hi<|return|>", "<|start|>user<|message|>More<|end|><|start|>assistant"),
        ("mistral_v3", "Hi</s>", "[INST] More [/INST]"),
        ("glm4moe", "Hi<|user|>", "\nMore<|assistant|>"),
    ],
)
def test_a_turn_ends_once_however_the_reply_ended(name, reply, following, formatter):
    assert bridged(formatter(name), reply, [{"role": "user", "content": "More"}]) == following


@pytest.mark.parametrize("name", ["llama3", "mistral_v3", "gemma3"])
def test_tools_that_a_template_leaves_out_are_refused(name, formatter):
    assert not formatter(name).shows_tools
    with pytest.raises(ValueError, match=r"tools: the chat template of .* leaves them out"):
        formatter(name).encode("Hi", tools=TOOLS)


def test_a_template_whose_calls_no_parser_reads_gets_none(formatter):
    assert formatter("olmo3_instruct").format == ChatFormat(shows_tools=True)


def case_of(formatter, text, truth="7"):
    reply, task = reply_of(formatter, text), dataclasses.replace(TASK, ground_truth=truth)
    return cases.case_of(formatter, task, reply.text, len(reply.token_ids), reply)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}<|im_end|>"),
        ("qwen3_thinking_2507", "{}\n</think>\n\n{}<|im_end|>"),
        ("deepseek_r1_distill", "{}\n</think>\n\n{}</s>"),
        ("llama3", "<think>{}</think>{}<|eot_id|>"),
        ("mistral_large_4", "[THINK]{}[/THINK]{}</s>"),
        ("gemma4_v10", "<|channel>thought\n{}<channel|>{}<turn|>"),
        ("gptoss", ANALYSIS + "<|channel|>final<|message|>{}<|return|>"),
    ],
)
def test_a_guess_inside_the_reasoning_decides_nothing(name, form, formatter):
    case = case_of(formatter(name), text := form.format("Perhaps \\boxed{2}", "7 it is"))
    assert (case["reasoning"], case["content"], case["raw_response"]) == ("Perhaps \\boxed{2}", "7 it is", text)
    assert formatter(name).encoder.tokenizer.decode(case["response_ids"]) == text
    assert [maths.score(case | {"ground_truth": truth})["overall"] for truth in "72"] == [1, 0]
    unfinished = case_of(formatter(name), form.partition("{}")[0] + "Perhaps \\boxed{7}")
    assert (unfinished["content"], maths.score(unfinished)["overall"]) == ("", 0)


def test_a_special_token_that_the_format_does_not_know_still_parts_its_neighbours(formatter):
    assert case_of(formatter("qwen3"), "2<|im_start|>7<|im_end|>")["content"] == "2\n7"


def test_markers_of_its_own_are_read_from_a_template(tmp_path):
    template = "{% for m in messages %}[{{ m.role }}]{% if m.thinking %}<muse>{{ m.thinking }}</muse>{% endif %}"
    folder = models.save_tiny("llama", tmp_path, template + "{{ m.content }}{% endfor %}")
    assert PromptEncoder(folder).chat_format.reasoning == Markers("<muse>", "</muse>")


@pytest.mark.parametrize(
    "truth",
    [
        "\\$18.90",
        "$\\frac{1}{2}$",
        "18 \\text{ cm}^2",
        "5\\%",
        "\\$32,\\!348",
        "90^\\circ",
        "\\text{(C)}",
        "$5",
        "a_{n}\\&b",
    ],
)
def test_every_gold_answer_matches_itself_and_no_other(truth):
    replies = [maths.reply_with(truth), truth, "So it is \\boxed{41}."]
    assert [maths.score({"response": each, "ground_truth": truth})["overall"] for each in replies] == [1, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("mistral_large_4", ["[THINK]", "Hm.", "[/THINK]", "Wait.", "[TOOL_CALLS]", "weather", "[ARGS]", JSON, "</s>"]),
        ("qwen3_5_think", ["Hm.", "\n</think>\n\nWait.", f"<tool_call>\n{XML}\n</tool_call> ", "</s>"]),
    ],
)
def test_the_chat_route_gives_reasoning_content_and_calls_with_no_setting(name, reply, tmp_path):
    with Fleet(tmp_path, chat_models.save_with_template(name, tmp_path / "model", reply)).with_replicas(1) as fleet:
        client = openai.OpenAI(base_url=f"{fleet.balancer.url}/v1", api_key="none", max_retries=0)
        request = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS, "max_tokens": 12}
        message = client.chat.completions.create(**request, temperature=0, top_p=1e-50).choices[0].message
        deltas = [each.choices[0].delta for each in client.chat.completions.create(**request, top_p=1e-50, stream=True)]
    assert (message.reasoning_content, message.content) == ("Hm.", "Wait.")
    assert [(each.function.name, each.function.arguments) for each in message.tool_calls] == [("weather", JSON)]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == "Hm."
    assert "".join(each.content or "" for each in deltas) == "Wait."
