"""A run's checkpoints: which to resume from, which is best, and which to keep."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from baton_trainer.backend.checkpoint import PARTIAL_SUFFIX, Checkpoint, CorruptCheckpoint
from baton_trainer.config import flattened
from baton_trainer.data import contents
from baton_trainer.run.records import Records


class RunCheckpoints:
    """The checkpoint folders of one run, by step."""

    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir / "checkpoints"
        self._records = Records(run_dir)

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:06}"

    def folders(self) -> dict[int, Path]:
        found = (path for path in self._root.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return dict(sorted((int(path.name.removeprefix("step-")), path) for path in found))

    def all(self) -> list[Checkpoint]:
        readable = []
        for folder in self.folders().values():
            with contextlib.suppress(CorruptCheckpoint):
                readable.append(Checkpoint.read(folder))
        return readable

    def last(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def latest_intact(self) -> tuple[Checkpoint | None, dict[Path, str]]:
        """Returns the newest intact checkpoint, and an error message for each newer, corrupt one.

        Raises if every checkpoint is corrupt.
        """
        damaged: dict[Path, str] = {}
        for folder in reversed(self.folders().values()):
            try:
                checkpoint = Checkpoint.read(folder)
                checkpoint.verify()
                return checkpoint, damaged
            except CorruptCheckpoint as error:
                damaged[folder] = str(error)
        if damaged:
            raise ValueError(
                f"no checkpoint is whole: {next(iter(damaged.values()))}; restore it, or take another run_dir"
            )
        return None, damaged

    def set_aside(self, folder: Path) -> Path:
        """Renames a damaged checkpoint, so that it is not overwritten when its step is saved again."""
        names = (folder.with_name(f"{folder.name}.damaged-{number}") for number in itertools.count(1))
        return folder.rename(next(name for name in names if not name.exists()))

    def best(self) -> Checkpoint | None:
        """Returns the checkpoint with the best validation. The later checkpoint wins a tie."""
        scores = self.scores()
        scored = [checkpoint for checkpoint in reversed(self.all()) if checkpoint.notes["step"] in scores]
        return max(scored, key=lambda checkpoint: scores[checkpoint.notes["step"]], default=None)

    def is_new_best(self, step: int) -> bool:
        """Returns whether this step's validation is better than that of every other trained step."""
        scores = self.scores()
        scores.pop(0, None)
        own = scores.pop(step, None)
        return own is not None and all(own > score for score in scores.values())

    def scores(self) -> dict[int, float]:
        """Returns each validated step's reward or, without rewards, its negated loss."""
        rows = [row for row in self._records.rows("validation") if row.get("reward/mean") is not None]
        # Each validation scored its failed samples with its own lowest reward. To compare validations fairly, those
        # samples are rescored with the lowest reward of any validation.
        worst = min((row.get("reward/worst", 0.0) for row in rows), default=0.0)
        scores = {
            row["step"]: row["reward/mean"] + row.get("reward/missing", 0) * (worst - row.get("reward/worst", 0.0))
            for row in rows
            if row.get("reward/missing") != 1
        }
        if not rows:
            scores = {
                row["step"]: -row["loss"] for row in self._records.rows("validation") if row.get("loss") is not None
            }
        return scores

    def prune(self, keep: int, spared_step: Callable[[], int | None] = lambda: None) -> None:
        best = self.best()
        for checkpoint in self.all()[:-keep]:
            # A checkpoint is renamed before it is deleted, so that a half-deleted one never looks complete.
            if checkpoint != best and checkpoint.notes["step"] != spared_step():
                checkpoint.folder.rename(checkpoint.folder.with_name(checkpoint.folder.name + PARTIAL_SUFFIX))
        for folder in self._root.glob("step-*"):
            # In version 1 of the checkpoint format, an unfinished folder ends in `.partial`.
            if re.fullmatch(rf"step-\d+({PARTIAL_SUFFIX}|\.partial)", folder.name):
                _remove(folder)


def _remove(folder: Path) -> None:
    """What a link points to is not this run's, so only the link is removed."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder)


def copy_history(source: Path, run_dir: Path, last_step: int) -> None:
    """Copies what goes with a checkpoint: the records up to its step, and the digests of its data's rows."""
    Records(source).copy_to(run_dir, last_step)
    if (source / contents.FOLDER).is_dir():
        shutil.copytree(source / contents.FOLDER, run_dir / contents.FOLDER, dirs_exist_ok=True)


def config_changes(saved: dict[str, Any], config: BaseModel) -> list[str]:
    before = dict(flattened(saved))
    now = dict(flattened(config.model_dump(mode="json")))
    now.pop("trainer.lora.targets", None)  # Other layers are refused, so at most the wording differs.
    # A setting that the checkpoint lacks was added in a later release, so it is not reported as changed.
    return [f"{key}: {before[key]} -> {value}" for key, value in now.items() if before.get(key, value) != value]
