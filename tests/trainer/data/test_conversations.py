"""What a row says reaches the model, in the forms that datasets are published in, or the row is refused."""

import functools
import json

import PIL.Image
import pytest

from baton.model.prompts import PromptEncoder
from baton.types import ModelSource
from baton_launcher.config.run_config import load_config
from baton_launcher.planning.preview import describe_data
from baton_trainer.config import DataConfig
from baton_trainer.data import chats, demonstrations
from baton_trainer.data.demonstrations import Demonstrations
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.data.reasoning import in_templates_place
from baton_trainer.data.replies import Replies
from baton_trainer.data.tasks import Tasks
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.types import stitch_segments
from tests.support import families
from tests.support.chat_models import ENDS, real_template, save_with_template
from tests.support.models import TOOL_TEMPLATE
from tests.support.runs import write_config

PARAMETERS = {"type": "object", "properties": {"pier": {"type": "string", "description": "Which."}}}
TOOLS = [{"name": "tide", "description": "Tells.", "parameters": PARAMETERS}]
CALL = {"name": "tide", "arguments": {"pier": 'St. John\'s\n"é"'}}
THINKING = {"enable_thinking": True}


def user(text, **keys):
    return {"role": "user", "content": text, **keys}


def reply(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def turns(count):
    return [message for number in range(count) for message in (user(f"Q{number}"), reply(f"A{number}"))]


class Reading:
    """A dataset of one row, with the texts that the model sees and is trained on."""

    def __init__(self, rows, formatter):
        self.rows = rows
        self.formatter = formatter
        self.task = rows[0]
        self.text = formatter.decode_whole(self.task.prompt_ids)

    @property
    def replies(self):
        """For each trained reply: the token ids before it, and its text."""
        return [
            (
                segment.prompt_ids + segment.response_ids[: span.start],
                self.formatter.decode_whole(segment.response_ids[span.start : span.end]),
            )
            for segment in self.rows.segments(self.task)
            for span in segment.spans
        ]

    @property
    def trained(self):
        return [text for _, text in self.replies]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda name: save_with_template(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module")
def encoder_of(model_of):
    return functools.cache(lambda name: PromptEncoder(model_of(name)))


@pytest.fixture
def read(encoder_of, tmp_path):
    def read(row, model="qwen3", kind=Demonstrations, **settings):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        config = DataConfig(**{"chat_template": None if model else TOOL_TEMPLATE} | settings)
        formatter = PromptFormatter(encoder_of(model or "qwen3"), config, context=100_000)
        return Reading(kind(str(tmp_path / "rows.jsonl"), "train", config, formatter, 100_000), formatter)

    return read


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": 0},
        {"loss": False},
        {"loss": "false"},
        {"weight": 0.0},
        {"train": False},
        {"training": False},
        {"trainable": False},
        {"loss_mask": 0},
        {"step_loss_mask": 0},
        {"masked": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("others", [1, 5])
def test_a_marked_reply_is_seen_but_not_trained(read, mark, others):
    chat = [user("Q", weight=0), reply("Wrong", **mark), *turns(others), user("Bye"), reply("Wrong", **mark)]
    chat[3] |= {"loss": 1, "weight": None, "masked": False}
    reading = read({"prompt": chat}, None)
    assert reading.trained == [f"A{number}</s>" for number in range(others)]
    assert reading.text.count("Wrong") == 1


@pytest.mark.parametrize(
    ("mark", "cause"),
    [
        ({"weight": 0.5}, "'weight': 0.5; it is trained or not"),
        ({"mask": True}, "both senses"),
        ({"train_detail": [{"begin_offset": 0}]}, "whole or not at all"),
        ({"loss": 1, "weight": 0}, "'loss' and 'weight' disagree"),
        ({"loss": 0}, "every reply is marked"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(read, mark, cause):
    with pytest.raises(ValueError, match=f"line 1: .*{cause}"):
        read({"prompt": [user("Q"), reply("A", **mark)]})


def agent_trace(call_role="tool_call", result_role="tool_response"):
    call = {"role": call_role, "content": json.dumps(CALL)}
    return [user("When?"), call, {"role": result_role, "content": '{"gauge": "9:40"}'}, reply("Soon.")]


@pytest.mark.parametrize(
    "model", ["qwen3", "qwen3_5_think", "llama3_1", "mistral_large_4", "gemma4_v10", "gptoss", "glm4moe", "lfm2_2_5"]
)
@pytest.mark.parametrize("roles", [("tool_call", "tool_response"), ("function_call", "observation")])
def test_calls_and_results_that_are_stored_as_roles_are_converted(read, model, roles):
    reading = read({"messages": agent_trace(*roles), "tools": json.dumps(TOOLS)}, model)
    (_, call), (prompt_ids, answer) = reading.replies
    assert "tide" in call
    assert "St. John" in call
    assert "Soon." in answer
    assert "gauge" not in call + answer
    assert "gauge" in reading.formatter.decode_whole(prompt_ids)
    assert reading.rows.unused_message_keys == []


def test_calls_in_a_row_are_one_reply_with_the_text_before_them(read):
    question, call, result, answer = agent_trace()
    reading = read({"messages": [question, reply("Wait."), call, call, result, result, answer]}, None)
    assert reading.trained == [
        "Wait." + 2 * f"<tool_call>{json.dumps(CALL, ensure_ascii=False)}</tool_call>" + "</s>",
        "Soon.</s>",
    ]
    assert read({"messages": [question, call | {"loss": 0}, result, answer]}, None).trained == ["Soon.</s>"]
    with pytest.raises(ValueError, match="only one is marked"):
        read({"messages": [question, reply("Wait."), call | {"loss": 0}, result, answer]})
    with pytest.raises(ValueError, match="message 2 is a tool call, so it must hold JSON"):
        read({"messages": [question, call | {"content": "tide()"}, result, answer]})


@pytest.mark.parametrize("model", sorted(ENDS))
@pytest.mark.parametrize(
    "thinking",
    [
        reply("<think>\nDouble it.\n</think>\n\nFour."),
        reply("Four.", reasoning_content="Double it."),
        reply("Four.", reasoning="Double it."),
        reply("Four.", thinking="Double it."),
    ],
    ids=["inline", "reasoning_content", "reasoning", "thinking"],
)
def test_reasoning_is_trained_after_the_prompt_that_it_would_be_sampled_from(read, model, thinking):
    reading = read({"prompt": [user("Two?"), thinking] * 3}, model, chat_template_arguments=THINKING)
    formatter = reading.formatter
    assert len(reading.replies) == 3
    assert reading.replies[0][0] == formatter.encode([user("Two?")])
    for prompt_ids, text in reading.replies:
        reasoning, answer = formatter.format.split(formatter.encoder.opened_by(prompt_ids, formatter.format) + text)
        assert reasoning == "Double it."
        assert answer.startswith("Four.")


@pytest.mark.parametrize(
    ("response", "trained"),
    [
        ("<think>\nHm.\n</think>\n\nFour.", "Hm.\n</think>\n\nFour."),
        ("Hm.\n</think>\n\nFour.", "Hm.\n</think>\n\nFour."),
        ("<think>Hm.</think>\n    return 4", "Hm.\n</think>\n\n    return 4"),
        ("Four.", "\n</think>\n\nFour."),
    ],
)
def test_a_template_that_cuts_reasoning_gets_it_back(read, response, trained):
    reading = read({"prompt": "Two?", "response": response}, "deepseek_r1_distill")
    [(prompt_ids, text)] = reading.replies
    assert prompt_ids == reading.formatter.encode("Two?")
    assert text.partition("<\N{FULLWIDTH VERTICAL LINE}end")[0] == trained


def test_reasoning_is_refused_after_a_prompt_that_turns_it_off(read):
    with pytest.raises(ValueError, match=r"turns reasoning off.*data\.chat_template_arguments"):
        read({"prompt": "Q", "response": "<think>Hm.</think>A"}, chat_template_arguments={"enable_thinking": False})


def test_a_system_message_that_shows_only_before_a_reply_stays_in_the_prompt(read):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}{{ m.content }}</s>{% else %}"
        "[{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
        "{% endif %}{% endfor %}"
    )
    reading = read({"prompt": "Q", "response": "A"}, chat_template=template, system_prompt="S")
    assert (reading.text, reading.trained) == ("[SQ]A</s>", ["A</s>"])


def test_the_check_alone_stops_reasoning_that_is_cut(read, monkeypatch):
    monkeypatch.setattr(demonstrations, "in_templates_place", lambda message, _: message)
    monkeypatch.setattr("baton_trainer.data.replies.split_reply", lambda message, _: ("", message["content"]))
    with pytest.raises(ValueError, match=r"line 1: .* leaves out the reasoning of message 2 \(role 'assistant'\)"):
        read({"prompt": "Q", "response": "<think>\nHm.\n</think>\n\nA"}, "deepseek_r1_distill")


def test_the_check_alone_stops_roles_that_are_skipped(read, monkeypatch):
    monkeypatch.setattr(chats, "ROLES", {})
    with pytest.raises(ValueError, match=r"line 1: .* leaves out the text of message 2 \(role 'function_call'\)"):
        read({"messages": agent_trace("function_call", "observation")})


@pytest.mark.parametrize("kind", [Tasks, Demonstrations])
@pytest.mark.parametrize(
    ("chat", "settings", "cause"),
    [
        # The skipped text is also in another message.
        ([user("Is it 8?"), {"role": "judge", "content": "8"}], {}, r"the text of message 2 \(role 'judge'\)"),
        (
            [{"role": "system", "content": "One"}, {"role": "system", "content": "Two"}, user("Q")],
            {"chat_template": real_template("deepseek_r1_distill")},
            r"the text of message 1 \(role 'system'\)",
        ),
        (
            [user("Q"), reply("", tool_calls=[CALL], loss=0), user("R")],
            {"chat_template": real_template("llama3")},
            "the call to 'tide' of message 2",
        ),
        (
            [user("Q"), reply("Let me see.", tool_calls=[{"function": CALL}], loss=0), user("R")],
            {"chat_template": real_template("llama3_1")},
            "the text of message 2",
        ),
        (
            [user("long " * 10 + "end")],
            {"chat_template": "{% for m in messages %}{{ m.content[:30] }}</s>{% endfor %}"},
            "the text of message 1",
        ),
    ],
)
def test_a_part_that_the_template_leaves_out_is_refused(read, kind, chat, settings, cause):
    with pytest.raises(ValueError, match=f"line 1: the chat template leaves out {cause}"):
        read({"prompt": chat, "response": "A"}, kind=kind, **settings)


@pytest.mark.parametrize("kind", [Tasks, Demonstrations])
def test_white_space_switches_escapes_and_earlier_reasoning_may_change(read, kind):
    template = (
        "{% for m in messages %}{{ m.content.split('</think>')[-1].replace('/no_think', '') | trim "
        "| tojson(ensure_ascii=true) }}</s>{% endfor %}"
    )
    chat = [user(' "é"\n\\n /no_think now '), reply("<think>Hm.</think>A", loss=0), user("\x1b[0m")]
    assert "Hm." not in read({"prompt": chat, "response": "B"}, kind=kind, chat_template=template).text


@pytest.mark.parametrize("kind", [Tasks, Demonstrations])
def test_tools_that_the_model_would_not_see_are_refused(read, kind):
    row = {"prompt": "The tide?", "response": "A", "tools": TOOLS}
    with pytest.raises(ValueError, match=r"line 1: the chat template leaves out the row's tools.*data\.tools_key"):
        read(row, "llama3", kind)
    with pytest.raises(ValueError, match="only a chat can show the row's tools"):
        read(row, "qwen3", kind, chat=False, tools_key="tools")
    assert "tools" in read(row, "llama3", kind, tools_key="").rows.unused_columns


ALPACA = {"instruction": "Translate.", "input": "Hei", "output": "Hi"}
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("row", "settings", "text"),
    [
        (ALPACA, {}, "user: Translate.\n\nHei</s>\nassistant: Hi"),
        (ALPACA, {"prompt_key": "instruction", "response_key": "output"}, "user: Translate.\n\nHei</s>\nassistant: Hi"),
        (ALPACA | {"input": ""}, {}, "user: Translate.</s>\nassistant: Hi"),
        (ALPACA | {"instruction": ""}, {}, "user: Hei</s>\nassistant: Hi"),
        (ALPACA, {"prompt_template": "{{ input }}: {{ content }}"}, "user: Hei: Translate.</s>\nassistant: Hi"),
        ({"instruction": "Who?", "context": "Bo", "response": "Bo"}, {}, "user: Who?\n\nBo</s>\nassistant: Bo"),
        (
            ALPACA | {"system": "S", "history": [["Q", "A"]]},
            {},
            "system: S</s>\nuser: Q</s>\nassistant: A</s>\nuser: Translate.\n\nHei</s>\nassistant: Hi",
        ),
        ({"conversations": SHAREGPT, "system": "S"}, {}, "system: S</s>\nuser: Q</s>\nassistant: A"),
        ({"chat": SHAREGPT}, {"prompt_key": "chat"}, "user: Q</s>\nassistant: A"),
        ({"messages": [user("Q"), reply("A") | {"role": "model"}]}, {}, "user: Q</s>\nassistant: A"),
    ],
)
def test_alpaca_and_sharegpt_rows_are_read_as_published(read, row, settings, text):
    reading = read(row, None, **settings)
    assert reading.text == f"<s>{text}</s>"
    assert reading.rows.unused_columns == []


def test_published_rows_as_prompts_for_sampling_never_hold_their_response(read):
    reading = read(ALPACA, None, Tasks, answer_key="output")
    assert (reading.text, reading.task.ground_truth) == ("<s>user: Translate.\n\nHei</s>\nassistant: ", "Hi")
    assert reading.task.row["prompt"] == "Translate."
    with pytest.raises(ValueError, match="ends with its response"):
        read({"conversations": SHAREGPT}, None, Tasks, prompt_key="conversations")


def tool_rounds(count, calls, **thought):
    chat = []
    for number in range(count):
        chat.append(user(f"Q{number}"))
        for step in range(calls):
            chat.append(reply("", tool_calls=[{"id": "123456789", "type": "function", "function": CALL}], **thought))
            chat.append({"role": "tool", "name": "tide", "tool_call_id": "123456789", "content": f"R{step}"})
        chat.append(reply(f"A{number}", **thought))
    return chat


@pytest.mark.parametrize(
    ("model", "chat_of"),
    [
        ("llama3", turns),
        ("qwen3", turns),
        ("deepseek_r1_distill", turns),
        ("glm4moe", turns),
        ("qwen3", lambda count: tool_rounds(1, count - 1)),
        ("qwen3", lambda count: tool_rounds(count // 2, 1, reasoning_content="Hm.")),
    ],
)
def test_a_long_conversation_is_rendered_in_proportion_to_its_length(read, monkeypatch, model, chat_of):
    rendered = []
    render = PromptEncoder.render

    def counting(self, chat, *arguments, **keywords):
        rendered.append(len(chat))
        return render(self, chat, *arguments, **keywords)

    monkeypatch.setattr(PromptEncoder, "render", counting)
    work = []
    for count in (20, 100):
        rendered.clear()
        assert len(read({"prompt": chat_of(count)}, model).trained) == count
        work.append(sum(rendered))
    assert work[1] < 6 * work[0]


@pytest.mark.parametrize("model", sorted(ENDS))
def test_a_conversation_read_at_once_equals_its_replies_read_one_by_one(read, model):
    chats = [turns(6)]
    if read({"prompt": turns(1)}, model).formatter.format.tool_parser:
        chats += [tool_rounds(1, 5), tool_rounds(3, 2), tool_rounds(3, 2, reasoning_content="Hm.")]
    for chat in chats:
        reading = read({"prompt": chat}, model, chat_template_arguments=THINKING)
        formatter = reading.formatter
        chat = [in_templates_place(message, formatter.format) for message in chat]
        indices = [index for index, message in enumerate(chat) if message["role"] == "assistant"]
        one_by_one = [Replies(formatter, chat, [], []).alone(index) for index in indices]
        assert reading.rows.segments(reading.task) == stitch_segments(one_by_one)
        assert [turn.prompt_ids for turn in one_by_one] == [formatter.encode(chat[:index]) for index in indices]


@pytest.mark.parametrize("shown_in", [0, 4])
def test_an_image_belongs_to_the_replies_that_follow_it(tmp_path, shown_in):
    families.FAMILIES["qwen3_vl"](tmp_path)
    PIL.Image.new("RGB", (64, 64), "red").save(tmp_path / "a.png")
    chat = turns(5)
    chat[shown_in]["content"] += "<image>"
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": chat, "images": ["a.png"]}))
    formatter = PromptFormatter(PromptEncoder(str(tmp_path)), DataConfig(), context=8192)
    rows = Demonstrations(str(tmp_path / "rows.jsonl"), "train", DataConfig(), formatter, 8192)
    counts = [len(segment.images) for segment in rows.segments(rows[0]) for _ in segment.spans]
    assert counts == [int(index > shown_in) for index in (1, 3, 5, 7, 9)]
    assert rows[0].prompt_ids.count(formatter.encoder.placeholder_id) == 1


def opened(folder, model, rows, *overrides):
    path = write_config(folder, model, data={"train": "rows.jsonl"})
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = load_config(str(path), list(overrides))
    return config, Inputs.opened(config, ModelSource.of(model), None, training=True)


async def test_every_plan_names_the_columns_and_message_keys_that_nothing_uses(model_of, tmp_path):
    later = {"prompt": [user("Q", name="Bo"), reply("A", loss=1, thinking="Hm.", rating=5)], "answer": "4"}
    config, opening = opened(tmp_path, model_of("qwen3"), [{"prompt": turns(1)}, later], "method=sft")
    async with opening as inputs:
        assert list(describe_data(config, inputs))[1:] == [
            "  columns that nothing uses: 'answer'",
            "  message keys that nothing uses: 'name', 'rating'",
        ]


async def test_tools_are_refused_if_no_parser_reads_the_templates_calls(llama, tmp_path):
    (tmp_path / "odd.jinja").write_text(TOOL_TEMPLATE.replace("<tool_call>", "<invoke>"))
    _, opening = opened(tmp_path, llama, [{"prompt": "Q", "tools": TOOLS}], f"data.chat_template={tmp_path}/odd.jinja")
    with pytest.raises(ValueError, match="tool_parser: none reads the calls"):
        async with opening:
            pass


async def test_a_parser_other_than_the_templates_is_refused(model_of, tmp_path):
    _, opening = opened(tmp_path, model_of("qwen3_5_think"), [{"prompt": "Q", "tools": TOOLS}], "tool_parser=hermes")
    with pytest.raises(ValueError, match="tool_parser: it is hermes, but the chat template teaches qwen_xml"):
        async with opening:
            pass


async def test_an_agent_is_refused_rows_whose_earlier_turns_it_would_not_get(llama, tmp_path):
    agent = ("environment.function=agent", "environment.arguments.command=[cat]")
    system = {"role": "system", "content": "Be brief."}
    rows = [{"prompt": [system, user("Q")]}, {"prompt": [*turns(1), user("And then?")]}]
    _, opening = opened(tmp_path, llama, rows, *agent)
    with pytest.raises(ValueError, match=r"1 rows of .* have earlier turns"):
        async with opening:
            pass


LITERALS = {"depth": 0, "share": 0.125, "tiny": 1e-7, "deep": False, "at": [-3, 2**60, {"wet": True}]}


def with_literals():
    call = {"id": "000000001", "type": "function", "function": {"name": "tide", "arguments": LITERALS}}
    return {"prompt": [user("Is 0 false at 0.125?"), reply("", tool_calls=[call])], "tools": TOOLS}


@pytest.mark.parametrize("model", sorted(ENDS))
def test_real_templates_show_a_calls_numbers_and_booleans(read, model):
    if not read({"prompt": turns(1)}, model).formatter.format.tool_parser:
        pytest.skip("The template writes no calls.")
    assert "0.125" in read(with_literals(), model).trained[0]


@pytest.mark.parametrize("kind", [Tasks, Demonstrations])
@pytest.mark.parametrize(
    "spelling",
    [
        "value or ''",
        "value | round(2) if value is float else value",
        "value | abs if value is float else value | replace('-', '')",
        "'' if value is boolean else value",
    ],
)
def test_a_template_that_drops_or_changes_a_number_or_a_boolean_is_refused(read, kind, spelling):
    def template(expression):
        arguments = "{% for key, value in call.function.arguments.items() %}{{ key }}={{ " + expression + " }};"
        call = "{{ call.function.name }} " + arguments + "{% endfor %}"
        return TOOL_TEMPLATE.replace("{{ call.function | tojson }}", call)

    assert "deep=False" in read(with_literals(), None, chat_template=template("value")).trained[0]
    with pytest.raises(ValueError, match="leaves out the call to 'tide' of message 2"):
        read(with_literals(), None, kind, chat_template=template(spelling))


async def test_a_reference_model_with_another_tokenizer_is_refused(model_of, llama, tmp_path):
    helper = ("models.base.function=reference", f"models.base.arguments.model={llama}")
    _, opening = opened(tmp_path, model_of("qwen3"), [{"prompt": "Q"}], *helper)
    with pytest.raises(ValueError, match=r"models\.base\.arguments\.model: .* has another tokenizer"):
        async with opening:
            pass
