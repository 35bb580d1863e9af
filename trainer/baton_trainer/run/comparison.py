"""Checks that the replicas compute the trainer's function, by having both score the same tokens on each version.

The trainer scores them right after it has captured a version. The replicas do so in the background once they have
loaded it, and again when a batch is ready. Nothing is done on one measurement alone:

- A replica that departs twice in a row, while another agrees, goes into quarantine and loads its weights again. Its
  tokens are left out, from the last version on which it agreed. It serves again once it agrees on a later version.
- If no replica agrees, the loop pauses for a comparison on four times as many tokens. If that fails, the run stops.
"""

import asyncio
import contextlib
import dataclasses
import logging
import math
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import numpy as np

from baton import BatonError, Span
from baton.clients.coordinator import ReplicaControl
from baton.errors import Code
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton.v1 import weights_pb2
from baton_trainer.config import TrainingConfig
from baton_trainer.run import agreement
from baton_trainer.run.agreement import FixedTokens, Noise, Reading
from baton_trainer.run.display import Display
from baton_trainer.run.progress import Progress
from baton_trainer.run.updates import FleetUpdates
from baton_trainer.timeline import COMPARING, WAITING
from baton_trainer.types import Array, Backend, Metrics

log = logging.getLogger(__name__)

# The loop waits this long for a routine comparison. One that is queued behind long responses ends in the background.
_PATIENCE_SECONDS = 2
# A replica departs from another if its gap is so many times as large. Two gaps on either side of the limit do not.
_DEPARTURE = 3
_VERSIONS_KEPT = 4


class ReplicaComparison:
    """Keeps the scores of recent versions, and which replicas have departed on which of them."""

    def __init__(
        self,
        config: TrainingConfig,
        backend: Backend,
        control: ReplicaControl | None,
        tokenizer: Any,
        weights: FleetUpdates,
        progress: Progress,
        display: Display,
        doing: Callable[[str], None],
    ) -> None:
        """Without `control`, as in a run that has no replicas, it does nothing. `doing` is told why the loop waits."""
        self._config = config
        self._backend = backend
        self._control = control
        self._weights = weights
        self._progress = progress
        self._display = display
        self._doing = doing
        self._tolerance = config.batch.replica_tolerance or math.inf
        self._is_on = control is not None and config.generates and config.batch.replica_tolerance is not None
        self._tokens = FixedTokens.of(tokenizer) if self._is_on else FixedTokens([], [])
        self._noise: Noise | None = None
        self._noise_setting: list[Any] = []  # What the noise depends on.
        self._first_version = 0
        self._trainer_scores: dict[int, Array] = {}  # By the step whose weights gave them.
        self._latest: dict[str, Reading] = {}
        self._agreed_on: dict[str, int] = {}  # The last version on which each replica agreed.
        self._departed_on: dict[str, int] = {}  # For each replica in quarantine, the last on which it did not.
        self._left_out: defaultdict[str, list[range]] = defaultdict(list)  # The versions before a replica's return.
        self._errors: list[str] = []
        self._none_agrees = False
        self._is_confirming = False
        self._seconds = 0.0
        self._asked = 0
        self._answered = 0
        self._changed = tasks.Signal()
        self._one_at_a_time = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None

    def state(self) -> dict[str, Any]:
        if self._noise is None:
            return {}
        return {"replica_noise": dataclasses.asdict(self._noise) | {"setting": self._noise_setting}}

    def restore(self, notes: Mapping[str, Any]) -> list[str]:
        """A resumed run keeps its noise, or it would take a gap that has grown meanwhile for noise."""
        saved = notes.get("replica_noise")
        if saved:
            self._noise = Noise(saved["gap"], saved["surprise"])
            self._noise_setting = saved["setting"]
        return []

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        async with tasks.background(self._watch()) as self._watcher:
            yield

    async def compare_first(self) -> None:
        """Measures the noise, once the first weights are committed. Raises if no replica is near the trainer."""
        if not self._is_on:
            return
        self._first_version = await self._weights.committed_version()
        await self._compare_thoroughly()

    async def follow_update(self, committed: "asyncio.Future[int]") -> None:
        """Scores the weights that were just captured. Call it before the trainer changes them."""
        if not self._is_on:
            return
        began = time.monotonic()
        await self._score_on_trainer(self._progress.step, agreement.ROUTINE_RESPONSES)
        self._seconds += time.monotonic() - began
        committed.add_done_callback(lambda _: self.ask())

    def ask(self) -> None:
        """Starts a comparison in the background."""
        if self._is_on:
            self._asked += 1
            self._changed.notify()

    async def before_training(self) -> None:
        """Looks at the replicas that have made a batch. Raises if all of them depart from the trainer."""
        if not self._is_on:
            return
        began = time.monotonic()
        self._doing(COMPARING)
        self.ask()
        asked = self._asked
        await self._changed.until(lambda: self._answered >= asked, _PATIENCE_SECONDS)
        await self._changed.until(lambda: not self._is_confirming, 2 * timeouts().score)
        if self._watcher is not None and self._watcher.done():
            self._watcher.result()
        if self._none_agrees:
            await self._compare_thoroughly()
        self._doing(WAITING)
        self._seconds += time.monotonic() - began

    def distrusts(self, span: Span) -> bool:
        if span.replica in self._departed_on and span.version >= self._agreed_on.get(span.replica, 0):
            return True
        return any(span.version in versions for versions in self._left_out.get(span.replica, ()))

    def take_metrics(self) -> Metrics:
        """Describes the latest comparison, and how long the loop has spent on comparisons since the last call."""
        if self._noise is None or not self._is_on:
            return {}
        metrics: Metrics = {"replicas/quarantined": len(self._departed_on), "time/comparison": self._seconds}
        self._seconds = 0.0
        healthy = [reading for reading in self._latest.values() if reading.replica not in self._departed_on]
        if healthy:
            worst = max(healthy, key=lambda reading: reading.gap / self._allowed_gap(reading))
            metrics["logprob_gap/numerical"] = worst.gap
            metrics["logprob_gap/numerical_limit"] = self._allowed_gap(worst)
        return metrics

    async def _watch(self) -> None:
        while True:
            await self._changed.until(lambda: self._asked > self._answered, None)
            asked = self._asked
            try:
                async with self._one_at_a_time:
                    await self._judge(await self._read(agreement.ROUTINE_RESPONSES), agreement.ROUTINE_RESPONSES)
            except BatonError as error:
                if not error.retryable:
                    raise
                log.warning("could not compare the replicas with the trainer: %s", error)
            self._answered = asked
            self._changed.notify()

    async def _compare_thoroughly(self) -> None:
        """The trainer stands still meanwhile, so it and the replicas have the same weights."""
        count = agreement.THOROUGH_RESPONSES
        await self._weights.committed_version()
        await self._weights.give_turn_to_trainer()
        # A step that changed no weight sent no update, and the replicas still name an earlier one.
        await self._score_on_trainer(max(self._trainer_scores, default=self._progress.step), count)
        await self._weights.wake_replicas()
        causes = "none serves this run's weights"

        async def compare() -> None:
            nonlocal causes
            readings = await self._read(count)
            # A replica whose engine has died is not asked while it restarts, so an earlier try may hold the cause.
            causes = "; ".join(self._errors) or causes
            if not readings and self._trainer_scores:
                message = f"no replica could be compared with the trainer: {causes} (batch.replica_tolerance)"
                raise BatonError(message, Code.NO_REPLICA)
            if self._noise is None and readings:
                self._take_noise(readings)
            await self._judge(readings, count)
            if readings and self._none_agrees:
                # A replica that gave no answer may be a healthy one, and so is asked again.
                raise BatonError(self._explain_stop(readings), Code.NO_REPLICA if self._errors else Code.INTERNAL)

        async with self._one_at_a_time:
            await tasks.retried(compare, timeouts().load if self._noise else timeouts().replica_wait)

    async def _score_on_trainer(self, step: int, count: int) -> None:
        scores = await self._backend.forward(self._tokens.for_trainer(count), "policy", 1.0)
        self._trainer_scores.pop(step, None)
        if np.isfinite(scores).all():  # The loop has its own check for a trainer that has diverged.
            self._trainer_scores[step] = scores
        for old_step in sorted(self._trainer_scores)[:-_VERSIONS_KEPT]:
            del self._trainer_scores[old_step]

    async def _read(self, count: int) -> list[Reading]:
        """Returns a reading for each replica that scored the tokens on weights that the trainer has scored too."""
        assert self._control is not None
        answers = await self._control.score(self._tokens.for_replicas(count))
        self._errors = [f"replica {scores.status.id}: {scores.error}" for scores in answers if scores.error]
        answers = [scores for scores in answers if not scores.error and scores.status.version >= self._first_version]
        self._notice_quantization(answers)
        if answers and not self._latest:
            self._drop_foreign_noise(answers)
        readings = []
        for scores in answers:
            trainer = self._trainer_scores.get(scores.status.global_steps)
            if trainer is not None and len(trainer) >= len(scores.log_probs):
                readings.append(Reading.of(scores, trainer))
        self._latest = {reading.replica: reading for reading in readings} or self._latest
        return readings

    def _notice_quantization(self, answers: Sequence[weights_pb2.Scores]) -> None:
        """A replica that quantizes may have joined the fleet after the run was planned."""
        for scores in answers:
            if scores.status.quantization and not self._config.rollout_quantization:
                self._config.expect_quantized_rollouts(scores.status.quantization)
                self._display.say(self._config.describe_quantization())

    def _drop_foreign_noise(self, answers: Sequence[weights_pb2.Scores]) -> None:
        """Forgets a checkpoint's noise if the run now has another engine or precision."""
        setting = [
            sorted({f"{scores.status.engine} {scores.status.quantization or scores.dtype}" for scores in answers}),
            self._config.trainer.dtype,
            self._config.model_dump(mode="json").get("rollout", {}).get("vllm"),
        ]
        if setting != self._noise_setting:
            self._noise = None
            self._noise_setting = setting

    def _take_noise(self, readings: Sequence[Reading]) -> None:
        plausible = [reading.comparable_gap for reading in readings if reading.gap <= self._allowed_gap(reading)]
        if plausible:
            self._noise = Noise(statistics.median_low(plausible), readings[0].surprise)

    def _allowed_gap(self, reading: Reading) -> float:
        if self._noise is None:
            return agreement.allowed_first_gap(reading, self._config.batch.max_logprob_gap)
        return self._noise.allowed_gap(reading, self._tolerance)

    def _agreeing(self, readings: Sequence[Reading]) -> list[Reading]:
        return [reading for reading in readings if reading.gap <= self._allowed_gap(reading)]

    def _departing(self, readings: Sequence[Reading]) -> dict[str, Reading]:
        """Returns those that are far from the trainer while another replica is near it."""
        agreeing = self._agreeing(readings)
        nearest = min((reading.comparable_gap for reading in agreeing), default=math.inf)
        departing = {}
        for reading in readings:
            if reading not in agreeing and reading.comparable_gap > _DEPARTURE * nearest:
                departing[reading.replica] = reading
        return departing

    async def _judge(self, readings: Sequence[Reading], count: int) -> None:
        if not readings:
            return
        agreeing = self._agreeing(readings)
        for reading in agreeing:
            await self._on_agreement(reading)
        self._none_agrees = not agreeing
        suspects = self._departing(readings)
        for reading in suspects.values():
            if reading.is_quarantined:
                self._departed_on[reading.replica] = reading.version
        if all(reading.is_quarantined for reading in suspects.values()):
            return
        self._is_confirming = True
        try:
            for name, reading in self._departing(await self._read(count)).items():
                if name in suspects and not reading.is_quarantined:
                    await self._quarantine(reading)
        finally:
            self._is_confirming = False
            self._changed.notify()

    async def _on_agreement(self, reading: Reading) -> None:
        assert self._control is not None
        name = reading.replica
        # A span names only a replica and a version, so new tokens of the same version would look like the bad ones.
        if reading.version <= self._departed_on.get(name, 0):
            return
        if reading.is_quarantined:
            await self._control.quarantine(name, "")
        if self._departed_on.pop(name, None):
            self._left_out[name].append(range(self._agreed_on.get(name, 0), reading.version))
            self._display.say(f"replica {name} agrees with the trainer on step {reading.step}, and serves again")
        self._agreed_on[name] = reading.version

    async def _quarantine(self, reading: Reading) -> None:
        assert self._control is not None
        self._departed_on[reading.replica] = reading.version
        cause = (
            f"on the weights of step {reading.step}, its log-probabilities are {reading.gap:.3g} from the trainer's, "
            f"where {self._allowed_gap(reading):.3g} is allowed"
        )
        self._display.say(
            f"replica {reading.replica} departs from the others: {cause}; it is reloaded, and its tokens are left out"
        )
        await self._control.quarantine(reading.replica, cause)

    def _explain_stop(self, readings: Sequence[Reading]) -> str:
        nearest = min(readings, key=lambda reading: reading.gap)
        names = ", ".join(sorted(reading.replica for reading in readings))
        found = (
            f"no replica computes the trainer's function ({names}): on the same tokens and the weights of step "
            f"{nearest.step}, the log-probabilities are {nearest.gap:.3g} apart, "
            f"where {self._allowed_gap(nearest):.3g} is allowed"
        )
        if self._noise is None:
            return (
                f"{found}. The engine runs this model in another way than the trainer: compare their settings under "
                "rollout.vllm, or try another rollout.engine (batch.max_logprob_gap)"
            )
        if self._config.trainer.lora.rank:
            cause = "the engine leaves out a part of the LoRA adapter: name fewer layers in trainer.lora.targets"
        else:
            cause = "the engine leaves out or spoils a part of each update: try another rollout.engine"
        first_gap = self._noise.gap * nearest.coarseness
        return f"{found}. They were {first_gap:.3g} apart at the start, so {cause} (batch.replica_tolerance)"
