"""A checkpoint names its base models by their content, and opens on no others."""

import json
import shutil

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from baton import BatonError
from baton.types import ModelSource
from baton_launcher.cli import jobs
from baton_launcher.cli.app import app
from baton_launcher.config.run_config import load_config
from baton_launcher.deploy.workers import rollout_command
from baton_launcher.planning.plan import plan
from baton_trainer.backend.bases import hub_commits, identify, identify_all
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.export import export, find_checkpoint
from tests.support import models
from tests.support.in_process import Job, before_call
from tests.support.runs import write_config

FIRST = "a" * 40
SECOND = "b" * 40


def change_one_weight(file):
    tensors = load_file(file)
    tensors[min(tensors)].view(-1)[7] += 1
    file.unlink()
    save_file(tensors, file, {"format": "pt"})


def saved_on(spec, folder):
    with Checkpoint.writing(folder, spec, {}) as contents:
        contents.bases = identify_all(spec)
    return Checkpoint.read(folder)


def assert_same_weights(one, other):
    torch.testing.assert_close(models.load(one).state_dict(), models.load(other).state_dict())


@pytest.fixture
def base(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "base")


@pytest.fixture
def config(base, tmp_path):
    settings = {"data": {"train": "train.jsonl", "response_key": "answer"}, "trainer": {"lora": {"rank": 2}}}
    return write_config(tmp_path, str(base), method="sft", steps=1, **settings)


@pytest.fixture
def branch(llama, tmp_path, monkeypatch):
    """The file that says where `main` of the hub model `baton/tiny` is. Its two commits have different weights."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--baton--tiny"
    for commit in (FIRST, SECOND):
        shutil.copytree(llama, repository / "snapshots" / commit)
    change_one_weight(repository / "snapshots" / SECOND / "model.safetensors")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(FIRST)
    return repository / "refs/main"


async def test_a_replaced_base_is_refused_and_a_copy_of_the_right_one_is_taken(config, base, llama, tmp_path):
    run_dir = (await Job(None, config).run()).run_dir
    change_one_weight(base / "model.safetensors")
    with pytest.raises(ValueError, match=r"differs from that in model\.safetensors"):
        await Job(None, config, "steps=2").run()
    with pytest.raises(ValueError, match=r"differs from that in model\.safetensors"):
        export(find_checkpoint(run_dir, "last"), tmp_path / "refused", "auto", adapter=False)
    assert not (tmp_path / "refused").exists()

    CliRunner().invoke(app, ["export", str(run_dir), "--base", llama], catch_exceptions=False)
    assert_same_weights(run_dir / "export/step-000001", run_dir / "model")
    assert "resuming from step 1" in (await Job(None, config, "steps=2", f"model={llama}").run()).log


async def test_a_base_that_is_replaced_during_a_run_gives_a_checkpoint_and_no_model(config, base, llama):
    async def replace(_):
        change_one_weight(base / "model.safetensors")

    job = Job(None, config, hook=before_call("optim_step", 1, replace))
    with pytest.raises(BatonError, match=r"differs from that in model\.safetensors"):
        await job.run()
    assert not (job.run_dir / "model").exists()
    assert find_checkpoint(job.run_dir, "last").policy_source(moved_to=llama).name == llama


async def test_ranks_do_not_start_again_on_a_replaced_base(config, base):
    async def replace_and_restart(backend):
        change_one_weight(base / "model.safetensors")
        await backend.start()

    with pytest.raises(BatonError, match=r"differs from that in model\.safetensors"):
        await Job(None, config, hook=before_call("optim_step", 1, replace_and_restart)).run()


async def test_a_hub_model_stays_at_its_commit_when_its_branch_moves(config, branch, tmp_path):
    run_dir = (await Job(None, config, "model=baton/tiny").run()).run_dir
    branch.write_text(SECOND)
    checkpoint = RunCheckpoints(run_dir).last()
    export(checkpoint, tmp_path / "merged", "auto", adapter=False)
    assert_same_weights(tmp_path / "merged", run_dir / "model")
    export(checkpoint, tmp_path / "adapter", "auto", adapter=True)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == FIRST

    resumed = load_config(str(config), ["model=baton/tiny"])
    await jobs.train(resumed, dry_run=True)
    assert resumed.backend_spec().source_of("policy").revision == FIRST
    assert f"--revision={FIRST}" in rollout_command(plan(resumed, []))
    await jobs.train(load_config(str(config), ["model=baton/tiny", f"revision={FIRST}"]), dry_run=True)
    with pytest.raises(ValueError, match=f"at revision {FIRST}, not {SECOND}"):
        await jobs.train(load_config(str(config), ["model=baton/tiny", f"revision={SECOND}"]), dry_run=True)


def test_a_teacher_is_a_base_too(base, llama, qwen3, branch, tmp_path):
    checkpoint = saved_on(BackendSpec(llama, teacher=str(base)), tmp_path / "local")
    change_one_weight(base / "model.safetensors")
    with pytest.raises(ValueError, match="differs from that"):
        checkpoint.require_compatible(BackendSpec(llama, teacher=str(base)))
    checkpoint.require_compatible(BackendSpec(llama, teacher=qwen3))

    spec = BackendSpec(llama, teacher="baton/tiny")
    checkpoint = saved_on(spec, tmp_path / "hub")
    branch.write_text(SECOND)
    pinned = BackendSpec(llama, teacher="baton/tiny", commits=checkpoint.commits_for(spec))
    assert pinned.source_of("teacher").revision == FIRST


def test_the_model_under_an_adapter_is_a_base_too(base, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    save_file({"lora_A": torch.zeros(8)}, adapter / "adapter_model.safetensors")
    checkpoint = saved_on(BackendSpec(str(adapter)), tmp_path / "checkpoint")
    for file in (base / "model.safetensors", adapter / "adapter_model.safetensors"):
        change_one_weight(file)
        with pytest.raises(ValueError, match=f"differs from that in {file.name}"):
            checkpoint.require_compatible(BackendSpec(str(adapter)))


def test_a_hub_model_under_an_adapter_is_pinned(branch, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "baton/tiny"}')
    spec = BackendSpec(str(tmp_path))
    checkpoint = saved_on(spec, tmp_path / "checkpoint")
    assert hub_commits(spec) == {spec.model: FIRST}
    branch.write_text(SECOND)
    assert checkpoint.commits_for(spec) == {spec.model: FIRST}
    assert checkpoint.policy_source().revision == FIRST


def test_every_shard_and_the_vocabulary_count_and_a_template_is_only_named(base, caplog):
    (base / "model.safetensors").unlink()
    models.tiny_model("llama").save_pretrained(base, max_shard_size="200KB")
    source = ModelSource(str(base))
    before = identify(source)
    for name in ("README.md", "pytorch_model.bin", "chat_template.jinja"):
        (base / name).write_text("new")
    before.require_same(identify(source), "the run")
    assert "has another chat_template.jinja than" in caplog.text
    for file in (max(base.glob("model-*.safetensors")), base / "tokenizer.json", base / "config.json"):
        original = file.read_bytes()
        file.write_bytes(original + b" ")
        with pytest.raises(ValueError, match=f"differs from that in {file.name};"):
            before.require_same(identify(source), "the run")
        file.write_bytes(original)
