"""Writes a run's trajectories behind its loop, and keeps them under the cap on disk."""

import asyncio
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from baton.errors import one_line, writing
from baton.types import GB
from baton_trainer.config import LoggingConfig
from baton_trainer.types import RolloutRows

if TYPE_CHECKING:
    from baton_trainer.run.archive.files import StepFiles

TRAINING_FOLDER = "rollouts"
VALIDATION_FOLDER = "validation_rollouts"


class Archive:
    """Writes one file at a time, in a thread. The loop waits only if it is a whole file ahead."""

    def __init__(self, run_dir: Path, config: LoggingConfig, say: Callable[[str], None]) -> None:
        self._run_dir = run_dir
        self._config = config
        self._say = say
        self._thread = ThreadPoolExecutor(1, "baton-rollouts")
        self._writing: asyncio.Future[None] | None = None
        self._sizes: dict[tuple[int, str], int] | None = None  # Each file's size, by its step and folder.
        self._stripped: set[tuple[int, str]] = set()

    async def keep(self, folder: str, step: int, rows: RolloutRows | None) -> None:
        """`rows` is called in the thread. This raises if the file before could not be written."""
        await self.finish()
        if rows is not None and self._config.rollouts_gigabytes:
            self._writing = asyncio.wrap_future(self._thread.submit(self._write, folder, step, rows))

    async def finish(self) -> None:
        writing_file = self._writing
        if writing_file is not None:
            await asyncio.wait([writing_file])
            self._writing = None
            writing_file.result()

    def _files(self, folder: str) -> "StepFiles":
        return _files_in(self._run_dir / folder)

    def _write(self, folder: str, step: int, rows: RolloutRows) -> None:
        keeps_text = self._config.samples > 0
        files = self._files(folder)
        try:
            described = rows(keeps_text)
            if not described:
                return
            files.write(step, [row | {"step": step} for row in described], keeps_text)
        except OSError:
            raise
        except Exception as error:  # An odd value from a user's environment is no reason to stop training.
            self._say(f"warning: the rollouts of step {step} are not kept: {one_line(error)}")
            return
        if self._sizes is None:
            self._sizes = {
                (kept, name): self._files(name).path(kept).stat().st_size
                for name in (TRAINING_FOLDER, VALIDATION_FOLDER)
                for kept in self._files(name).steps()
            }
        self._sizes[step, folder] = files.path(step).stat().st_size
        self._keep_under_cap(self._sizes)

    def _keep_under_cap(self, sizes: dict[tuple[int, str], int]) -> None:
        excess = sum(sizes.values()) - self._config.rollouts_gigabytes * GB
        for step, folder in sorted(sizes.keys() - self._stripped):
            if excess <= 0:
                return
            if not self._stripped and self._config.samples:
                self._say("the rollouts have reached logging.rollouts_gigabytes, so the oldest steps lose their text")
            self._stripped.add((step, folder))
            files = self._files(folder)
            excess -= sizes[step, folder]
            try:
                if files.has_text(step):
                    files.drop_text(step)
                sizes[step, folder] = files.path(step).stat().st_size
            except ValueError:  # The user has removed the file, or it is damaged. Neither should stop the run.
                sizes[step, folder] = 0
            excess += sizes[step, folder]


def discard_rollouts(run_dir: Path, last_step: int | None, discarded: Path) -> None:
    """Moves the files of later steps (all, if it is None) into `discarded`, since those steps will be run again."""
    for folder in (TRAINING_FOLDER, VALIDATION_FOLDER):
        if not (run_dir / folder).is_dir():
            continue
        files = _files_in(run_dir / folder)
        for later in (step for step in files.steps() if last_step is None or step > last_step):
            with writing(discarded):
                (discarded / folder).mkdir(parents=True, exist_ok=True)
                shutil.move(files.path(later), discarded / folder)


def _files_in(folder: Path) -> "StepFiles":
    from baton_trainer.run.archive.files import StepFiles  # A run that keeps no rollouts needs no pyarrow.

    return StepFiles(folder)
