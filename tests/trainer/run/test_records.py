"""What a run leaves on disk, and in the trackers."""

import json
from pathlib import Path

import pytest
import torch

from baton_trainer.backend.checkpoint import Checkpoint, CorruptCheckpoint
from baton_trainer.backend.saving import load_state
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import TrainerConfig, TrainingConfig
from baton_trainer.data.mixture import Cursor
from baton_trainer.rollouts import summaries
from baton_trainer.run.checkpoints import RunCheckpoints, config_changes
from baton_trainer.run.records import Records
from baton_trainer.run.trackers import tracking
from baton_trainer.types import Group, Trajectory
from tests.support.groups import TASK, trajectory


def save(checkpoints, step):
    with Checkpoint.writing(checkpoints.folder(step), BackendSpec("m"), {"step": step}):
        pass


def test_the_last_and_the_best_are_kept(tmp_path):
    checkpoints = RunCheckpoints(tmp_path)
    for step, score in enumerate([0.1, 0.9, None, 0.5, 0.2], 1):
        Records(tmp_path).append("validation", {"step": step, "reward/mean": score})
        save(checkpoints, step)
        checkpoints.prune(keep=2)
    assert sorted(each.name for each in (tmp_path / "checkpoints").iterdir()) == [
        "step-000002",
        "step-000004",
        "step-000005",
    ]
    assert (checkpoints.best().notes["step"], checkpoints.last().notes["step"]) == (2, 5)


def test_a_checkpoint_cannot_become_best_by_failing_on_hard_prompts(tmp_path):
    """Rewards are costs here. The later checkpoints fail wherever the first got the lowest one."""
    checkpoints, failed = RunCheckpoints(tmp_path), Trajectory.failed("oops")
    for step, samples in enumerate([[trajectory(-1), trajectory(-5)], [trajectory(-2), failed], [failed] * 2], 1):
        Records(tmp_path).append("validation", {"step": step, **summaries.validation_metrics([Group(TASK, samples)])})
        save(checkpoints, step)
    assert checkpoints.best().notes["step"] == 1


def test_another_model_another_adapter_and_a_later_format_are_refused(tmp_path):
    save(checkpoints := RunCheckpoints(tmp_path), 1)
    misfits = {
        "from model 'm', not 'other'": BackendSpec("other"),
        "trainer.lora": BackendSpec("m", TrainerConfig(lora={"rank": 2})),
        "freeze_vision": BackendSpec("m", TrainerConfig(freeze_vision=True)),
        "holds no critic": BackendSpec("m", needs_critic=True),
    }
    for cause, spec in misfits.items():
        with pytest.raises(ValueError, match=cause):
            checkpoints.last().require_compatible(spec)
    (checkpoints.folder(1) / "checkpoint.json").write_text('{"format_version": 4}')
    with pytest.raises(ValueError, match="format 4"):
        checkpoints.last()


def test_every_flipped_bit_of_the_index_is_found(tmp_path):
    checkpoints = RunCheckpoints(tmp_path)
    save(checkpoints, 1)
    with Checkpoint.writing(checkpoints.folder(2), BackendSpec("m"), {"step": 2, "cursor": {"next": 1200}}):
        pass
    index = checkpoints.folder(2) / "checkpoint.json"
    written = index.read_bytes()
    for bit in range(8 * len(written)):
        damaged = bytearray(written)
        damaged[bit // 8] ^= 1 << bit % 8
        index.write_bytes(damaged)
        with pytest.raises(CorruptCheckpoint):
            Checkpoint.read(index.parent)
    assert checkpoints.latest_intact()[0].notes["step"] == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_run_folder_of_format_1_opens():
    """Never write this folder again: it stands for what users have stored. Its one tensor is made up."""
    checkpoint = RunCheckpoints(Path(__file__).parent / "format_1").best()
    checkpoint.require_compatible(BackendSpec("m"))
    checkpoint.verify()
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.AdamW([weight])
    assert load_state({"model.weight": weight}, optimizer, checkpoint.folder / "policy") == 1
    assert (weight.tolist(), optimizer.state[weight]["exp_avg"].tolist()) == ([1, 2], pytest.approx([0.3, 0.4]))
    cursor = Cursor(10, None, 0, True)
    assert cursor.restore(checkpoint.notes["cursor"])
    assert [cursor.locate(cursor.take()) for _ in range(2)] == [(0, 7), (0, 6)]
    config = TrainingConfig(model="m", run_dir="r", steps=9)
    changes = ["steps: None -> 9", "trainer.gradient_checkpointing: False -> auto"]
    assert config_changes(checkpoint.notes["config"], config) == changes


def test_rows_are_strict_json_and_a_restart_cuts_them_back(tmp_path):
    records = Records(tmp_path)
    for step in (1, 2, 3):
        records.append("metrics", {"step": step, "loss": float("nan")})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    assert (records.truncate_to(2) / "metrics.jsonl").read_text() == '{"step": 3, "loss": null}\n'
    assert records.truncate_to(2) is None
    assert (tmp_path / "metrics.jsonl").read_text() == "".join(
        json.dumps({"step": s, "loss": None}) + "\n" for s in (1, 2)
    )


@pytest.mark.slow
def test_the_real_trackers_get_the_metrics(tmp_path, monkeypatch):
    """Each writes to files here."""
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (
        offline | {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    ).items():
        monkeypatch.setenv(name, value)
    import mlflow
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = TrainingConfig(model="m", run_dir=tmp_path, logging={"tensorboard": True, "wandb": "p", "mlflow": "e"})
    for step in (1, 2):  # The second time is a resumed run.
        with tracking(config) as track:
            track(step, {"reward/mean": step / 4, "validation/pass@1": 1.0})
    wandb.teardown()
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward/mean")
    assert [(each.step, each.value) for each in scalars] == [(1, 0.25), (2, 0.5)]
    [run] = mlflow.search_runs(output_format="list")
    assert run.data.metrics == {"reward/mean": 0.5, "validation/pass_at_1": 1.0}
    assert all(
        b"reward/mean" in file.read_bytes()
        for file in [*Path(tmp_path).glob("wandb/offline-run-*/*.wandb")] or [Path("absent")]
    )
