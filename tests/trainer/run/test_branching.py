"""`resume_from`, and the model card of an export."""

import shutil

import pytest
from huggingface_hub import ModelCard

from baton_trainer.run.export import export, find_checkpoint
from baton_trainer.run.identity import RunIdentity
from tests.support.in_process import Job
from tests.support.runs import write_config

pytestmark = pytest.mark.slow


@pytest.fixture
def config(llama, tmp_path):
    data = {"train": "train.jsonl", "validation": "held_out.jsonl", "response_key": "answer"}
    settings = {"batch": {"prompts": 2}, "checkpoint": {"every": 2, "keep": 9}}
    return write_config(tmp_path, llama, method="sft", data=data, steps=6, **settings)


def losses(job):
    return [row["loss"] for row in job.rows()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_a_branch_goes_on_as_its_parent_did_or_with_its_own_settings_and_leaves_it_alone(
    config, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    parent = await Job(None, config).run()
    before = contents(parent.run_dir)
    start = "resume_from=run/checkpoints/step-000002"
    same = await Job(None, config, start, f"run_dir={tmp_path}/same", "checkpoint.keep=1").run()
    assert losses(same) == pytest.approx(losses(parent), abs=1e-6)
    assert same.rows("prompts") == parent.rows("prompts")
    assert RunIdentity.read(same.run_dir).id != RunIdentity.read(parent.run_dir).id

    faster = [start, f"run_dir={tmp_path}/faster", "optimizer.learning_rate=0.02"]
    branch = await Job(None, config, *faster, "steps=4").run()
    assert [row["optimizer/learning_rate"] for row in branch.rows()] == [1e-3, 1e-3, 0.02, 0.02]
    assert contents(parent.run_dir) == before

    shutil.rmtree(parent.run_dir)
    branch = await Job(None, config, *faster).run()
    assert "resuming from step 4" in branch.log
    assert [row["step"] for row in branch.rows()] == [1, 2, 3, 4, 5, 6]


async def test_what_would_mix_two_runs_is_refused(config, tmp_path):
    parent = await Job(None, config, "steps=2").run()
    await Job(None, config, "steps=1", f"run_dir={tmp_path}/other").run()
    await Job(None, config, "steps=3", f"run_dir={tmp_path}/branch", f"resume_from={parent.run_dir}").run()
    for run_dir, source, cause in [
        ("other", "run", "already holds a run that is no branch"),
        ("run", "run", "already holds a run that is no branch"),
        ("branch", "other", "holds a branch of"),
        ("new", "nothing", "is no checkpoint"),
    ]:
        with pytest.raises(ValueError, match=cause):
            await Job(None, config, f"run_dir={tmp_path / run_dir}", f"resume_from={tmp_path / source}").run()


async def test_an_export_has_a_card_with_the_licence_and_no_path(config, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\nThe base.")
    job = await Job(None, config, f"model={base}", "steps=2").run()
    export(find_checkpoint(job.run_dir, "last"), tmp_path / "out", "auto", adapter=False)
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.license, card.data.library_name) == ("apache-2.0", "transformers")
    first, last = (f"{row['loss']:.4g}" for row in job.rows("validation"))
    assert f"| `loss` | {first} | {last} |" in card.text
    assert "| data | `train.jsonl` |" in card.text
    assert str(tmp_path) not in card.content
    assert (tmp_path / "out/README.base.md").read_text().endswith("The base.")
