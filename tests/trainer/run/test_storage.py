"""Damaged checkpoints and records, a disk that is full, and where an export may go."""

import contextlib
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch

from baton import BatonError
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.export import export, find_checkpoint
from baton_trainer.run.records import Records
from tests.support import models
from tests.support.in_process import Job, before_call
from tests.support.runs import write_config
from tests.support.services import Fleet

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    """It is saved in bfloat16, and trained and served in float32."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("model") / "model")
    models.load(llama).bfloat16().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def fleet(model, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), model).with_replicas(1) as fleet:
        yield fleet


@pytest.fixture
async def trained(fleet, model, tmp_path):
    """The config of a run that has saved its steps 1 and 2."""
    config = write_config(tmp_path, model, data={"train": "train.jsonl"}, checkpoint={"every": 1}, steps=2)
    await Job(fleet, config).run()
    return config


@contextlib.contextmanager
def files_limited_to(size):
    """A write past it fails as on a full disk."""
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def zero_some_bytes(path, at=20_000):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(bytes(20))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("policy/__0_0.distcp", zero_some_bytes),
        ("policy/.metadata", lambda path: os.truncate(path, 100)),
        ("checkpoint.json", Path.unlink),
    ],
)
async def test_a_run_goes_on_from_the_newest_whole_checkpoint_and_deletes_nothing(fleet, trained, name, damage):
    run = trained.parent / "run"
    damage(run / "checkpoints/step-000002" / name)
    with pytest.raises(ValueError, match=Path(name).name):
        find_checkpoint(run, "last")
    job = await Job(fleet, trained, "steps=4").run()
    assert f"that checkpoint is kept as {run / 'checkpoints/step-000002.damaged-1'}" in job.log
    assert "resuming from step 1" in job.log
    assert [row["step"] for row in job.rows()] == [1, 2, 3, 4]
    assert (run / "checkpoints/step-000002.damaged-1/policy").is_dir()


async def test_a_damaged_older_checkpoint_or_line_stops_nothing_and_a_changed_run_is_told(fleet, trained, caplog):
    run = trained.parent / "run"
    (run / "checkpoints/step-000001/checkpoint.json").write_text("{")
    zero_some_bytes(run / "metrics.jsonl", at=0)
    (rows := trained.with_name("train.jsonl")).write_text(rows.read_text().replace("task", "job"))
    job = await Job(fleet, trained, "steps=1").run()
    assert "the data changed: 40 rows added, 40 rows removed" in job.log
    assert "the run has 1 steps, so nothing is left to train" in job.log
    assert f"{run / 'metrics.jsonl'}, line 1 is damaged" in caplog.text
    assert (run / "metrics.jsonl").read_bytes().startswith(bytes(20))
    zero_some_bytes(run / "checkpoints/step-000002/policy/__0_0.distcp")
    with pytest.raises(ValueError, match=r"no checkpoint is whole: .*__0_0\.distcp is damaged"):
        await Job(fleet, trained).run()


def test_a_cut_checkpoint_of_format_1_is_found(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "run")
    os.truncate(run / "checkpoints/step-000001/policy/__0_0.distcp", 1000)
    with pytest.raises(ValueError, match=r"__0_0\.distcp is damaged: it has 1000 bytes"):
        RunCheckpoints(run).latest_intact()


async def test_an_export_has_the_served_dtype_goes_anywhere_and_removes_nothing(trained, tmp_path, monkeypatch):
    checkpoint = find_checkpoint(tmp_path / "run", "last")
    for name in ("out.partial", "real", "here"):
        (tmp_path / name).mkdir()
    (tmp_path / "out.partial/mine").touch()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    monkeypatch.chdir(tmp_path / "here")
    for output in (tmp_path / "out", tmp_path / "link", Path()):
        export(checkpoint, output, "auto", adapter=False)
        assert json.loads((output / "config.json").read_text())["dtype"] == "float32"
        assert len({each.stat().st_mode for each in output.iterdir()}) == 1
    assert (tmp_path / "out.partial/mine").exists() and (tmp_path / "link").is_symlink()
    assert torch.equal(*(models.load(tmp_path / each).lm_head.weight for each in ("real", "run/model")))
    with files_limited_to(50_000), pytest.raises(OSError, match=r"cannot write .*model\.safetensors: .*File too large"):
        export(checkpoint, tmp_path / "full", "auto", adapter=False)
    assert not list(tmp_path.glob("full*"))


async def test_a_row_that_the_disk_refused_is_written_at_the_resume(fleet, trained):
    metrics = trained.parent / "run/metrics.jsonl"

    async def fill_the_disk(_):
        metrics.rename(metrics.with_name("kept"))
        metrics.symlink_to("/dev/full")

    job = Job(fleet, trained, "steps=6", "max_staleness=0", hook=before_call("optim_step", 1, fill_the_disk))
    with pytest.raises(OSError, match=r"cannot write .*metrics\.jsonl: No space left on device"):
        await job.run()
    assert f"to go on, run the same command with run_dir={job.run_dir}" in job.log
    metrics.with_name("kept").replace(metrics)
    assert [row["step"] for row in (await Job(fleet, trained, "steps=6").run()).rows()] == [1, 2, 3, 4, 5, 6]


def test_no_part_of_a_refused_row_stays_in_its_file(tmp_path):
    records = Records(tmp_path)
    with files_limited_to(30):
        for step in (1, 2):
            records.append("metrics", {"step": step, "a": 1})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "a": 1}\n'
    records.flush()
    assert [row["step"] for row in records.rows("metrics")] == [1, 2]


async def test_a_checkpoint_that_cannot_be_written_says_why_and_costs_no_earlier_one(fleet, trained):
    with (
        contextlib.ExitStack() as exits,
        pytest.raises(BatonError, match=r"cannot write .*step-000003.*: File too large"),
    ):

        async def fill_the_disk(_):
            exits.enter_context(files_limited_to(200_000))

        await Job(fleet, trained, "steps=3", hook=before_call("save", 1, fill_the_disk)).run()
    assert RunCheckpoints(trained.parent / "run").latest_intact()[0].notes["step"] == 2
