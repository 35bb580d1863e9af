"""Run folders that earlier releases wrote still resume, export and report.

Never write `stored/` again: it stands for what users have. Each folder is two steps of its `config.yaml`, run in
`/stored` by the release with that format. Its tensors are made up: every LoRA weight was set to 1/8 before the save.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from baton_launcher.cli.app import app
from baton_launcher.config.run_config import load_config
from baton_trainer.backend.checkpoint import FORMAT_VERSION
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.page.groups import KeptGroups
from tests.support import models
from tests.support.in_process import Job, before_call
from tests.support.run_page import report_content
from tests.support.runs import write_config
from tests.support.services import Fleet

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def fleet(llama, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet"), llama).with_replicas(1) as fleet:
        yield fleet


@pytest.fixture(params=["format_1", "format_2"])
def run_dir(request, llama, tmp_path):
    write_config(tmp_path, llama, rows=8)
    shutil.copy(STORED / "config.yaml", tmp_path)
    (tmp_path / "base").symlink_to(llama)
    folder = shutil.copytree(STORED / request.param, tmp_path / request.param)
    index = folder / "checkpoints/step-000002/checkpoint.json"
    index.write_text(index.read_text().replace("/stored/base", llama).replace("/stored", str(tmp_path)))
    return folder


def assert_has_the_stored_adapter(folder, llama):
    """With rank 1 and alpha 2, the adapter adds 2 * 1/8 * 1/8 to each weight of `q_proj`."""
    base = models.load(llama).state_dict()
    for name, tensor in models.load(folder).state_dict().items():
        torch.testing.assert_close(tensor, base[name] + (1 / 32 if "q_proj" in name else 0))


@pytest.mark.slow
async def test_it_resumes_whole_and_then_saves_todays_format(run_dir, fleet, llama, tmp_path):
    async def save_what_was_loaded(backend):
        assert await backend.count_optimizer_steps() == 2
        await backend.save_model(tmp_path / "loaded")

    command = [tmp_path / "config.yaml", f"run_dir={run_dir}"]
    job = await Job(fleet, *command, "steps=3", hook=before_call("publish", 1, save_what_was_loaded)).run()
    assert_has_the_stored_adapter(tmp_path / "loaded", llama)
    assert "resuming from step 2" in job.log
    assert "the data" not in job.log
    assert "loss.clip_dual" not in job.log
    index = RunCheckpoints(run_dir).folder(3) / "checkpoint.json"
    assert f'"format_version": {FORMAT_VERSION}' in index.read_text()

    job = await Job(fleet, *command, "steps=4").run()
    assert [row["step"] for row in job.rows()] == [1, 2, 3, 4]
    assert sorted(prompt["row"] for row in job.rows("prompts") for prompt in row["trained"]) == list(range(8))
    assert KeptGroups(run_dir, "training").steps() == [1, 2, 3, 4]


def test_it_exports(run_dir, llama):
    result = CliRunner().invoke(app, ["export", str(run_dir), "--step", "best"], catch_exceptions=False)
    assert result.exit_code == 0
    assert_has_the_stored_adapter(run_dir / "export/step-000002", llama)


def test_its_page_has_its_metrics_and_its_samples(run_dir):
    content = report_content(run_dir)
    assert content["overview"]["runs"][0]["training"]["step"] == [1, 2]
    assert all(content["overview"]["runs"][0]["training"]["time/publish"])
    stored = json.loads((run_dir / "samples.jsonl").read_text().splitlines()[0])["samples"]
    shown = [sample for group in content["steps"][0]["training"]["1"]["groups"] for sample in group["opened"]]
    assert sorted(map(str, (sample["turns"] for sample in shown))) == sorted(str(sample["pieces"]) for sample in stored)
    assert KeptGroups(run_dir, "training").search("TASK 3", None)["hits"][0]["step"] == 1


def test_a_loss_key_without_effect_is_accepted_only_as_the_run_was_started_with_it(run_dir, tmp_path):
    config = str(tmp_path / "config.yaml")
    assert load_config(config, [f"run_dir={run_dir}"]).loss.clip_dual == 5
    for change in ("loss.clip_dual=6", "loss.function=cispo", f"run_dir={tmp_path / 'new'}"):
        with pytest.raises(ValueError, match=r"loss\.clip_dual: not read by the loss"):
            load_config(config, [f"run_dir={run_dir}", change])
