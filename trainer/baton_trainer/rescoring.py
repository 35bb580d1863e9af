"""`baton score`: runs a reward over a run's kept rollouts, in this process, and says what it would change."""

import asyncio
import contextlib
import itertools
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from baton import Generation, Span
from baton.model.prompts import MAX_MARKER_TOKENS
from baton.runtime import access
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.config import TrainingConfig
from baton_trainer.data.mixture import Mixture
from baton_trainer.rollouts.environments.cases import case_of_episode
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.rollouts.rewards import failures
from baton_trainer.rollouts.rewards.pool import RewardPool
from baton_trainer.run.archive.files import Row, StepFiles
from baton_trainer.run.archive.keeping import TRAINING_FOLDER
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.types import Segment, Task, Trajectory

_EXCERPT_CHARACTERS = 160


@dataclass(frozen=True)
class Change:
    """A sample whose reward is now another."""

    step: int
    group: int
    sample: int
    row: int
    before: float | None
    after: float | None
    response: str

    @property
    def size(self) -> float:
        return math.inf if self.before is None or self.after is None else abs(self.after - self.before)


@dataclass
class Rescoring:
    """What has been found so far. It holds only the `shown` largest changes."""

    shown: int
    samples: int = 0
    groups: int = 0
    changed: int = 0
    before: list[float] = field(default_factory=list)
    after: list[float] = field(default_factory=list)
    largest: list[Change] = field(default_factory=list)
    reordered: list[tuple[int, int]] = field(default_factory=list)  # Each is a step and a group.
    with_new_best: int = 0
    with_new_answer: int = 0
    failures: int = 0
    first_failure: str = ""
    steps_without_text: int = 0
    scored_by_environment: int = 0

    def add(self, rows: Sequence[Row], scored: Sequence[Trajectory]) -> None:
        before = [row["reward"] for row in rows]
        after = [trajectory.reward for trajectory in scored]
        self.groups += 1
        self.samples += len(rows)
        self.before += [reward for reward in before if reward is not None]
        self.after += [reward for reward in after if reward is not None]
        for row, trajectory in zip(rows, scored, strict=True):
            if trajectory.score and trajectory.score.failure:
                self.failures += 1
                self.first_failure = self.first_failure or trajectory.score.failure
            if _order(row["reward"], trajectory.reward):
                self.changed += 1
                place = (row["step"], row["group"], row["sample"], row["row"])
                excerpt = row["response"][-_EXCERPT_CHARACTERS:]
                self.largest.append(Change(*place, row["reward"], trajectory.reward, excerpt))
        self.largest = sorted(self.largest, key=lambda change: -change.size)[: self.shown]
        pairs = itertools.combinations(zip(before, after, strict=True), 2)
        if any(_order(first[0], second[0]) != _order(first[1], second[1]) for first, second in pairs):
            self.reordered.append((rows[0]["step"], rows[0]["group"]))
            self.with_new_best += _best(before).isdisjoint(_best(after))

    def lines(self) -> Iterator[str]:
        yield f"{self.samples:,} samples in {self.groups:,} groups were scored again"
        yield f"mean reward: {_mean(self.before)} -> {_mean(self.after)}"
        yield f"scores that changed: {self.changed:,}"
        yield f"groups whose ranking changed: {len(self.reordered):,}, of which {self.with_new_best:,} have a new best"
        if self.reordered:
            first = ", ".join(f"step {step} group {group}" for step, group in self.reordered[: self.shown])
            yield f"  the first: {first}"
        if self.with_new_answer:
            yield f"groups whose ground truth is now another: {self.with_new_answer:,}"
        if self.largest:
            yield "the largest changes:"
        for change in self.largest:
            place = f"step {change.step} group {change.group} sample {change.sample} (row {change.row})"
            yield f"  {place}: {_figure(change.before)} -> {_figure(change.after)}  {change.response!r}"
        if self.failures:
            yield f"the reward failed on {self.failures:,} samples, first with:\n{self.first_failure.rstrip()}"
        if self.steps_without_text:
            yield f"left out: {self.steps_without_text:,} steps that have no text"
        if self.scored_by_environment:
            yield f"left out: {self.scored_by_environment:,} samples that their environment scored"


class Rescorer:
    """Calls the reward as the run did, with the same cases. The rows are read from the data again."""

    def __init__(self, config: TrainingConfig, inputs: Inputs, scores_all: bool) -> None:
        """With `scores_all`, the samples that an environment scored get the reward function's score too."""
        self._config = config
        self._inputs = inputs
        self._scores_all = scores_all
        self._total_steps = Mixture(config, inputs.sizes).total_steps
        self._pools: dict[str, RewardPool] = {}
        self._exits = contextlib.AsyncExitStack()

    async def run(self, files: StepFiles, steps: Sequence[int], shown: int) -> Rescoring:
        found = Rescoring(shown)
        async with self._exits:
            for step in steps:
                if not files.has_text(step):
                    found.steps_without_text += 1
                    continue
                for _, group in itertools.groupby(files.rows(step), lambda row: row["group"]):
                    await self._score_group(list(group), found)
        return found

    async def _score_group(self, group: Sequence[Row], found: Rescoring) -> None:
        answered = [row for row in group if row["stop_reason"] is not None]
        rows = [row for row in answered if self._scores_all or row["scored_by"] == "reward"]
        found.scored_by_environment += len(answered) - len(rows)
        if not rows:
            return
        name = rows[0]["dataset"]
        task = self._task(rows[0])
        answer = None if task.ground_truth is None else str(task.ground_truth)
        found.with_new_answer += answer != rows[0]["ground_truth"]
        trajectories = [_trajectory(row) for row in rows]
        cases = []
        for row, trajectory in zip(rows, trajectories, strict=True):
            progress = row["scored_at"] or {"step": row["step"] - 1, "total_steps": self._total_steps}
            cases.append(case_of_episode(self._inputs.formatters[name], task, trajectory) | progress)
        pool = await self._pool(name)
        scores = await pool.score(cases)
        scored = [replace(trajectory, score=score) for trajectory, score in zip(trajectories, scores, strict=True)]
        found.add(rows, failures.for_training(scored, pool.config))

    def _task(self, row: Row) -> Task:
        tasks = self._inputs.train.get(row["dataset"])
        if tasks is None:
            raise ValueError(f"step {row['step']} has rollouts of the dataset {row['dataset']!r}, which is gone")
        task = tasks.at_row(row["row"])
        if task is None or task.prompt_digest != row["prompt_digest"]:
            raise ValueError(
                f"row {row['row']} of {tasks.source} is no longer the prompt that step {row['step']} sampled; "
                "set data.train to the data of that step, or choose other --steps"
            )
        return task

    async def _pool(self, name: str) -> RewardPool:
        if name not in self._pools:
            columns = list(self._inputs.train[name].table[0][1])
            sandboxes = self._inputs.sandboxes(self._config, name)
            running = RewardPool.running(self._config.sources[name], columns, sandboxes, in_process=True)
            self._pools[name] = await self._exits.enter_async_context(running)
        return self._pools[name]


def rescore(config: TrainingConfig, spec: BackendSpec, steps: range, scores_all: bool, shown: int) -> Rescoring:
    files = StepFiles(config.run_dir / TRAINING_FOLDER)
    chosen = [step for step in files.steps() if step in steps]
    if not chosen:
        raise ValueError(f"{files.folder} has no rollouts of these steps")
    checkpoint = RunCheckpoints(config.run_dir).last()
    if checkpoint is not None:
        spec = replace(spec, commits=checkpoint.commits_for(spec))
    # `asyncio.run` would take Ctrl-C for itself, which then could not stop a reward that hangs.
    with access.keys_withheld(), contextlib.closing(asyncio.new_event_loop()) as loop:
        inputs = Inputs.read(config, spec.source_of("policy"), spec.max_model_len, training=True)
        return loop.run_until_complete(Rescorer(config, inputs, scores_all).run(files, chosen, shown))


def _trajectory(row: Row) -> Trajectory:
    """Returns as much of a trajectory as a reward is shown."""
    reply = row["last_reply"] or {
        "text": row["response"],
        "token_ids": row["token_ids"],
        "prompt_end": row["prompt_ids"][-MAX_MARKER_TOKENS:],
    }
    unknown = (None, None, None)
    last_reply = Generation(
        "", reply["token_ids"], [], reply["text"], row["stop_reason"], *unknown, [], reply["prompt_end"]
    )
    spans = [Span(span["start"], span["end"], span["version"], None, span["replica"], False) for span in row["spans"]]
    segments = [Segment(row["prompt_ids"], row["token_ids"], [], spans)]
    segments += [Segment([], [], [], [])] * row["forks"]
    return Trajectory(segments, last_reply, None, row["response"], messages=json.loads(row["messages"] or "[]"))


def _order(first: float | None, second: float | None) -> int:
    """Returns -1, 0 or 1. No reward ranks below any, and a difference of rounding is none."""
    if first is None or second is None:
        return (first is not None) - (second is not None)
    return 0 if math.isclose(first, second, abs_tol=1e-9) else (first > second) - (first < second)


def _best(rewards: Sequence[float | None]) -> set[int]:
    highest = max((reward for reward in rewards if reward is not None), default=None)
    return {at for at, reward in enumerate(rewards) if not _order(reward, highest)}


def _mean(rewards: Sequence[float]) -> str:
    return _figure(statistics.fmean(rewards) if rewards else None)


def _figure(reward: float | None) -> str:
    return "none" if reward is None else f"{reward:.4g}"
