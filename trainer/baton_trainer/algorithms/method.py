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
    origins: gaps.TokenOrigins
    metrics: Metrics = field(default_factory=dict)
    # The backend's metrics by model (policy or critic) and name, with one value for each mini-batch.
    reported: dict[str, dict[str, list[float]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))

    @classmethod
    def of(cls, number: int, groups: StepGroups) -> Self:
        table = table_of(groups.trained.values())
        sizes = [len(group.scored) for group in groups.trained.values()]
        group_numbers = np.repeat(np.arange(len(sizes)), sizes)
        origins = gaps.TokenOrigins(table.segments, groups.fresh_version)
        return cls(number, table, table.batch, group_numbers, float(np.mean(groups.ages)), origins)

    def mean_advantages(self) -> dict[int, float]:
        """Returns each trajectory's mean advantage by the trajectory's `id`, or nothing if the method has none."""
        if "advantages" not in self.batch.columns:
            return {}
        means = self.table.means(self.table.tensor(self.batch.columns["advantages"]))
        return dict(zip(map(id, self.table.trajectories), means.tolist(), strict=True))


def table_of(groups: Iterable[Group]) -> TokenTable:
    return TokenTable([trajectory for group in groups for trajectory in group.scored if trajectory.segments])


class Method(ABC):
    """Turns a step's groups into mini-batches. Its class variables say what a run must provide for it."""

    # If true, replicas sample the responses. Otherwise they are in the data, and the run has no replicas.
    generates: ClassVar[bool] = True
    # If false, `reward.function` is optional, and validation reports `held_out_loss`.
    needs_reward: ClassVar[bool] = True
    needs_teacher: ClassVar[bool] = False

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
        config = self.config
        order = np.unique(step.groups).tolist()
        rows = step.table.rows
        size = config.batch.mini_batch_prompts or len(order)
        shuffler = random.Random(f"{config.seed}/{step.number}")
        for _ in range(config.batch.ppo_epochs):
            shuffler.shuffle(order)
            for start in range(0, len(order), size):
                chosen = np.flatnonzero(np.isin(step.groups[rows], order[start : start + size])).tolist()
                batch = step.batch.select(chosen)
                weights = objectives.loss_weights(batch, rows[chosen], config.loss.average)
                yield batch.with_columns(loss_weights=weights), rows[chosen]


def _means(reported: Mapping[str, list[float]], prefix: str) -> Metrics:
    names = sorted(reported.keys() - _NOT_AVERAGED)
    return {prefix + name: sum(reported[name]) / len(reported[name]) for name in names}
