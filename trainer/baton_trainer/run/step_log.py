"""Times a run's steps, and writes what each did to the run's folder, the trackers and the terminal."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from baton import UpdateReport
from baton_trainer.config import TrainingConfig
from baton_trainer.run.display import Display
from baton_trainer.run.records import Records
from baton_trainer.run.trackers import Tracker
from baton_trainer.run.updates import Clock, UpdateOutcome
from baton_trainer.run.warnings import RunWarnings
from baton_trainer.timeline import COMPARING, LOADING, PUBLISHING, TRAINER, TRAINING, WAITING, Timeline
from baton_trainer.types import Metrics, Prompts, StepRecord, Validation


@dataclass(frozen=True)
class _TrainedStep:
    """What is known of a step once it is trained, kept until its row is written."""

    metrics: Metrics
    began_at: float
    learned_at: float


class StepLog:
    """A step's row of metrics is written when its weight update has ended, which may be during the next step."""

    def __init__(
        self,
        config: TrainingConfig,
        records: Records,
        display: Display,
        timeline: Timeline,
        track: Tracker,
        clock: Clock,
        colocated: bool,
    ) -> None:
        self._records = records
        self._display = display
        self._timeline = timeline
        self._keeps_text = config.logging.samples > 0
        self._track = track
        self._clock = clock
        self._has_fleet = config.generates
        self._warnings = RunWarnings(config, colocated, display.say)
        self._unwritten: dict[int, _TrainedStep] = {}
        self._waiting_since = clock()
        self._learning_since = clock()
        self._head_start_seconds = 0.0
        self._comparing_seconds = 0.0

    def doing(self, activity: str) -> None:
        self._display.doing(activity)
        self._timeline.switch(TRAINER, activity)

    def begin_waiting(self) -> None:
        self.doing(WAITING)
        self._waiting_since = self._clock()
        self._head_start_seconds = 0.0

    @contextlib.contextmanager
    def head_start(self) -> Iterator[None]:
        """Times the training that is done before the whole batch has arrived."""
        began = self._clock()
        self.doing(TRAINING)
        yield
        self.doing(WAITING)
        self._head_start_seconds += self._clock() - began

    @contextlib.contextmanager
    def comparing(self) -> Iterator[None]:
        """Times the trainer's scoring of the weights that it has just published, which counts in the next step."""
        began = self._clock()
        self.doing(COMPARING)
        yield
        self._comparing_seconds = self._clock() - began

    def begin_training(self) -> None:
        self.doing(TRAINING)
        self._learning_since = self._clock()

    def end_training(self, step: int, metrics: Metrics, record: StepRecord) -> None:
        learned_at = self._clock()
        self._write_prompts(step, record.prompts)
        self._records.append("timeline", {"step": step, "intervals": self._timeline.take()})
        self.doing(PUBLISHING)
        metrics = metrics | record.metrics
        metrics["time/trainer_wait"] = self._learning_since - self._waiting_since - self._head_start_seconds
        metrics["time/train"] = learned_at - self._learning_since + self._head_start_seconds
        metrics["time/train"] += self._comparing_seconds
        metrics["time/train_on_arrival"] = self._head_start_seconds
        self._unwritten[step] = _TrainedStep(metrics, self._waiting_since - self._comparing_seconds, learned_at)
        self._comparing_seconds = 0.0

    def end_update(self, update: UpdateOutcome) -> None:
        # The report says how long each replica paused, and comes as the last of them goes on.
        for replica in update.report.replicas if update.report else ():
            self._timeline.add(replica.id, LOADING, time.time() - replica.pause_seconds, time.time())
        trained = self._unwritten.pop(update.step, None)
        if trained is None:  # The first update follows no step.
            return
        now = self._clock()
        held = (update.released_at or now) - trained.learned_at
        row = trained.metrics | _update_metrics(update.report)
        row["time/step"] = trained.learned_at + held - trained.began_at
        row["time/publish"] = held
        row["time/commit"] = now - trained.learned_at
        if self._has_fleet:
            for wait in ("time/trainer_wait", "time/replica_wait"):
                row[f"{wait}_share"] = min(row[wait] / (row["time/step"] or 1), 1)
        self._records.append("metrics", {"step": update.step, "version": update.version, **row})
        self._track(update.step, row)
        self._display.step(update.step, row)
        self._warnings.observe(row)

    def validation(self, step: int, result: Validation) -> None:
        examples = result.examples if self._keeps_text else []
        row = {"step": step, "version": result.version, **result.metrics, "examples": examples}
        self._records.append("validation", row)
        self._track(step, {f"validation/{name}": value for name, value in result.metrics.items()})
        self._display.validation(f"held-out, step {step}" if step else "held-out, before training", result)

    def end_run(self, last_step: int, dropped: Prompts) -> None:
        """`dropped` holds the prompts that were dropped after the last step."""
        self._write_prompts(last_step + 1, dropped)
        self._warnings.tell()

    def _write_prompts(self, step: int, prompts: Prompts) -> None:
        if any(prompts.values()):
            self._records.append("prompts", {"step": step, **prompts})


def _update_metrics(report: UpdateReport | None) -> Metrics:
    if report is None:
        return {"update/bytes": 0}
    return {
        "update/bytes": report.bytes_sent,
        "update/pause": max(replica.pause_seconds for replica in report.replicas),
        "update/failed_replicas": sum(replica.outcome != "committed" for replica in report.replicas),
    }
