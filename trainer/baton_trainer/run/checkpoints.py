"""A run's checkpoints: which to resume from, which is best, and which to keep."""

import re
import shutil
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from baton_trainer.backend.checkpoint import PARTIAL_SUFFIX, Checkpoint
from baton_trainer.config import flattened
from baton_trainer.run.records import Records


class RunCheckpoints:
    """`run_dir/checkpoints/step-N`, as the loop writes them. Their notes hold the `step`."""

    def __init__(self, run_dir: Path) -> None:
        self._root = run_dir / "checkpoints"
        self._records = Records(run_dir)

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:06}"

    def all(self) -> list[Checkpoint]:
        folders = [each for each in self._root.glob("step-*") if re.fullmatch(r"step-\d+", each.name)]
        return sorted(map(Checkpoint.read, folders), key=lambda each: each.notes["step"])

    def last(self) -> Checkpoint | None:
        return next(reversed(self.all()), None)

    def best(self) -> Checkpoint | None:
        """By validation reward. The later one wins a tie."""
        rows = [row for row in self._records.rows("validation") if row.get("reward/mean") is not None]
        # Each validation counted its failed samples at its own worst reward. Here all count at the run's worst.
        worst = min((row.get("reward/worst", 0.0) for row in rows), default=0.0)
        scores = {
            row["step"]: row["reward/mean"] + row.get("reward/missing", 0) * (worst - row.get("reward/worst", 0.0))
            for row in rows
            if row.get("reward/missing") != 1
        }
        scored = [each for each in reversed(self.all()) if each.notes["step"] in scores]
        return max(scored, key=lambda each: scores[each.notes["step"]], default=None)

    def prune(self, keep: int) -> None:
        best = self.best()
        for checkpoint in self.all()[:-keep]:
            if checkpoint != best:  # It loses its name first, so that a kill leaves no half of one.
                checkpoint.folder.rename(checkpoint.folder.with_name(checkpoint.folder.name + PARTIAL_SUFFIX))
        for partial in self._root.glob(f"*{PARTIAL_SUFFIX}"):
            shutil.rmtree(partial)


def config_changes(saved: dict[str, Any], config: BaseModel) -> list[str]:
    """What differs between a checkpoint's config and the one that it is resumed with."""
    before, now = dict(flattened(saved)), dict(flattened(config.model_dump(mode="json")))
    # A key that the checkpoint does not know is from a later release, and is no change by the user.
    return [f"{key}: {before[key]} -> {value}" for key, value in now.items() if before.get(key, value) != value]
