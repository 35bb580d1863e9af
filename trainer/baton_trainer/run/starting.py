"""Gives a run's folder the checkpoint that it starts from: its own, its mirror's, or another run's."""

import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.errors import writing
from baton.runtime import paths
from baton_trainer.backend.checkpoint import INDEX, Checkpoint, CorruptCheckpoint, replacing
from baton_trainer.config import TrainingConfig, flattened
from baton_trainer.run.archive.keeping import discard_rollouts
from baton_trainer.run.checkpoints import RunCheckpoints, copy_history
from baton_trainer.run.identity import RunIdentity
from baton_trainer.run.mirror import RECORDS, Mirror
from baton_trainer.run.records import Records, new_discarded_folder

Say = Callable[[str], None]

# These say where and for how long a run goes on. The other keys say which experiment it is.
_MAY_DIFFER = {"run_dir", "steps", "epochs", "checkpoint", "logging", "validation", "trainer", "rollout", "update"}
_MAY_DIFFER |= {"colocate", "coordinator", "listen", "ray"}


def bring_checkpoint(config: TrainingConfig, say: Say) -> None:
    """Raises ValueError rather than mix two runs. The caller holds the folder's lock."""
    run_dir = config.run_dir
    if config.checkpoint.mirror:
        _catch_up(Mirror(config.checkpoint.mirror), config, say)
    if config.resume_from is None:
        return
    if RunCheckpoints(run_dir).folders():
        own = RunIdentity.read(run_dir)
        if own is None or own.branched_from is None:
            raise ValueError(f"resume_from: {run_dir} already holds a run that is no branch; take another run_dir")
        if not _names_the_same(config.resume_from, own.branched_from):
            raise ValueError(f"resume_from: {run_dir} holds a branch of {own.branched_from}; take another run_dir")
        return
    Records(run_dir).require_own(resuming=False)
    # This comes first, so that the checkpoint is never there without it.
    replace(RunIdentity.read(run_dir) or RunIdentity(), branched_from=config.resume_from).write(run_dir)
    if paths.is_url(config.resume_from):
        mirror = Mirror(config.resume_from, "resume_from")
        step = _fetch_newest(mirror, mirror.whole_steps(), run_dir, say)
        if step is None:
            raise ValueError(f"resume_from: {mirror.name} has no whole checkpoint")
    else:
        step = _copy(_checkpoint_to_branch_from(config.resume_from), run_dir)
    say(f"this run branches at step {step}")


def _names_the_same(given: str, stored: str) -> bool:
    """A relative path is made absolute only while it exists, and the other run may since have deleted it."""
    parts = tuple(part for part in Path(given).expanduser().parts if part != "..")
    return Path(stored).parts[-len(parts) :] == parts


def describe_start(config: TrainingConfig, check: Callable[[Checkpoint], None]) -> list[str]:
    """For a dry run, which writes and fetches nothing. `check` gets a local checkpoint that it would branch from."""
    lines = []
    for key, url in {"checkpoint.mirror": config.checkpoint.mirror, "resume_from": config.resume_from}.items():
        if url and (key != "resume_from" or paths.is_url(url)):
            mirror = Mirror(url, key)
            steps = ", ".join(map(str, mirror.whole_steps())) or "none"
            lines.append(f"{key}: {mirror.name}; its whole checkpoints: {steps}")
    if config.resume_from and not paths.is_url(config.resume_from) and not RunCheckpoints(config.run_dir).folders():
        checkpoint = _checkpoint_to_branch_from(config.resume_from)
        check(checkpoint)
        lines.append(f"resume_from: it would branch at step {checkpoint.notes['step']}")
    return lines


def _checkpoint_to_branch_from(name: str) -> Checkpoint:
    """`name` is a checkpoint's folder, or a run's, which stands for its last checkpoint."""
    folder = Path(name).expanduser().absolute()
    checkpoint = Checkpoint.read(folder) if (folder / INDEX).exists() else RunCheckpoints(folder).last()
    if checkpoint is None:
        raise ValueError(f"resume_from: {folder} is no checkpoint, and no run that has one")
    if not checkpoint.run_config:
        raise ValueError(f"resume_from: `baton train` did not save {folder}; export it, and name that as `model`")
    return checkpoint


def _copy(checkpoint: Checkpoint, run_dir: Path) -> int:
    """The files are linked where they can be. Either run may then prune its own, and the other keeps them."""
    checkpoint.verify()
    step: int = checkpoint.notes["step"]
    with replacing(RunCheckpoints(run_dir).folder(step)) as folder, writing(folder):
        shutil.copytree(checkpoint.folder, folder, copy_function=_link_or_copy, dirs_exist_ok=True)
        is_mirrored = (folder / RECORDS).is_dir()
        _take_history(folder / RECORDS if is_mirrored else checkpoint.folder.parents[1], run_dir, step)
        shutil.rmtree(folder / RECORDS, ignore_errors=True)
    return step


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _take_history(source: Path, run_dir: Path, step: int) -> None:
    """What an earlier start logged moves to `discarded`, and so do its rollouts that no checkpoint here holds."""
    discarded = Records(run_dir).truncate_to(None) or new_discarded_folder(run_dir)
    discard_rollouts(run_dir, max(RunCheckpoints(run_dir).folders(), default=None), discarded)
    copy_history(source, run_dir, step)


def _catch_up(mirror: Mirror, config: TrainingConfig, say: Say) -> None:
    run_dir = config.run_dir
    if mirror.is_a_runs_own_folder():
        raise ValueError(f"checkpoint.mirror: {mirror.name} is a run's own folder; name another place")
    mirrored = mirror.whole_steps()
    if not mirrored:
        return
    theirs = mirror.owner()
    local_steps = list(RunCheckpoints(run_dir).folders())
    own = RunIdentity.read(run_dir)
    if theirs is None or (local_steps and (own is None or own.id != theirs.id)):
        raise ValueError(f"checkpoint.mirror: {mirror.name} holds another run than {run_dir}; name another place")
    if not local_steps:
        _require_same_run(theirs, config)
    newer = [step for step in mirrored if step > max(local_steps, default=-1)]
    if not newer:
        return
    Records(run_dir).require_own(resuming=bool(local_steps))
    theirs.write(run_dir)
    if _fetch_newest(mirror, newer, run_dir, say) is None and not local_steps:
        raise ValueError(
            f"checkpoint.mirror: no checkpoint in {mirror.name} is whole; restore one, or name another place"
        )


def _require_same_run(theirs: RunIdentity, config: TrainingConfig) -> None:
    """An empty folder goes on with the mirror's run, and will prune its copies. A new experiment must not."""
    name = Path(theirs.config.get("run_dir", "")).name
    held = f"checkpoint.mirror: {config.checkpoint.mirror} holds the run {name!r}"
    if config.resume_from and not _names_the_same(config.resume_from, theirs.branched_from or ""):
        raise ValueError(f"{held}, which is no branch of {config.resume_from}; give this one a mirror of its own")
    if name == config.run_dir.name:
        return
    before = _experiment(theirs.config)
    now = _experiment(config.model_dump(mode="json"))
    for key in now | before:
        if now.get(key) != before.get(key):
            raise ValueError(
                f"{held}, which has another {key}; give a new run a mirror of its own, "
                f"or to go on with that one, name the run_dir {name!r} too"
            )


def _experiment(settings: dict[str, Any]) -> dict[str, str]:
    """Folders are left out of paths, since on another machine the same files may lie elsewhere."""
    chosen = {key: value for key, value in settings.items() if key not in _MAY_DIFFER}
    return {key: re.sub(r'"/[^"]*/', '"', json.dumps(value)) for key, value in flattened(chosen)}


def _fetch_newest(mirror: Mirror, steps: list[int], run_dir: Path, say: Say) -> int | None:
    for step in reversed(steps):
        say(f"fetching step {step} from {mirror.name}")
        try:
            with replacing(RunCheckpoints(run_dir).folder(step)) as folder:
                mirror.fetch(step, folder)
                Checkpoint.read(folder).verify()
                _take_history(folder / RECORDS, run_dir, step)
                shutil.rmtree(folder / RECORDS, ignore_errors=True)
            return step
        except CorruptCheckpoint as error:
            say(f"that copy is not whole: {error}")
    return None
