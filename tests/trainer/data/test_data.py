import csv
import io
import json
from collections import Counter
from pathlib import Path

import datasets
import PIL.Image
import pyarrow.parquet
import pytest

from baton.model.prompts import PromptEncoder
from baton_trainer.config import DataConfig
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.data.mixture import Cursor
from baton_trainer.data.tables import files_of
from baton_trainer.data.tasks import Tasks
from tests.support import families
from tests.support.models import TOOL_TEMPLATE

ROWS = [
    {"prompt": 'Say, "é"\nnow', "answer": "007"},
    {"prompt": "b; c", "answer": "1.50"},
    {"prompt": "NA", "answer": "2020-01-01"},
]
EXPECTED = [(row["prompt"], row["answer"]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Say, ""é""\nnow",007\nb; c,1.50\nNA,2020-01-01\n'


@pytest.fixture(scope="module")
def encoder(llama):
    return PromptEncoder(llama)


@pytest.fixture
def read(encoder, tmp_path):
    def read(name, content=None, max_tokens=200, **config):
        if content is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_tasks(str(tmp_path / name), encoder, max_tokens, **config)

    return read


def open_tasks(source, encoder, max_tokens=200, **settings):
    config = DataConfig(**settings)
    return Tasks(source, "train", config, PromptFormatter(encoder, config, context=1000), max_tokens)


def pairs(tasks):
    return [(task.prompt[-1]["content"], task.ground_truth) for task in tasks]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip()),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.jsonl", JSONL.replace('"1.50"', "1.50").replace('"answer"', '"Answer"')),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
        ("a.json", json.dumps({"rows": ROWS})),
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", 'sep=;\nMy tasks\n\n PROMPT ;Answer;\n"Say, ""é""\nnow"; 007\n\n"b; c";1.50;\nNA;2020-01-01'),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv", f"Here it is:\n\n~~~\n{CSV}~~~\n\n"),
        ("a.jsonl", f"\n```jsonl\n{JSONL}```"),
        ("a.json", f"```json\n{json.dumps(ROWS, indent=2)}\n```\n"),
        ("a.tsv", '```\nanswer\tprompt\n007\t"Say, ""é""\nnow"\n1.50\tb; c\n2020-01-01\tNA\n```'),
        ("a.tsv", 'answer\tprompt\n007\t"Say, ""é""\nnow"\n1.50\tb; c\n2020-01-01\tNA\n'),
    ],
)
def test_files_as_people_save_them_read_alike_and_answers_stay_text(read, name, content):
    assert pairs(read(name, content)) == EXPECTED


def test_parquet_saved_datasets_and_folders_with_splits(read, tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "hub/data/train-00000-of-00001.parquet")
    table.select([0]).to_parquet(tmp_path / "hub/data/test-00000-of-00001.parquet")
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / "saved")
    for folder in ("hub", "saved"):
        assert pairs(read(folder)) == EXPECTED
        assert pairs(read(f"{folder}@test")) == EXPECTED[:1]
    read("shards/1.jsonl", JSONL)
    read("shards/2.csv", CSV)
    assert pairs(read("shards")) == EXPECTED * 2
    with pytest.raises(ValueError, match="no data file of split 'dev'"):
        read("hub@dev")


def test_a_hub_name_goes_to_datasets_with_its_subset_and_split(encoder, monkeypatch):
    calls = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or datasets.Dataset.from_list(ROWS)
    )
    assert pairs(open_tasks("openai/gsm8k:main@test", encoder)) == EXPECTED
    assert calls == [(("openai/gsm8k", "main"), {"split": "test"})]


def test_chat_prompts_and_nested_answers_as_verl_stores_them(read, tmp_path, encoder):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": "u"}]
    datasets.Dataset.from_list([{"prompt": chat, "reward_model": {"ground_truth": "007"}}]).to_parquet(
        tmp_path / "v.parquet"
    )
    [task] = read("v.parquet", answer_key="reward_model.ground_truth")
    assert (encoder.tokenizer.decode(task.prompt_ids), task.ground_truth) == (
        "<s>system: s\nuser: u\nassistant: ",
        "007",
    )


def test_templates_shape_the_prompt_and_a_row_stays_text(read, encoder):
    settings = {
        "prompt_template": "{{ topic }}: {{ content | trim }}",
        "system_prompt": "S",
        "chat_template": "{% for m in messages %}[{{ m.content }}]{% endfor %}{{ '?' if enable_thinking else 'go' }}",
        "chat_template_arguments": {"enable_thinking": False},
    }
    [task] = read("a.jsonl", '{"prompt": " {{ 1 + 1 }} ", "topic": "t"}', **settings)
    assert (encoder.tokenizer.decode(task.prompt_ids), task.ground_truth) == ("[S][t: {{ 1 + 1 }}]go", None)
    assert encoder.tokenizer.decode(read("a.jsonl", chat=False)[0].prompt_ids) == "<s> {{ 1 + 1 }} "


@pytest.mark.parametrize(
    ("name", "content", "config", "cause"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "x"\n', {}, r"a\.jsonl, line 5: not JSON"),
        (
            "a.jsonl",
            JSONL + '{"question": "x"}',
            {},
            r"a\.jsonl, line 4: no column 'prompt' \(data.prompt_key\).*'question'",
        ),
        ("a.jsonl", JSONL + '{"prompt": "x"}', {}, r"line 4: no column 'answer'"),
        ("a.jsonl", JSONL + '{"prompt": "x", "answer": null}', {}, r"line 4: 'answer' is empty"),
        ("a.jsonl", JSONL + '{"prompt": " ", "answer": 1}', {}, r"line 4: 'prompt' holds no text"),
        ("a.jsonl", JSONL + "3", {}, "line 4: a row must be a JSON object"),
        ("a.jsonl", JSONL.encode("latin-1"), {}, "line 1: not UTF-8"),
        ("a.jsonl", "\n", {}, "has no rows"),
        ("a.jsonl", JSONL, {"prompt_template": "{{ nope }}"}, "line 1: data.prompt_template: 'nope' is undefined"),
        ("a.jsonl", JSONL, {"prompt_template": "absent.txt"}, "template absent.txt: No such file"),
        ("a.jsonl", JSONL, {"max_tokens": 25}, r"line 1: the prompt has 3\d tokens, over the limit of 25"),
        ("a.csv", CSV + "x,y,z\n", {}, r"a\.csv, line 6: 3 cells under 2 columns"),
        ("a.csv", CSV + '"x,y\n', {}, r"a\.csv, line 6: not CSV"),
        ("a.jsonl", JSONL + '{"prompt": "x", "answer": NaN}', {}, r"line 4: 'answer' is empty"),
        ("a.jsonl", '{"prompt": NaN}', {}, "'prompt' holds no text"),
        ("a.jsonl", '{"prompt": "x", "hint": NaN}', {"prompt_template": "{{ hint }}"}, "shows a cell that is empty"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}, indent=1), {}, "one object around the lists train, test"),
        ("a.json", json.dumps({"data": ROWS}, indent=1).replace('"NA"', "NA"), {}, r"a\.json, line 12: not JSON"),
        *(
            pytest.param(
                "a.jsonl", JSONL + f'{{"a": {"[" * depth}{"]" * depth}}}', {}, "line 4: it is nested", id=str(depth)
            )
            for depth in (500, 5000)
        ),
        ("a.jsonl", '{"prompt": "<image>?", "images": ["a.png"]}', {}, "has images, but the model takes none"),
        ("a.jsonl", '{"prompt": "x", "tools": "hammer"}', {}, "tools must be a list"),
        ("a.csv", f"```\n{CSV}```\nAny more?", {}, "line 8: there is text after the closing Markdown fence"),
        ("a.jsonl", f"```\n{JSONL}x\n```", {}, "line 5: not JSON"),
        ("a.tsv", 'prompt\tanswer\nb\t1\n"Hello"\t1\n', {}, 'line 3: the quotation marks of "Hello" could be text'),
        ("a.tsv", 'prompt\tanswer\n"a, b"\t1\n"Hello"\t1\n', {}, "line 2: the quotation marks"),
        ("a.tsv", 'prompt\tanswer\n"a ""b"""\t1\n"Hello"\t1\n', {}, "line 3: the quotation marks"),
        ("a.tsv", 'prompt\tanswer\n"Open\t1\nshut"\t1\n', {}, "line 2: the quotation marks"),
        ("a.xlsx", "x", {}, "must end in one of"),
        ("a.parquet", "x", {}, r"a\.parquet is not a file, folder or hub dataset that can be read"),
        ("absent.jsonl", None, {}, "no such file"),
    ],
)
def test_a_bad_row_is_reported_by_file_and_line(read, name, content, config, cause):
    with pytest.raises(ValueError, match=cause):
        read(name, content, **config)


@pytest.mark.parametrize("name", ["form.jinja", "form.txt", "form"])
def test_a_templates_file_is_read_whatever_it_is_called(read, tmp_path, name):
    (tmp_path / name).write_text("Q: {{ content }}")
    assert pairs(read("a.jsonl", JSONL, prompt_template=str(tmp_path / name)))[1] == ("Q: b; c", "1.50")


def test_a_message_in_parts_is_templated_as_its_text(read):
    row = {"prompt": [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]}
    assert pairs(read("a.jsonl", json.dumps(row), prompt_template="{{ content }}!")) == [("ab!", None)]


@pytest.mark.parametrize("prompts", [['"Hello" in French?', "b"], ['"Hello"', 'say "c"'], ['5" nail', '"']])
def test_a_plain_tsv_has_a_cell_a_tab_and_a_row_a_line(read, prompts):
    text = "prompt\tanswer\n" + "".join(f"{each}\t1\n" for each in prompts)
    assert pairs(read("a.tsv", text)) == [(each, "1") for each in prompts]


def test_a_quoted_cell_is_kept_as_it_is_and_any_other_is_stripped(read):
    text = 'prompt,answer\n"    return ""x""\n", 1 \n  b ,  " 2 "\n"```\nc\n```",\t3\n'
    assert pairs(read("a.csv", text)) == [('    return "x"\n', "1"), ("b", " 2 "), ("```\nc\n```", "3")]
    assert pairs(read("a.tsv", '"prompt"\t"answer"\n"  Hello"\t1\n')) == [("  Hello", "1")]


def test_a_tsv_of_one_column_keeps_its_commas(read):
    assert pairs(read("a.tsv", "prompt\na, b\n")) == [("a, b", None)]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("prompts", [['"Hello" in French?', "b"], ['"Hello"', "c\td"], ["a\nb", "c"]])
def test_a_spreadsheets_tsv_is_unquoted(read, prompts, quoting):
    rows = [("prompt", "answer"), *((each, "1") for each in prompts)]
    csv.writer(text := io.StringIO(), delimiter="\t", quoting=quoting).writerows(rows)
    assert pairs(read("a.tsv", text.getvalue())) == rows[1:]


@pytest.mark.parametrize(
    ("names", "train", "validation"),
    [
        ("training testing", "training", "testing"),
        ("train train2 test notes", "train train2", "test"),
        ("train val test", "train", "val"),
        ("TrainSet Valid", "TrainSet", "Valid"),
        ("train/a held-out/a pretrain/a", "train/a", "held-out/a"),
        ("contest latest", "contest latest", "contest latest"),
    ],
)
def test_a_folders_files_go_to_the_split_that_their_names_say(names, train, validation):
    files = [Path(f"/test/{name}.jsonl") for name in names.split()]
    for split, expected in {"train": train, "validation": validation}.items():
        assert files_of(Path("/test"), files, None, split) == [Path(f"/test/{each}.jsonl") for each in expected.split()]


def test_a_file_named_after_two_splits_is_asked_about():
    with pytest.raises(ValueError, match=r"train_test\.jsonl is named after test and train"):
        files_of(Path(), [Path("train.jsonl"), Path("train_test.jsonl")], None, "train")


def calling(name, arguments, content):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [("user", "Go.", None), ("assistant", content, [call]), ("tool", "done", None)]
    schema = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
    return {
        "prompt": [dict(zip(("role", "content", "tool_calls"), each, strict=True)) for each in turns],
        "tools": [schema],
    }


def test_chat_rows_keep_their_own_tools_and_arguments_in_parquet_as_in_json(read, tmp_path, encoder):
    rows = [calling("add", {"a": "1"}, None), calling("weather", {"city": "Oslo"}, "")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    as_text = [row | {"tools": json.dumps(row["tools"])} for row in rows]
    for name, content in {"a.parquet": None, "a.json": json.dumps(as_text)}.items():
        task = read(name, content, max_tokens=900, chat_template=TOOL_TEMPLATE)[0]
        assert task.tools == [{"type": "function", "function": rows[0]["tools"][0]}]
        assert encoder.tokenizer.decode(task.prompt_ids) == (
            "<s>tools: add\nuser: Go.</s>\nassistant: "
            '<tool_call>{"name": "add", "arguments": {"a": "1"}}</tool_call></s>\n'
            "tool: done</s>\nassistant: "
        )


def test_a_last_assistants_message_is_continued(read, encoder):
    row = {"prompt": [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "First,"}]}
    [task] = read("a.jsonl", json.dumps(row), prompt_template="{{ content }}!")
    assert encoder.tokenizer.decode(task.prompt_ids) == "<s>user: Go.!\nassistant: First,"


def test_a_vision_model_gets_the_usual_column_or_the_images_in_its_messages(tmp_path):
    families.FAMILIES["qwen3_vl"](tmp_path)
    PIL.Image.new("RGB", (64, 64), "red").save(picture := tmp_path / "a.png")
    parts = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "?"}]
    encoder = PromptEncoder(str(tmp_path))

    def task_of(row, **settings):
        (tmp_path / "a.jsonl").write_text(json.dumps(row))
        return open_tasks(str(tmp_path / "a.jsonl"), encoder, **settings)[0]

    for row in (
        {"prompt": "<image>?", "images": ["a.png"]},
        {"prompt": "?", "Image": "a.png"},
        {"prompt": [{"role": "user", "content": parts}]},
    ):
        task = task_of(row)
        assert (task.images, task.prompt_ids.count(encoder.placeholder_id)) == ([picture.read_bytes()], 1)
    with pytest.raises(ValueError, match=r"1 x <image>, but the row has no column.*data\.image_key"):
        task_of({"prompt": "<image>?", "photo": "a.png"})
    assert task_of({"prompt": "Is <image> SVG?"}, image_key="").images == []


def test_the_processor_decides_which_token_stands_for_an_image(tmp_path):
    """Gemma 3's template writes the token that opens an image, and its patches fill another."""
    families.FAMILIES["gemma3_vision"](tmp_path)
    encoder = PromptEncoder(str(tmp_path))
    expected, encoder.config.boi_token_id = encoder.config.boi_token_id, 5
    assert encoder._find_placeholder() == expected != encoder.image_id


def test_overlong_prompts_can_be_dropped(read):
    tasks = read("a.jsonl", JSONL, max_tokens=25, overlong="drop")
    assert (pairs(tasks), tasks.overlong, [task.row_number for task in tasks]) == (EXPECTED[1:], 1, [1, 2])


def test_each_prompt_is_settled_once_an_epoch_across_restarts():
    settled, state = [], None
    for _ in range(10):
        cursor = Cursor(7, epochs=2, seed=1, shuffle=True)
        assert state is None or cursor.restore(json.loads(state))
        taken = [position for _ in range(5) if (position := cursor.take()) is not None]
        for position in taken[::-2]:
            cursor.consume(position)
            settled.append(cursor.locate(position))
        state = json.dumps(cursor.state())
    assert Counter(settled) == {(epoch, index): 1 for epoch in range(2) for index in range(7)}
    assert [cursor.locate(each)[1] for each in range(7)] != [cursor.locate(each)[1] for each in range(7, 14)]


@pytest.mark.parametrize(("taken", "first"), [(3, 0), (9, 5)])
def test_another_size_starts_the_epoch_again_if_the_earlier_rows_are_unknown(taken, first):
    old, new = Cursor(7, 2, 0, True), Cursor(5, 2, 0, True)
    for _ in range(taken):
        old.consume(old.take())
    assert not new.restore(old.state())
    assert new.take() == first
