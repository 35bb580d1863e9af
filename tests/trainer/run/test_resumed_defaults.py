"""A resumed run keeps the objective of a checkpoint that was saved under other defaults."""

from baton_launcher.cli import jobs
from baton_launcher.config.run_config import load_config
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.run.checkpoints import RunCheckpoints, config_changes
from baton_trainer.run.resumed_defaults import keep_saved_defaults
from tests.support.groups import config
from tests.support.runs import write_config

PPOS = {"average": "token", "clip_low": 0.2, "clip_high": 0.2}


def saved(loss, **settings):
    return config(loss=loss, batch={"anchor": "rollout"}, **settings).model_dump(mode="json")


def test_the_checkpoints_values_are_kept_and_named():
    before = saved({"function": "gspo", **PPOS}, kl={"coefficient": 0.1, "into": "reward", "estimator": "k3"})
    run = config(loss={"function": "gspo"}, kl={"coefficient": 0.1, "into": "reward"})
    remarks = keep_saved_defaults(run, before)
    assert config_changes(before, run) == []
    assert len(remarks) == 5
    assert "loss.clip_low stays 0.2, as in the checkpoint; a new run would take 0.0003" in remarks


def test_a_key_that_is_set_and_another_loss_take_effect():
    run = config(loss={"function": "cispo", "clip_high": 3})
    keep_saved_defaults(run, saved({"function": "cispo", **PPOS}))
    assert (run.loss.clip_low, run.loss.clip_high) == (0.2, 3)
    run = config(loss={"function": "gspo"}, kl={"into": "reward"})
    assert keep_saved_defaults(run, saved({})) == []
    assert (run.loss.clip_low, run.batch.anchor, run.kl.estimator) == (3e-4, "trainer", "k1")


def test_a_narrow_clip_does_not_keep_the_rollouts_anchor():
    run = config(loss={"function": "gspo"})
    before = saved({"function": "gspo"})
    assert keep_saved_defaults(run, before) == []
    assert config_changes(before, run) == ["batch.anchor: rollout -> trainer"]


def test_a_supervised_run_resumes_with_the_loss_keys_that_it_was_started_with(llama, tmp_path):
    loss = {"function": "gspo", "entropy_bonus": 0.1}
    path = str(write_config(tmp_path, llama, method="sft", loss=loss))
    notes = {"step": 1, "config": saved(loss) | {"method": "sft"}}
    with Checkpoint.writing(RunCheckpoints(tmp_path / "run").folder(1), BackendSpec(llama), notes):
        pass
    assert load_config(path, []).loss.model_dump(include=set(loss)) == loss


async def test_baton_train_keeps_the_loss_settings_of_the_checkpoint_that_it_resumes(llama, tmp_path, capsys):
    path = str(write_config(tmp_path, llama, loss={"function": "sapo"}))
    earlier = load_config(path, ["loss.average=token"])
    notes = {"step": 1, "config": earlier.model_dump(mode="json")}
    with Checkpoint.writing(RunCheckpoints(earlier.run_dir).folder(1), earlier.backend_spec(), notes):
        pass
    run = load_config(path, [])
    await jobs.train(run, dry_run=True)
    assert run.loss.average == "token"
    assert "loss.average stays token" in "".join(capsys.readouterr())
