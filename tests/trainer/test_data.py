import json
from collections import Counter

import datasets
import pytest

from baton.prompts import PromptEncoder
from baton_trainer.config import DataConfig
from baton_trainer.data.cursor import Cursor
from baton_trainer.data.prompting import Prompting
from baton_trainer.data.tasks import Tasks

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
    return Tasks(source, "train", config, Prompting(encoder, config, context=1000), max_tokens)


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
        ("a.csv", CSV),
        ("a.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("a.csv", 'sep=;\nMy tasks\n\n PROMPT ;Answer;\n"Say, ""é""\nnow"; 007\n\n"b; c";1.50;\nNA;2020-01-01'),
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
            cursor.settle(position)
            settled.append(cursor.locate(position))
        state = json.dumps(cursor.state())
    assert Counter(settled) == {(epoch, index): 1 for epoch in range(2) for index in range(7)}
    assert [cursor.locate(each)[1] for each in range(7)] != [cursor.locate(each)[1] for each in range(7, 14)]


@pytest.mark.parametrize(("taken", "first"), [(3, 0), (9, 5)])
def test_changed_data_starts_the_epoch_again(taken, first):
    old, new = Cursor(7, 2, 0, True), Cursor(5, 2, 0, True)
    for _ in range(taken):
        old.settle(old.take())
    assert not new.restore(old.state())
    assert new.take() == first
