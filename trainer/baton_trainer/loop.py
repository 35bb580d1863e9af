"""The training loop. Rollouts are generated continuously; each step trains on a batch and sends out the new weights."""

import asyncio
import contextlib

from baton import BatonError
from baton.clients.coordinator import ReplicaControl
from baton.errors import Code
from baton_trainer.algorithms.head_start import HeadStart
from baton_trainer.algorithms.method import Method
from baton_trainer.config import TrainingConfig
from baton_trainer.rollouts.source import Source
from baton_trainer.run.archive.keeping import TRAINING_FOLDER, VALIDATION_FOLDER, Archive
from baton_trainer.run.comparison import ReplicaComparison
from baton_trainer.run.display import Display
from baton_trainer.run.interrupts import Interrupts
from baton_trainer.run.progress import Progress
from baton_trainer.run.records import Records
from baton_trainer.run.saver import Saver
from baton_trainer.run.step_log import StepLog
from baton_trainer.run.trackers import Tracker
from baton_trainer.run.updates import Clock, Colocation, FleetUpdates
from baton_trainer.run.validations import Validations
from baton_trainer.timeline import SAVING, VALIDATING, Timeline
from baton_trainer.types import Backend


class TrainingLoop:
    """Trains from the last checkpoint to the end. `steps` reads in the order in which things happen."""

    def __init__(
        self,
        config: TrainingConfig,
        rollouts: Source,
        method: Method,
        backend: Backend,
        control: ReplicaControl | None,
        colocation: Colocation | None,
        track: Tracker,
        clock: Clock,
        timeline: Timeline,
    ) -> None:
        self.config = config
        self.rollouts = rollouts
        self.method = method
        self.backend = backend
        self.progress = Progress()
        self.records = Records(config.run_dir)
        self.display = Display(shows_loss=config.has_held_out_loss)
        self.archive = Archive(config.run_dir, config.logging, self.display.say)
        self.log = StepLog(config, self.records, self.display, timeline, track, clock, colocated=colocation is not None)
        self.weights = FleetUpdates(config, backend, colocation, self.display.say, clock, self.log.end_update, timeline)
        self.comparison = ReplicaComparison(
            config, backend, control, rollouts.tokenizer, self.weights, self.progress, self.display, self.log.doing
        )
        self.validations = Validations(config, self.weights, rollouts.validate, method.held_out_loss)
        parts = (rollouts, method, self.comparison)
        self.saver = Saver(
            config, backend, self.weights, self.progress, parts, self.records, self.archive, self.display, clock
        )
        self.interrupts = Interrupts(self._on_interrupt)

    async def steps(self) -> None:
        await self.saver.restore()
        self.validations.resume(self.records)
        self.method.total_steps = self.rollouts.total_steps  # A resume may have changed how long the data lasts.
        self.display.set_total(self.rollouts.total_steps)

        committed = await self.weights.publish(self.progress.step)
        await self.weights.committed_version()
        await self.comparison.compare_first()
        await self.validate_and_save_if_due()
        self.rollouts.advance(committed, self.progress.step)

        while self.rollouts.has_steps_left:
            self.log.begin_waiting()
            head_start = HeadStart(self.progress.step + 1, self.method, self.backend)
            async for groups in self.rollouts.arriving(self.weights.least_share, self._wake_replicas):
                with self.log.head_start():
                    await self.weights.give_turn_to_trainer()
                    await head_start.train_on(groups)  # This adds to the gradient, and changes no weight.
            groups = await self.rollouts.take(self._wake_replicas, check=self.comparison)
            if not groups.trained:
                break

            with self.interrupts.deferred():
                step = self.progress.begin_step()
                self.log.begin_training()
                await self.weights.give_turn_to_trainer()
                prepared = await head_start.complete(groups)  # Rewards become advantages.
                await self.method.review(prepared)
                async for part in self.method.mini_batches(prepared):
                    loss_metrics, divisor = await head_start.forward_backward(prepared, part)
                    await self.method.observe(prepared, part, loss_metrics)
                    optimizer_metrics = await self.backend.optim_step(part.learning_rate, part.loss.role, divisor)
                    await self.method.observe(prepared, part, optimizer_metrics)
                metrics = self.method.finish(prepared) | self.comparison.take_metrics()
                record = self.rollouts.consume(groups, prepared.mean_advantages())
                self.progress.end_step(metrics)
                self.log.end_training(step, metrics, record)

                # This returns after the capture. The update ends in the background, during the next step.
                has_changed = metrics["optimizer/steps"] > 0
                committed = await self.weights.publish(step, has_changed)
                self.rollouts.advance(committed, step)
                if has_changed:
                    with self.log.comparing():
                        await self.comparison.follow_update(committed)
                await self.archive.keep(TRAINING_FOLDER, step, record.rollouts)

            self.records.flush()
            await self.saver.raise_if_failed()
            self.progress.require_learning()
            await self.validate_and_save_if_due()

        await self.weights.committed_version()
        self.log.end_run(self.progress.step, self.rollouts.dropped_at_end.prompts)
        await self.archive.keep(TRAINING_FOLDER, self.progress.step + 1, self.rollouts.dropped_at_end.rollouts)
        self.progress.require_learning_at_end()
        await self.validate()
        await self.save()
        await self.saver.finish()
        self.records.flush()
        await self.saver.save_model()
        await self.saver.finish_mirroring()

    async def validate_and_save_if_due(self) -> None:
        is_scheduled = self.validations.is_scheduled(self.progress.step)
        if is_scheduled:
            await self.validate()
        if self.saver.is_due(was_validated=is_scheduled):
            await self.save()

    async def validate(self) -> None:
        step = self.progress.step
        if self.validations.is_missing(step):
            self.log.doing(VALIDATING)
            result = await self.validations.run(step)
            await self.archive.keep(VALIDATION_FOLDER, step, result.rollouts)
            self.log.validation(step, result)

    async def save(self) -> None:
        # A step's metrics are written when its update ends. They and its rollouts are on disk before its checkpoint.
        self.log.doing(SAVING)
        await self.weights.committed_version()
        await self.archive.finish()
        with self.interrupts.deferred():
            await self.saver.start()

    async def run(self) -> None:
        """Runs `steps`, and saves what is finished if they fail or are interrupted."""
        async with contextlib.aclosing(self.rollouts):
            try:
                with self.display.bar(self.rollouts.total_steps):
                    async with self.comparison.watching():
                        await self.interrupts.guard(self.steps())
            except (Exception, asyncio.CancelledError) as error:
                await self.weights.stop()
                await self.saver.save_on_exit(isinstance(error, BatonError) and error.code is Code.TRAINER_RESTARTED)
                raise

    async def _wake_replicas(self) -> None:
        await self.weights.wake_replicas()
        if self.weights.is_colocated:  # They load their weights as they wake.
            self.comparison.ask()

    def _on_interrupt(self) -> None:
        self.weights.stopping.set()
        self.display.say("stopping: saving a checkpoint first (interrupt again to skip it)")
