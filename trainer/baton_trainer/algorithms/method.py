"""The base class of RL, SFT and distillation: it turns a step's samples into mini-batches, and collects metrics."""

import random
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import torch

from baton_trainer.algorithms import gaps, objectives
from baton_trainer.config import TrainingConfig
from baton_trainer.types import Array, Backend, Group, Loss, Metrics, Segment, StepGroups, TokenBatch, Trajectory


class TokenTable:
    """Converts between a batch's flat columns and tensors that have a row for each trajectory."""

    def __init__(self, trajectories: Sequence[Trajectory]) -> None:
        segments = [segment for trajectory in trajectories for segment in trajectory.segments]
        self.trajectories = trajectories
        self.segments = segments
        self._sampled = np.concatenate([_sampled_mask(segment) for segment in segments])
        log_probs = np.concatenate([np.asarray(segment.log_probs, np.float32) for segment in segments])
        self.batch = TokenBatch.of(segments, log_probs=log_probs, loss_mask=self._sampled)
        # `rows[i]` is the index of the trajectory that training sequence i belongs to.
        self.rows = np.repeat(np.arange(len(trajectories)), [len(trajectory.segments) for trajectory in trajectories])
        self.lengths = torch.tensor([trajectory.trained_length for trajectory in trajectories])
        self.mask = torch.arange(int(self.lengths.max())) < self.lengths[:, None]

    def tensor(self, column: Array) -> torch.Tensor:
        return torch.zeros(self.mask.shape).masked_scatter_(self.mask, torch.from_numpy(column[self._sampled]))

    def means(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.where(self.mask, 0).sum(-1) / self.lengths

    def column(self, tensor: torch.Tensor) -> Array:
        """Flattens a [trajectories, sampled tokens] tensor to one value per response token, 0 if not sampled."""
        column = np.zeros(len(self._sampled), np.float32)
        column[self._sampled] = tensor[self.mask].float().numpy(force=True)
        return column


def _sampled_mask(segment: Segment) -> Array:
    mask = np.zeros(len(segment.response_ids), bool)
    for span in segment.spans:
        mask[span.start : span.end] = not span.constrained
    return mask


# A step reports these for one pass over its samples, however many epochs it has.
_COUNTS = ("tokens/total", "tokens/computed", "samples/skipped")
_NOT_AVERAGED = {*_COUNTS, "skipped", "tokens", "trainer/mfu", "trainer/seconds"}


@dataclass(frozen=True)
class MiniBatch:
    """What one optimizer step trains on."""

    batch: TokenBatch
    loss: Loss
    learning_rate: float


@dataclass
class PreparedStep:
    """A step's tokens, and what has been computed and measured on them so far."""

    number: int
    table: TokenTable
    # The step's tokens, with the per-token values computed so far, such as advantages.
    batch: TokenBatch
    groups: Array  # For each trajectory, the number of its group within the step.
    mean_age: float  # How many steps ago each group's oldest token was sampled, averaged over the groups.
    # The groups of the first mini-batch, if they were chosen before they were generated.
    first_groups: list[int] = field(default_factory=list)
    # Per-token values that only `Method.review` reads.
    measured: dict[str, Array] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=dict)
    # The backend's metrics by model (policy or critic) and name, with one value for each mini-batch.
    reported: dict[str, dict[str, list[float]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))

    @classmethod
    def of(cls, number: int, groups: StepGroups) -> Self:
        table = table_of(groups.trained.values())
        sizes = [len(group.scored) for group in groups.trained.values()]
        group_numbers = np.repeat(np.arange(len(sizes)), sizes)
        first_groups = [place for place, prompt in enumerate(groups.trained) if prompt in groups.first]
        return cls(number, table, table.batch, group_numbers, float(np.mean(groups.ages)), first_groups)

    @classmethod
    def joined(cls, number: int, groups: StepGroups, parts: Sequence[Self]) -> Self:
        """Returns the step of `groups`, with the values that were computed for its parts."""
        step = cls.of(number, groups)
        starts = {}
        start = 0
        for part in parts:
            for segment in part.table.segments:
                starts[id(segment)] = start
                start += len(segment.response_ids)
        order = np.concatenate([starts[id(own)] + np.arange(len(own.response_ids)) for own in step.table.segments])
        columns = _joined([part.batch.columns for part in parts], order)
        step.batch = step.batch.with_columns(**columns)
        step.measured = _joined([part.measured for part in parts], order)
        return step

    def sequences_of(self, groups: Sequence[int]) -> list[int]:
        return [int(index) for index in np.flatnonzero(np.isin(self.groups[self.table.rows], groups))]

    def mean_advantages(self) -> dict[int, float]:
        """Returns each trajectory's mean advantage by the trajectory's `id`, or nothing if the method has none."""
        if "advantages" not in self.batch.columns:
            return {}
        means = self.table.means(self.table.tensor(self.batch.columns["advantages"]))
        return dict(zip(map(id, self.table.trajectories), means.tolist(), strict=True))


def _joined(parts: Sequence[Mapping[str, Array]], order: Array) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}


def table_of(groups: Iterable[Group]) -> TokenTable:
    return TokenTable([trajectory for group in groups for trajectory in group.scored if trajectory.segments])


class Method(ABC):
    """Turns a step's groups into mini-batches. Its class variables say what a run must provide for it."""

    # If true, replicas sample the responses. Otherwise they are in the data, and the run has no replicas.
    generates: ClassVar[bool] = True
    # If false, `reward.function` is optional, and validation reports `held_out_loss`.
    needs_reward: ClassVar[bool] = True
    needs_teacher: ClassVar[bool] = False
    # If false, `prepare` and `mini_batches` may be given some of a step's groups, and the first mini-batch must be the
    # first of `cut`. A subclass does not inherit a false.
    needs_whole_batch: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        cls.needs_whole_batch = vars(cls).get("needs_whole_batch", True)

    @classmethod
    def describe(cls, config: TrainingConfig) -> str:
        """Returns one line for the run's plan."""
        return f"method: {config.method}"

    def __init__(self, config: TrainingConfig, backend: Backend, total_steps: int) -> None:
        """A subclass may take further keywords, which come from `method_arguments`."""
        self.total_steps = total_steps  # The step at which the learning rate's schedule ends.
        self.config = config
        self.backend = backend

    async def prepare(self, step: int, groups: StepGroups) -> PreparedStep:
        return PreparedStep.of(step, groups)

    async def review(self, step: PreparedStep) -> None:  # noqa: B027
        """Is given each whole step before any weight changes, to measure it or to stop the run."""

    @abstractmethod
    def mini_batches(self, step: PreparedStep) -> AsyncIterator[MiniBatch]: ...

    async def observe(self, step: PreparedStep, part: MiniBatch, metrics: Metrics) -> None:
        for name, value in metrics.items():
            if not name.startswith(gaps.PREFIX):
                step.reported[part.loss.role][name].append(value)

    def finish(self, step: PreparedStep) -> Metrics:
        """Returns the step's metrics. `optimizer/steps` is 0 if the policy did not change."""
        policy = step.reported["policy"]
        critic = step.reported["critic"]
        skipped = sum(policy["skipped"])
        metrics = _means(policy, "") | _means(critic, "critic/") | step.metrics
        metrics |= {"optimizer/steps": len(policy["skipped"]) - skipped, "optimizer/skipped": skipped}
        if policy["skipped"]:
            metrics["optimizer/learning_rate"] = self.learning_rate(step)
        for name in _COUNTS:
            metrics[name] = round(sum(policy[name] or critic[name]) / self.config.batch.ppo_epochs)
        if any(segment.routes for segment in step.table.segments):
            metrics["routes/recorded"] = float(np.mean([bool(segment.routes) for segment in step.table.segments]))
        if policy["trainer/mfu"]:
            metrics["trainer/mfu"] = float(np.average(policy["trainer/mfu"], weights=policy["trainer/seconds"]))
        return metrics

    async def held_out_loss(self, groups: Sequence[Group]) -> float:
        """Returns the validation loss of a method that needs no reward. By default, it is the cross-entropy."""
        batch = table_of(groups).batch
        log_probs = await self.backend.forward(batch)
        return -float(log_probs[batch.columns["loss_mask"]].mean())

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, notes: Mapping[str, Any]) -> list[str]:
        return []

    def learning_rate(self, step: PreparedStep) -> float:
        return self.config.optimizer.rate_at(step.number, self.total_steps)

    def cut(self, step: PreparedStep) -> Iterator[tuple[TokenBatch, Array]]:
        """Yields (mini-batch, each sequence's trajectory index). No prompt group is split between batches."""
        for groups in self._mini_batch_groups(step):
            chosen = step.sequences_of(groups)
            batch = step.batch.select(chosen)
            rows = step.table.rows[chosen]
            yield batch.with_columns(loss_weights=objectives.loss_weights(batch, rows, self.config.loss.average)), rows

    def first_divisor(self, step: PreparedStep) -> int:
        """Returns what the loss weights of the first mini-batch are divided by."""
        chosen = step.sequences_of(step.first_groups)
        batch = step.table.batch.select(chosen)
        return objectives.loss_divisor(batch, step.table.rows[chosen], self.config.loss.average)

    def _mini_batch_groups(self, step: PreparedStep) -> Iterator[list[int]]:
        config = self.config
        order = np.unique(step.groups).tolist()
        size = config.batch.mini_batch_prompts or len(order)
        shuffler = random.Random(f"{config.seed}/{step.number}")
        for epoch in range(config.batch.ppo_epochs):
            shuffler.shuffle(order)
            left = order
            if epoch == 0 and step.first_groups:
                yield step.first_groups
                left = [group for group in order if group not in step.first_groups]
            for start in range(0, len(left), size):
                yield left[start : start + size]


def _means(reported: Mapping[str, list[float]], prefix: str) -> Metrics:
    names = sorted(reported.keys() - _NOT_AVERAGED)
    return {prefix + name: sum(reported[name]) / len(reported[name]) for name in names}
