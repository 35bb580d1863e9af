"""Gives a run's folder the checkpoint that it starts from: its own, its mirror's, or another run's."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from baton.errors import writing
from baton.runtime import paths
from baton_trainer.backend.checkpoint import INDEX, Checkpoint, CorruptCheckpoint, replacing
from baton_trainer.config import TrainingConfig
from baton_trainer.run.checkpoints import RunCheckpoints, copy_history
from baton_trainer.run.identity import RunIdentity
from baton_trainer.run.mirror import RECORDS, Mirror
from baton_trainer.run.records import Records

Say = Callable[[str], None]


def bring_checkpoint(config: TrainingConfig, say: Say) -> None:
    """Raises ValueError rather than mix two runs. The caller holds the folder's lock."""
    run_dir = config.run_dir
    if config.checkpoint.mirror:
        _catch_up(Mirror(config.checkpoint.mirror), run_dir, say)
    if config.resume_from is None:
        return
    if RunCheckpoints(run_dir).folders():
        own = RunIdentity.read(run_dir)
        if own is None or own.branched_from is None:
            raise ValueError(f"resume_from: {run_dir} already holds a run that is no branch; take another run_dir")
        if own.branched_from != config.resume_from:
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
        _take_history(checkpoint.folder.parents[1], run_dir, step)
    return step


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _take_history(source: Path, run_dir: Path, step: int) -> None:
    Records(run_dir).truncate_to(None)  # What an earlier start logged moves to `discarded`.
    copy_history(source, run_dir, step)


def _catch_up(mirror: Mirror, run_dir: Path, say: Say) -> None:
    theirs = mirror.owner()
    own = RunIdentity.read(run_dir)
    local_steps = list(RunCheckpoints(run_dir).folders())
    mirrored = mirror.whole_steps()
    if not mirrored:
        return
    if local_steps and (own is None or theirs is None or own.id != theirs.id):
        raise ValueError(f"checkpoint.mirror: {mirror.name} holds another run than {run_dir}; name another place")
    newer = [step for step in mirrored if step > max(local_steps, default=-1)]
    if not newer:
        return
    Records(run_dir).require_own(resuming=bool(local_steps))
    if theirs is not None:
        theirs.write(run_dir)
    if _fetch_newest(mirror, newer, run_dir, say) is None and not local_steps:
        raise ValueError(
            f"checkpoint.mirror: no checkpoint in {mirror.name} is whole; restore one, or name another place"
        )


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
