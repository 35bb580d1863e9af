"""Saves and restores a run. A resumed run and restarted trainer ranks both begin at the last checkpoint."""

import asyncio
import shlex
from collections.abc import Awaitable, Sequence
from typing import Any

from baton import BatonError
from baton_trainer.config import TrainingConfig
from baton_trainer.data.templates import keep_chat_template
from baton_trainer.run.archive.keeping import Archive, discard_rollouts
from baton_trainer.run.checkpoints import RunCheckpoints, config_changes
from baton_trainer.run.display import Display
from baton_trainer.run.mirror import Mirroring
from baton_trainer.run.model_folder import updating_model
from baton_trainer.run.progress import Progress
from baton_trainer.run.records import Records, new_discarded_folder
from baton_trainer.run.updates import Clock, FleetUpdates
from baton_trainer.types import Backend, Stateful


class Saver:
    """Writes one checkpoint at a time, while training goes on. Each holds the backend's state and that of `parts`."""

    def __init__(
        self,
        config: TrainingConfig,
        backend: Backend,
        weights: FleetUpdates,
        progress: Progress,
        parts: Sequence[Stateful],
        records: Records,
        archive: Archive,
        display: Display,
        clock: Clock,
    ) -> None:
        self.saved_step = 0
        self._config = config
        self._backend = backend
        self._weights = weights
        self._progress = progress
        self._parts = parts
        self._records = records
        self._archive = archive
        self._display = display
        mirror = config.checkpoint.mirror
        self._mirroring = Mirroring(mirror, config.run_dir, config.checkpoint.keep, display.say) if mirror else None
        self._clock = clock
        self._checkpoints = RunCheckpoints(config.run_dir)
        self._saved_at = clock()
        self._writing: asyncio.Future[None] | None = None

    async def restore(self) -> None:
        """Goes back to the last intact checkpoint, if there is one, and sets aside the records of later steps."""
        await self._weights.give_turn_to_trainer()
        checkpoint, damaged = await asyncio.to_thread(self._checkpoints.latest_intact)
        for folder, cause in damaged.items():
            self._display.say(f"{cause}; that checkpoint is kept as {self._checkpoints.set_aside(folder)}")
        last_step = checkpoint.notes["step"] if checkpoint else None
        discarded = self._records.truncate_to(last_step) or new_discarded_folder(self._config.run_dir)
        discard_rollouts(self._config.run_dir, last_step, discarded)
        if discarded.exists():
            which = f"after step {checkpoint.notes['step']}" if checkpoint else "of an earlier start"
            self._display.say(f"no checkpoint holds the steps {which}; their records were moved to {discarded}")
        if checkpoint is not None:
            self._restore_parts(checkpoint.notes)
            await self._backend.load(checkpoint.folder)
            self.saved_step = checkpoint.notes["step"]
            if self._mirroring is not None:
                await self._mirroring.resume(self.saved_step)
        # Ranks that restarted in the background may have been given a part of a step before the loop learned of it.
        await self._backend.discard_gradient()
        optimizer_steps = await self._backend.count_optimizer_steps()
        self._progress.resume(self.saved_step, optimizer_steps, self._records.rows("metrics"))

    def is_due(self, was_validated: bool) -> bool:
        rules = self._config.checkpoint
        step = self._progress.step
        if was_validated and self._checkpoints.is_new_best(step):
            return True
        if rules.minutes and self._clock() - self._saved_at >= 60 * rules.minutes:
            return True
        return rules.every is not None and step % rules.every == 0

    async def start(self) -> None:
        """Returns once the trainer has copied its state for writing."""
        await self.finish()
        step = self._progress.step
        if step == self.saved_step:
            return
        await self._weights.give_turn_to_trainer()
        notes: dict[str, Any] = {"step": step, "config": self._config.model_dump(mode="json")}
        if self._records.unwritten:
            notes["unwritten"] = list(self._records.unwritten)
        for part in self._parts:
            notes |= part.state()
        written = await self._backend.save(self._checkpoints.folder(step), notes)
        self._saved_at = self._clock()
        self._writing = asyncio.ensure_future(self._keep(step, written))

    async def finish(self) -> None:
        """Waits until the checkpoint that is being written is whole, and raises if it has failed."""
        writing = self._writing
        if writing is not None:
            await asyncio.wait([writing])
            self._writing = None
            writing.result()

    async def finish_mirroring(self) -> None:
        if self._mirroring is not None:
            await self._mirroring.finish()

    async def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            await self.finish()

    async def save_model(self) -> None:
        await self._weights.give_turn_to_trainer()
        with updating_model(self._config.run_dir, self._display.say) as folder:
            await self._backend.save_model(folder)
            keep_chat_template(folder, self._config.data.chat_template)
        self._display.say(f"the trained model is in {self._config.run_dir / 'model'}")

    async def save_on_exit(self, has_trainer_restarted: bool) -> None:
        """Saves a checkpoint if possible, so that an interrupt or a failure loses no finished step."""
        await asyncio.gather(self.finish(), self._archive.finish(), return_exceptions=True)
        if has_trainer_restarted:  # The next try must not send the same checkpoint at the same time.
            await asyncio.gather(self.finish_mirroring(), return_exceptions=True)
            return
        try:
            if await self._agrees_with_backend():
                await self.start()
                await self.finish()
        except (BatonError, OSError) as error:
            self._display.say(f"could not save step {self._progress.step}: {error}")
        self._say_how_to_resume()
        try:
            await self.finish_mirroring()
        except BatonError as error:
            self._display.say(str(error))

    async def _agrees_with_backend(self) -> bool:
        """In mid-step, or after a restart that nobody has noticed, the weights are not those of the data position."""
        if self._progress.is_in_step or self._progress.step <= self.saved_step:
            return False
        return await self._backend.count_optimizer_steps() == self._progress.optimizer_steps

    def _restore_parts(self, notes: dict[str, Any]) -> None:
        self._display.say(f"resuming from step {notes['step']}")
        remarks = [f"changed: {change}" for change in config_changes(notes["config"], self._config)]
        for part in self._parts:
            remarks += part.restore(notes)
        for remark in remarks:
            self._display.say(f"  {remark}")
        self._records.restore(notes.get("unwritten", []))

    async def _keep(self, step: int, written: Awaitable[None]) -> None:
        await written
        self.saved_step = step
        self._saved_at = self._clock()
        await asyncio.to_thread(self._checkpoints.prune, self._config.checkpoint.keep, self._step_being_mirrored)
        if self._mirroring is not None:
            self._mirroring.add(step)

    def _step_being_mirrored(self) -> int | None:
        return self._mirroring.sending if self._mirroring else None

    def _say_how_to_resume(self) -> None:
        if not self.saved_step:
            self._display.say("no step is saved, so the same command starts from the beginning")
            return
        folder = self._checkpoints.folder(self.saved_step)
        setting = shlex.quote(f"run_dir={self._config.run_dir}")
        self._display.say(f"step {self.saved_step} is saved in {folder}; to go on, run the same command with {setting}")
