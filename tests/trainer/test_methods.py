"""Supervised fine-tuning and distillation, in this process, with the real backend."""

import contextlib
import json
import shutil

import pytest
import torch
import transformers

from baton_launcher.config.run_config import load_config
from baton_launcher.planning.preview import describe_prompts
from baton_trainer import train as training
from baton_trainer.config import DataConfig
from baton_trainer.data.demonstrations import Demonstrations
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.run.export import export, find_checkpoint
from tests.support import models
from tests.support.chat_models import ENDS, formatter_of, save_with_template
from tests.support.in_process import Job
from tests.support.run_page import report_content
from tests.support.runs import write_config
from tests.support.services import Fleet


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def trained_texts(rows, tokenizer, index=0):
    segments = rows.segments(rows[index])
    return [tokenizer.decode(each.response_ids[span.start : span.end]) for each in segments for span in each.spans]


@pytest.mark.parametrize("template", sorted(ENDS))
def test_every_reply_is_trained_after_its_own_prompt_up_to_its_end(template, tmp_path):
    formatter = formatter_of(save_with_template(template, tmp_path))
    messages, encoder = chat("Q1", "A1", "Q2", "A2"), formatter.encoder
    rows = Demonstrations(
        write_rows(tmp_path / "r.jsonl", [{"prompt": messages}]), "train", DataConfig(), formatter, 8192
    )
    first, second = trained_texts(rows, encoder.tokenizer)
    assert ("A1" in first, "A2" in second, "Q" in first + second) == (True, True, False)
    spans = [(each, span) for each in rows.segments(rows[0]) for span in each.spans]
    for turn, (segment, span) in enumerate(spans):
        assert segment.response_ids[span.end - 1] in encoder.end_ids
        before = segment.prompt_ids + segment.response_ids[: span.start]
        assert before == formatter.encode(messages[: 2 * turn + 1])[: len(before)]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "Q", "response": 42}, {}, ["42</s>"]),
        ({"prompt": "Q ", "Answer": "A"}, {"response_key": "answer", "chat": False}, ["A</s>"]),
        ({"prompt": chat("Q", "A", "R"), "response": chat("", "B")[1:]}, {}, ["A</s>", "B</s>"]),
        ({"prompt": "Q", "completion": "A"}, {}, "no column 'response' .data.response_key."),
        ({"prompt": "Q", "response": " "}, {}, "line 1: 'response' holds no response"),
        ({"prompt": chat("Q", "A"), "response": "B"}, {}, "holds another one"),
        ({"prompt": "Q", "response": "A" * 100}, {}, "the conversation has 1.. tokens, over the limit of 80"),
    ],
)
def test_a_row_holds_its_response_in_a_column_or_as_its_last_message(tool_user, tmp_path, row, settings, expected):
    formatter, data = formatter_of(tool_user), DataConfig(**settings)
    formatter.chats = data.chat is not False
    with pytest.raises(ValueError, match=expected) if isinstance(expected, str) else contextlib.nullcontext():
        rows = Demonstrations(write_rows(tmp_path / "r.jsonl", [row]), "train", data, formatter, 80)
        assert trained_texts(rows, formatter.encoder.tokenizer) == expected


def supervised(folder, model, *overrides):
    path = write_config(folder, model, method="sft", steps=None, batch={"prompts": 6})
    rows = [{"prompt": chat(f"say {n}", "ab" * (1 + n % 3), "again", f"the {n}")} for n in range(8)]
    write_rows(folder / "train.jsonl", rows[:6])
    write_rows(folder / "held_out.jsonl", rows[6:])
    return Job(None, path, *overrides), rows


async def test_the_loss_is_transformers_own(tool_user, tmp_path):
    job, rows = supervised(tmp_path, tool_user, "trainer.micro_batch_tokens=128")
    await job.run()
    model, tokenizer = models.load(tool_user), models.tiny_tokenizer()

    def loss_of(rows):
        inputs, labels = [], []
        for row in rows:
            inputs.append([models.BOS]), labels.append([-100])
            for message in row["prompt"]:
                for text, is_trained in [(f"{message['role']}: ", 0), (f"{message['content']}</s>", 1), ("\n", 0)]:
                    ids = tokenizer.encode(text, add_special_tokens=False)
                    inputs[-1] += ids
                    labels[-1] += ids if is_trained and message["role"] == "assistant" else [-100] * len(ids)
        width = max(map(len, inputs))
        padded = [
            [each + [fill] * (width - len(each)) for each in table] for table, fill in ((inputs, 1), (labels, -100))
        ]
        return model(torch.tensor(padded[0]), labels=torch.tensor(padded[1])).loss.item()

    [step], (before, after) = job.rows(), job.rows("validation")
    assert step["loss"] == pytest.approx(loss_of(rows[:6]), abs=1e-4)
    assert before["loss"] == pytest.approx(loss_of(rows[6:]), abs=1e-4)
    assert after["loss"] < before["loss"]
    assert f"loss {step['loss']:.3f}" in job.log
    assert not [name for name in step if "reward" in name]


async def test_a_supervised_lora_run_resumes_exports_and_reports(tool_user, tmp_path):
    settings = ["trainer.lora.rank=4", "batch.prompts=2", "optimizer.learning_rate=1e-2", "validation.every=2"]
    whole = await supervised(tmp_path, tool_user, *settings, "steps=6", f"run_dir={tmp_path}/whole")[0].run()
    for steps in (2, 6):
        job = await supervised(tmp_path, tool_user, *settings, f"steps={steps}")[0].run()
    assert [row["loss"] for row in job.rows()] == pytest.approx([row["loss"] for row in whole.rows()], abs=1e-5)
    assert job.rows("prompts") == whole.rows("prompts")
    export(find_checkpoint(job.run_dir, "best"), tmp_path / "best", "auto", adapter=False)
    exported, saved = (models.load(each).state_dict() for each in (tmp_path / "best", job.run_dir / "model"))
    torch.testing.assert_close(exported, saved)
    [shown] = report_content(job.run_dir)["overview"]["runs"]
    assert shown["validation"]["loss"] == [row["loss"] for row in job.rows("validation")]


async def test_the_dry_run_marks_the_trained_tokens(tool_user, tmp_path):
    config = supervised(tmp_path, tool_user)[0].config
    async with Inputs.opened(config, config.backend_spec().source_of("policy"), None, training=True) as inputs:
        shown = "\n".join(await describe_prompts(config, inputs))
    assert "assistant: ««ab</s>»»\n  | user: again</s>\n  | assistant: ««the 0</s>»»" in shown


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), llama).with_replicas(1) as fleet:
        yield fleet


def distilling(fleet, folder, *overrides, hook=None):
    """The teacher is of another family, has more rows in its vocabulary, and prefers a few tokens."""
    teacher = models.load(models.save_tiny("qwen3", folder / "teacher", vocab_size=384))
    with torch.no_grad():
        teacher.lm_head.weight[100:] = 0
        teacher.lm_head.weight[:100] *= 4
    teacher.save_pretrained(folder / "teacher")
    path = write_config(folder, fleet.model, method="distill", distill={"teacher": "teacher"})
    return Job(fleet, path, *overrides, hook=hook), teacher


@pytest.mark.slow
async def test_distillation_alone_lowers_the_held_out_kl(fleet, tmp_path):
    job, _ = distilling(fleet, tmp_path, "steps=12", "validation.samples=16", "reward.function=[]")
    await job.run()
    before, after = job.rows("validation")
    assert 0 < after["loss"] < 0.9 * before["loss"]
    assert not [name for row in (after, job.rows()[0]) for name in row if "reward" in name]


@pytest.mark.slow
async def test_the_advantage_is_the_rewards_less_the_reverse_kl(fleet, tmp_path):
    batches = []

    def hook(backend):
        original = backend.forward_backward
        backend.forward_backward = lambda batch, loss: batches.append(batch) or original(batch, loss)

    settings = ["steps=1", "distill.coefficient=0.5", "advantage.function=rloo", "trainer.lora.rank=2"]
    job, teacher = distilling(fleet, tmp_path, *settings, "batch.train_on_arrival=false", hook=hook)
    [row] = (await job.run()).rows()
    [batch], divergences, of_rewards = batches, [], []
    for index, segment in enumerate(batch.segments):
        columns, count = batch.select([index]).columns, len(segment.response_ids)
        logits = teacher(torch.tensor([[*segment.prompt_ids, *segment.response_ids]])).logits[0, -count - 1 : -1]
        divergence = columns["log_probs"] - logits.log_softmax(-1)[range(count), segment.response_ids].detach().numpy()
        rest = columns["advantages"] + 0.5 * divergence
        assert rest == pytest.approx([rest[0]] * count, abs=1e-3)
        divergences, of_rewards = [*divergences, *divergence], [*of_rewards, rest[0]]
    assert row["loss"] == pytest.approx(sum(divergences) / len(divergences), abs=1e-3)
    assert (sum(of_rewards), max(of_rewards) > 0.05) == (pytest.approx(0, abs=1e-2), True)


def test_a_teacher_with_another_tokenizer_is_refused(llama, tmp_path):
    teacher = save_with_template("qwen3", tmp_path / "teacher")
    config = load_config(str(write_config(tmp_path, teacher, method="distill", distill={"teacher": llama})), [])
    with pytest.raises(ValueError, match=r"distill\.teacher: .* has another tokenizer .* such as '<\|"):
        training.check(config, config.backend_spec())


def test_a_critic_with_another_tokenizer_is_refused(llama, tmp_path):
    path = write_config(tmp_path, save_with_template("qwen3", tmp_path / "policy"))
    config = load_config(str(path), ["advantage.function=gae", f"trainer.critic.model={llama}"])
    with pytest.raises(ValueError, match=r"trainer\.critic\.model: .* has another tokenizer"):
        training.check(config, config.backend_spec())


def with_end_tokens(model, folder, tokens):
    """Copies a model. Its tokenizer and its chat template stay as they are."""
    shutil.copytree(model, folder)
    end_ids = transformers.AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(tokens)
    transformers.GenerationConfig(eos_token_id=end_ids).save_pretrained(folder)
    return str(folder)


def test_a_teacher_must_end_a_reply_with_the_students_token(tmp_path):
    def check(student, teacher):
        config = load_config(str(write_config(tmp_path, student, method="distill", distill={"teacher": teacher})), [])
        training.check(config, config.backend_spec())

    # As in Qwen3, the instruct model also lists the base model's end token, and both have the same template.
    instruct = save_with_template("qwen3", tmp_path / "instruct")
    base = with_end_tokens(instruct, tmp_path / "base", ["</s>"])
    with pytest.raises(ValueError, match=r"distill\.teacher: .* ends a reply with '<\|im_end\|>' and .* with '</s>'"):
        check(base, instruct)
    with pytest.raises(ValueError, match=r"ends a reply with '</s>' and .* with '<\|im_end\|>'"):
        check(instruct, base)
    check(instruct, with_end_tokens(instruct, tmp_path / "other", ["<|im_end|>", "<|im_start|>"]))


@pytest.mark.parametrize(
    ("override", "cause"),
    [("method=distill", "distill.teacher must be set"), ("loss.function=cross_entropy", "set method: sft")],
)
def test_a_method_without_what_it_needs_is_refused(llama, tmp_path, override, cause):
    with pytest.raises(ValueError, match=cause):
        load_config(str(write_config(tmp_path, llama)), [override])


def test_a_list_of_sources_is_read_one_after_another(tool_user, tmp_path):
    files = [write_rows(tmp_path / f"{name}.jsonl", [{"prompt": "Q", "response": name}]) for name in "BA"]
    rows = Demonstrations(files, "train", DataConfig(), formatter_of(tool_user), 80)
    assert [(task.row_number, task.prompt[-1]["content"]) for task in rows] == [(0, "B"), (1, "A")]
