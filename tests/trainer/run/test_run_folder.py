"""What a run does to its folder and its schedule, over resumes. The runs are supervised, and need no fleet."""

import json
import shutil
import tracemalloc

import pytest
from typer.testing import CliRunner

from baton import BatonError
from baton_launcher.cli.app import app
from baton_launcher.config.run_config import load_config
from baton_launcher.deploy import run_files
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.export import better_steps, export, find_checkpoint
from baton_trainer.run.model_folder import updating_model
from baton_trainer.run.progress import MAX_FRUITLESS_STEPS
from baton_trainer.run.records import Records
from tests.support.in_process import Job
from tests.support.runs import write_config


def write_rows(path, count, response="yes"):
    rows = [{"prompt": f"row {number}", "response": response} for number in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def config(llama, tmp_path):
    optimizer = {"learning_rate": 1e-2, "schedule": "cosine"}
    path = write_config(tmp_path, llama, method="sft", epochs=1, batch={"prompts": 2}, optimizer=optimizer)
    write_rows(tmp_path / "train.jsonl", 16)
    write_rows(tmp_path / "held_out.jsonl", 2, "QUITE OTHER WORDS")
    return path


def rates(job):
    return [row["optimizer/learning_rate"] for row in job.rows()]


@pytest.mark.parametrize(("rows", "prompts", "last_step"), [(16, 4, 6), (16, 1, 12), (17, 2, 9), (16, 2, 8)])
async def test_the_schedule_ends_with_the_data_that_is_left(config, rows, prompts, last_step):
    await Job(None, config, "steps=4").run()
    write_rows(config.with_name("train.jsonl"), rows)
    job = await Job(None, config, f"batch.prompts={prompts}").run()
    assert rates(job)[4:] == [job.config.optimizer.rate_at(step, last_step) for step in range(5, last_step + 1)]
    assert min(rates(job)) > 0


async def test_a_second_resume_keeps_the_schedule_and_a_mixture_finishes_its_epoch(config):
    mixture = ["datasets={a: {}, b: {}}", "checkpoint={every: 1, keep: 9}"]
    await Job(None, config, *mixture, "steps=4").run()
    whole = rates(await Job(None, config, *mixture, "batch.prompts=8").run())
    assert len(whole) == 7
    for step in (6, 7):
        shutil.rmtree(RunCheckpoints(config.with_name("run")).folder(step))
    assert rates(await Job(None, config, *mixture, "batch.prompts=8").run()) == whole


async def test_the_best_step_is_saved_and_an_export_says_if_an_unsaved_one_was_better(config):
    job = await Job(None, config, "validation.every=1").run()
    losses = {row["step"]: row["loss"] for row in job.rows("validation")}
    best = find_checkpoint(job.run_dir, "best")
    assert best.notes["step"] == min(losses, key=losses.get) < 7
    assert list(better_steps(job.run_dir, best)) == []
    shutil.rmtree(best.folder)
    [remark] = better_steps(job.run_dir, find_checkpoint(job.run_dir, "best"))
    assert remark.startswith(f"step {best.notes['step']}, which has no checkpoint, did better")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("validation.jsonl", '{"prompt": "mine"}'),
        ("validation.jsonl", '{"step": 1, "prompt": "mine"}\n'),
        ("prompts.jsonl", '\n"mine"\n'),
        ("timeline.jsonl", "notes"),
    ],
)
async def test_a_file_of_the_users_is_refused_and_left_alone(config, name, text):
    job = Job(None, config)
    job.run_dir.mkdir()
    (job.run_dir / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}, and that is not a run's"):
        await job.run()
    assert {path.name: path.read_text() for path in job.run_dir.iterdir()} == {name: text}


def test_only_a_runs_own_addresses_are_removed(tmp_path):
    path = tmp_path / "addresses.json"
    with run_files.published(run_files.Addresses("127.0.0.1:1", *[None] * 5), tmp_path):
        run_files.remove_stale_addresses(tmp_path)
        assert not path.exists()
    path.write_text('{"home": "Elm Street"}')
    with pytest.raises(ValueError, match="not a run's"):
        run_files.remove_stale_addresses(tmp_path)
    assert path.exists()


async def test_a_report_replaces_only_a_report(config):
    run_dir = (await Job(None, config, "steps=1").run()).run_dir
    for _ in range(2):
        assert CliRunner().invoke(app, ["report", str(run_dir)]).exit_code == 0
    (run_dir / "report.html").write_text("mine")
    assert "is not a report of Baton's" in str(CliRunner().invoke(app, ["report", str(run_dir)]).exception)
    assert (run_dir / "report.html").read_text() == "mine"


async def test_a_resume_keeps_the_users_files_in_the_model(config):
    model = (await Job(None, config, "steps=1").run()).run_dir / "model"
    weights = (model / "model.safetensors").read_bytes()
    (model / "README.md").write_text("my card")
    job = await Job(None, config, "steps=2").run()
    assert (model / "README.md").read_text() == "my card"
    assert (model / "model.safetensors").read_bytes() != weights
    assert not (job.run_dir / "discarded").exists()


def test_a_new_model_leaves_no_stale_weights_and_loses_no_edit(tmp_path):
    def contents(folder):
        return {path.name: path.read_text() for path in folder.iterdir()}

    model = tmp_path / "model"
    model.mkdir()
    displaced = {"config.json": "edited", "chat_template.jinja": "earlier"}
    before = {"model-00000.safetensors": "", "model.safetensors.index.json": "", "q4.gguf": "mine"} | displaced
    for name, text in before.items():
        (model / name).write_text(text)
    with pytest.raises(OSError, match="full"), updating_model(tmp_path, print):
        raise OSError("full")
    assert contents(model) == before
    said = []
    with updating_model(tmp_path, said.append) as folder:
        (folder / "config.json").write_text("new")
        (folder / "model.safetensors").write_text("new")
    assert contents(model) == {"config.json": "new", "model.safetensors": "new", "q4.gguf": "mine"}
    assert contents(tmp_path / "discarded/1/model") == displaced
    assert "config.json, chat_template.jinja" in said[0]


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://b", "file:///tmp/run", "simplecache::s3://bucket/run"])
def test_a_url_is_never_a_local_path(config, url):
    for key in ("run_dir", "rollout.store_dir"):
        with pytest.raises(ValueError, match=f"{key}: .* is a URL"):
            load_config(str(config), [f"{key}={url}"])
    for command in (["export", url], ["export", "run", "--output", url], ["report", "run", "--output", url]):
        assert "is a URL" in str(CliRunner().invoke(app, command).exception)
    assert load_config(str(config), ["run_dir=runs/12:30/a"]).run_dir.name == "a"


def test_pruning_removes_a_link_and_not_what_it_points_to(tmp_path):
    first = RunCheckpoints(tmp_path / "first")
    second = RunCheckpoints(tmp_path / "second")
    for checkpoints, step in ((first, 1), (second, 2)):
        with Checkpoint.writing(checkpoints.folder(step), BackendSpec("m"), {"step": step}):
            pass
    second.folder(1).symlink_to(first.folder(1))
    second.prune(keep=1)
    assert list(second.folder(2).parent.iterdir()) == [second.folder(2)]
    assert first.last().notes["step"] == 1


def not_finite_in(steps):
    """A hook that makes the backend skip these optimizer steps."""

    def hook(backend):
        optim_step = backend.optim_step
        calls = []

        async def skipping(*arguments):
            calls.append(arguments)
            return {"skipped": 1} if len(calls) in steps else await optim_step(*arguments)

        backend.optim_step = skipping

    return hook


@pytest.mark.parametrize(("steps", "stops_at"), [(4, 4), (30, 2 + MAX_FRUITLESS_STEPS)])
async def test_a_run_that_stops_learning_fails_and_can_go_on_once_mended(config, steps, stops_at):
    job = Job(None, config, "epochs=null", f"steps={steps}", hook=not_finite_in(range(3, 99)))
    with pytest.raises(BatonError, match=r"every optimizer step after step 2 was skipped: .* not finite"):
        await job.run()
    assert (len(job.rows()), (job.run_dir / "model").exists()) == (stops_at, False)
    with pytest.raises(BatonError, match="after step 2 was skipped"):
        await Job(None, config, "epochs=null", f"steps={stops_at}").run()
    await Job(None, config, "epochs=null", f"steps={stops_at + 1}").run()
    assert (job.run_dir / "model").exists()


async def test_single_skipped_steps_fail_nothing(config):
    job = await Job(None, config, "steps=4", hook=not_finite_in({2, 4})).run()
    assert [row["optimizer/skipped"] for row in job.rows()] == [0, 1, 0, 1]
    assert (job.run_dir / "model").exists()


def test_records_are_cut_back_a_line_at_a_time(tmp_path):
    lines = [json.dumps({"step": step, "samples": "x" * 100_000}) + "\n" for step in range(1, 201)]
    (tmp_path / "samples.jsonl").write_text("".join([*lines[:150], "damaged\n", *lines[150:]]))
    tracemalloc.start()
    try:
        discarded = Records(tmp_path).truncate_to(100)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2_000_000
    assert (tmp_path / "samples.jsonl").read_text() == "".join([*lines[:100], "damaged\n"])
    assert (discarded / "samples.jsonl").read_text() == "".join(lines[100:])


async def test_a_generation_config_that_transformers_would_not_save_is_carried_over(config, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    settings = json.dumps({"eos_token_id": [0, 2], "temperature": 0.7, "top_p": 0.8})
    (base / "generation_config.json").write_text(settings)
    job = await Job(None, config, f"model={base}", "steps=1").run()
    assert (job.run_dir / "model/generation_config.json").read_text() == settings
    (base / "generation_config.json").unlink()
    export(find_checkpoint(job.run_dir, "last"), tmp_path / "without", "auto", adapter=False)
    assert not (tmp_path / "without/generation_config.json").exists()
