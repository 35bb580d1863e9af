"""A run's progress: its step, what it records after each step, and when it saves.

The state of a run is that of its last checkpoint. A resumed run and restarted trainer ranks both begin there.
"""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from baton import BatonError, UpdateReport
from baton.errors import Code
from baton_trainer.config import TrainingConfig
from baton_trainer.data.templates import keep_chat_template
from baton_trainer.run.checkpoints import RunCheckpoints, config_changes
from baton_trainer.run.display import Display
from baton_trainer.run.model_folder import updating_model
from baton_trainer.run.records import Records
from baton_trainer.run.trackers import Tracker
from baton_trainer.run.updates import Clock, Colocation, FleetUpdates
from baton_trainer.run.warnings import RunWarnings
from baton_trainer.types import Backend, Group, Metrics, Prompts, Stateful, StepRecord, Validation

# A run stops after this many steps in a row whose gradients were all not finite.
MAX_FRUITLESS_STEPS = 10
_NOT_FINITE = "the rewards, the advantages or the loss are not finite"


class Validator(NamedTuple):
    groups: Callable[[int], Awaitable[Validation]]  # This function runs the held-out tasks on the given weight version.
    loss: Callable[[Sequence[Group]], Awaitable[float]]


class Run:
    def __init__(
        self, config: TrainingConfig, backend: Backend, track: Tracker, clock: Clock, colocation: Colocation | None
    ) -> None:
        self.display = Display(shows_loss=config.has_held_out_loss)
        self.step = self.saved_step = 0
        self.is_colocated = colocation is not None
        self._config, self._backend, self._track, self._clock = config, backend, track, clock
        self._colocation, self._has_fleet = colocation, config.method != "sft"
        self._records = Records(config.run_dir)
        self._checkpoints = RunCheckpoints(config.run_dir)
        self._warnings = RunWarnings(config, colocation is not None, self.display.say)
        self._parts: Sequence[Stateful] = ()
        self._validated: set[int] = set()
        self._optimizer_steps = self._skipped_steps = 0
        self._fruitless_steps = 0  # This counts the latest steps in which every optimizer step was skipped.
        self._in_step = False
        self._updates = FleetUpdates(backend, config.update.interrupt, self.display.say, clock)
        self._saved_at = self._waiting_since = self._learning_since = clock()
        self._uninterrupted: asyncio.Future[Any] | None = None
        self._writing: asyncio.Future[None] | None = None  # This task writes a checkpoint while training goes on.

    @contextlib.asynccontextmanager
    async def resumed(self, parts: Sequence[Stateful], total_steps: int) -> AsyncIterator[None]:
        """A context manager that restores the last checkpoint, and saves one if the run fails or is interrupted."""
        self._parts = parts
        try:
            with self.display.bar(total_steps):
                await self.give_turn_to_trainer()
                await self._restore()
                yield
        except (Exception, asyncio.CancelledError) as error:
            await self._save_on_exit(error)
            if not (isinstance(error, BatonError) and error.code is Code.TRAINER_RESTARTED):
                self._say_resume_hint()
            raise

    async def take_step(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs one training step, which Ctrl-C lets finish so that weights, data position and logs agree."""

        async def in_turn() -> None:
            await self.give_turn_to_trainer()
            await work()

        self._in_step, self._learning_since = True, self._clock()
        self.display.doing("training")
        await self._shielded(in_turn())

    async def publish_first(self) -> "asyncio.Future[int]":
        committed = await self._updates.start(self.step, has_changed=self._has_fleet)
        await self._updates.committed()
        return committed

    async def publish_step(self, metrics: Metrics, record: StepRecord) -> "asyncio.Future[int]":
        """Starts the weight update, and returns once training may go on. Metrics are written when the update ends."""
        self.step, self._in_step, learned_at = self.step + 1, False, self._clock()
        step, waiting_since, released_at = self.step, self._waiting_since, None
        self._optimizer_steps += int(metrics["optimizer/steps"])
        self._skipped_steps += int(metrics["optimizer/skipped"])
        self._count_fruitless(metrics)
        self._record_prompts(step, record.prompts)
        if record.samples:
            self._records.append("samples", {"step": step, "samples": record.samples})
        metrics = metrics | record.metrics
        metrics["time/trainer_wait"] = self._learning_since - waiting_since
        metrics["time/train"] = learned_at - self._learning_since

        def write_row(report: UpdateReport | None) -> None:
            now = self._clock()
            held = (released_at or now) - learned_at
            times = {"time/step": learned_at + held - waiting_since, "time/update": held, "time/publish": held}
            row = metrics | _update_metrics(report) | times | {"time/commit": now - learned_at}
            for wait in ("time/trainer_wait", "time/replica_wait") if self._has_fleet else ():
                row[f"{wait}_share"] = min(row[wait] / (row["time/step"] or 1), 1)
            self._records.append("metrics", {"step": step, "version": self._updates.version, **row})
            self._track(step, row)
            self.display.step(step, row)
            self._warnings.observe(row)

        committed = await self._updates.start(step, self._has_fleet and metrics["optimizer/steps"] > 0, write_row)
        released_at = self._clock()
        return committed

    async def between_steps(self, validator: Validator) -> None:
        rules, saves = self._config.validation, self._config.checkpoint
        self._records.flush()
        if self._writing is not None and self._writing.done():
            await self._finish_saving()
        if self._skipped_steps:  # A resumed run first gets a step in which to show that the cause is mended.
            self._require_learning(MAX_FRUITLESS_STEPS)
        is_best = False
        if (self.step and _due(self.step, rules.every)) or (not self.step and rules.before):
            await self._validate(validator)
            is_best = self._checkpoints.is_new_best(self.step)
        is_time = saves.minutes and self._clock() - self._saved_at >= 60 * saves.minutes
        if is_best or is_time or _due(self.step, saves.every):
            # A step's metrics are written when its weight update ends, and must be on disk before its checkpoint.
            await self._updates.committed()
            await self._shielded(self._start_saving())
        self.display.doing("generating")
        self._waiting_since = self._clock()

    async def finish(self, validator: Validator, dropped: Prompts) -> None:
        await self._updates.committed()
        self._record_prompts(self.step + 1, dropped)
        self._warnings.tell()
        # One bad batch at the very end does not fail a run, unless it is half of the run or all that it trained.
        self._require_learning(2 if self.step > 2 and self._optimizer_steps else 1)
        await self._validate(validator)
        await self._shielded(self._start_saving())
        await self._finish_saving()
        self._records.flush()
        await self.give_turn_to_trainer()
        with updating_model(self._config.run_dir, self.display.say) as folder:
            await self._backend.save_model(folder)
            keep_chat_template(folder, self._config.data.chat_template)
        self.display.say(f"the trained model is in {self._config.run_dir / 'model'}")

    async def _restore(self) -> None:
        checkpoint, damaged = await asyncio.to_thread(self._checkpoints.latest_intact)
        for folder, cause in damaged.items():
            self.display.say(f"{cause}; that checkpoint is kept as {self._checkpoints.set_aside(folder)}")
        if discarded := self._records.truncate_to(checkpoint.notes["step"] if checkpoint else None):
            which = f"after step {checkpoint.notes['step']}" if checkpoint else "of an earlier start"
            self.display.say(f"no checkpoint holds the steps {which}; their records were moved to {discarded}")
        if checkpoint is not None:
            self.display.say(f"resuming from step {checkpoint.notes['step']}")
            remarks = [f"changed: {change}" for change in config_changes(checkpoint.notes["config"], self._config)]
            for remark in remarks + [remark for part in self._parts for remark in part.restore(checkpoint.notes)]:
                self.display.say(f"  {remark}")
            self._records.restore(checkpoint.notes.get("unwritten", []))
            await self._backend.load(checkpoint.folder)
            self.step = self.saved_step = checkpoint.notes["step"]
        self._optimizer_steps = await self._backend.count_optimizer_steps()
        self._validated = {row["step"] for row in self._records.rows("validation")}
        for row in self._records.rows("metrics"):
            self._count_fruitless(row)

    def _count_fruitless(self, metrics: Metrics) -> None:
        if metrics.get("optimizer/steps"):
            self._fruitless_steps = 0
        elif metrics.get("optimizer/skipped"):
            self._fruitless_steps += 1

    def _require_learning(self, limit: int) -> None:
        """Raises if the last `limit` steps, or more, all left the policy as it was for want of a finite gradient."""
        if self._fruitless_steps < limit:
            return
        if self._skipped_steps and not self._optimizer_steps:
            raise BatonError(
                f"all {self._skipped_steps} optimizer steps were skipped, so nothing was learned: {_NOT_FINITE}"
            )
        last_learned = self.step - self._fruitless_steps
        raise BatonError(f"every optimizer step after step {last_learned} was skipped: {_NOT_FINITE}")

    def _record_prompts(self, step: int, prompts: Prompts) -> None:
        if any(prompts.values()):
            self._records.append("prompts", {"step": step, **prompts})

    async def _validate(self, validator: Validator) -> None:
        if self.step in self._validated or not any(each.data.validation for each in self._config.sources.values()):
            return
        self.display.doing("validating")
        await self._updates.committed()
        await self.wake_replicas()
        result = await validator.groups(self._updates.version)
        if self._config.has_held_out_loss and any(group.scored for group in result.groups):
            await self.give_turn_to_trainer()
            result.metrics["loss"] = await validator.loss(result.groups)
        self._validated.add(self.step)
        row = {"step": self.step, "version": result.version, **result.metrics, "examples": result.examples}
        self._records.append("validation", row)
        self._track(self.step, {f"validation/{name}": value for name, value in result.metrics.items()})
        self.display.validation(f"held-out, step {self.step}" if self.step else "held-out, before training", result)

    async def _start_saving(self) -> None:
        """Returns once the trainer has copied its state for writing. One checkpoint is written at a time."""

        async def keep(step: int, written: Awaitable[None]) -> None:
            await written
            self.saved_step, self._saved_at = step, self._clock()
            await asyncio.to_thread(self._checkpoints.prune, self._config.checkpoint.keep)

        await self._finish_saving()
        if self.step == self.saved_step:
            return
        self.display.doing("saving")
        await self.give_turn_to_trainer()
        notes: dict[str, Any] = {"step": self.step, "config": self._config.model_dump(mode="json")}
        if self._records.unwritten:
            notes["unwritten"] = list(self._records.unwritten)
        notes |= {name: value for part in self._parts for name, value in part.state().items()}
        written, self._saved_at = await self._backend.save(self._checkpoints.folder(self.step), notes), self._clock()
        self._writing = asyncio.ensure_future(keep(self.step, written))

    async def _finish_saving(self) -> None:
        if (writing := self._writing) is not None:
            await asyncio.wait([writing])
            self._writing = None
            writing.result()

    async def _save_on_exit(self, cause: BaseException) -> None:
        """Saves a checkpoint if possible, so that an interrupt or a failure loses no finished step."""
        self._updates.stopping.set()
        if isinstance(cause, asyncio.CancelledError):
            self.display.say("stopping: saving a checkpoint first (interrupt again to skip it)")
        await asyncio.gather(*filter(None, [self._uninterrupted]), return_exceptions=True)
        await self._updates.stop()
        await asyncio.gather(self._finish_saving(), return_exceptions=True)
        # Nothing is saved in mid-step or after a trainer restart, when weights and data position may disagree.
        if self._in_step or (isinstance(cause, BatonError) and cause.code is Code.TRAINER_RESTARTED):
            return
        try:
            if await self._backend.count_optimizer_steps() == self._optimizer_steps:
                await self._start_saving()
                await self._finish_saving()
        except (BatonError, OSError) as error:
            self.display.say(f"could not save step {self.step}: {error}")

    def _say_resume_hint(self) -> None:
        if self.saved_step:
            saved, run_dir = self._checkpoints.folder(self.saved_step), shlex.quote(f"run_dir={self._config.run_dir}")
            self.display.say(
                f"step {self.saved_step} is saved in {saved}; to go on, run the same command with {run_dir}"
            )
        else:
            self.display.say("no step is saved, so the same command starts from the beginning")

    async def give_turn_to_trainer(self) -> None:
        if self._colocation is not None:
            await self._colocation.to_trainer()

    async def committed_version(self) -> int:
        await self._updates.committed()
        return self._updates.version

    async def wake_replicas(self) -> None:
        if self._colocation is not None:
            # Replicas woken during a weight update would load weights twice: the old version, then the new.
            await self._updates.committed()
            await self._colocation.to_replicas(self._backend.offload)

    async def _shielded(self, work: Awaitable[None]) -> None:
        self._uninterrupted = asyncio.ensure_future(work)
        await asyncio.shield(self._uninterrupted)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _update_metrics(report: UpdateReport | None) -> Metrics:
    if report is None:
        return {"update/bytes": 0}
    return {
        "update/bytes": report.bytes_sent,
        "update/pause": max(replica.pause_seconds for replica in report.replicas),
        "update/failed_replicas": sum(replica.outcome != "committed" for replica in report.replicas),
    }
