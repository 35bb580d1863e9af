"""The reinforcement-learning method: it turns scored samples into advantages, mini-batches and losses.

GRPO, PPO, RLOO and the rest differ only in the advantage estimator and the loss that the config names.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from typing import Any

import numpy as np
import torch

from baton import BatonError
from baton_trainer.algorithms import gaps, objectives, skipping
from baton_trainer.algorithms.advantages import AdvantageInputs, Estimator
from baton_trainer.algorithms.kl import adapted_coefficient, kl_estimate
from baton_trainer.algorithms.method import Method, MiniBatch, PreparedStep
from baton_trainer.config import TrainingConfig
from baton_trainer.types import Array, Backend, Group, Loss, Metrics, StepGroups, TokenBatch, Trajectory


class PolicyGradient(Method):
    """Trains on the advantages that the config's estimator gives, with the config's loss."""

    needs_whole_batch = False

    @classmethod
    def describe(cls, config: TrainingConfig) -> str:
        signal = f"advantage: {config.advantage.function}" if config.has_reward else "no reward"
        return f"{signal}; loss: {config.loss.function}; max_staleness: {config.max_staleness}"

    def __init__(self, config: TrainingConfig, backend: Backend, total_steps: int) -> None:
        super().__init__(config, backend, total_steps)
        self._rewards = {name: dataset.reward for name, dataset in config.sources.items()}
        self._kl_coefficient = config.kl.coefficient
        self._has_critic = config.needs_critic
        self._estimator: Estimator = config.advantage.build()
        self._origins = gaps.TokenOrigins()

    def state(self) -> dict[str, Any]:
        return {"kl_coefficient": self._kl_coefficient}

    def restore(self, notes: Mapping[str, Any]) -> list[str]:
        if notes["config"]["kl"] == self.config.kl.model_dump():
            self._kl_coefficient = notes.get("kl_coefficient", self._kl_coefficient)
        return []

    async def prepare(self, step: int, groups: StepGroups) -> PreparedStep:
        config = self.config
        temperature = config.sampling.temperature
        members = []
        for index, group in enumerate(groups.trained.values()):
            members += [(index, group, trajectory) for trajectory in group.scored]
        prepared = PreparedStep.of(step, groups)
        table = prepared.table
        batch = prepared.batch
        mask = table.mask

        rewards = torch.zeros(mask.shape)
        scores = [self._reward(group, trajectory) for _, group, trajectory in members]
        rewards[range(len(mask)), table.lengths - 1] = rewards.new_tensor(scores)
        columns: dict[str, Array] = {gaps.COLUMN: self._origins.column(table.segments, groups.fresh_version)}

        anchor = batch.columns["log_probs"]
        has_own_anchor = config.batch.anchor == "trainer"
        # An anchor that only the loss uses waits for the advantages, which say what samples it can leave out.
        anchor_waits = has_own_anchor and self._trains_policy(step) and not self._advantages_need_anchor()
        # The policy loss normally measures the trainer-rollout log-prob gap. Critic warm-up skips it, so measure here.
        own = None
        if (has_own_anchor and not anchor_waits) or not self._trains_policy(step) or self._estimator.needs_reference:
            own = await self.backend.forward(batch, "policy", temperature)
            prepared.measured["gap"] = np.abs(own - anchor)
            if has_own_anchor:
                anchor = columns["anchor_log_probs"] = own
        reference = await self.backend.forward(batch, "reference", temperature) if config.needs_reference else None
        if reference is not None and (config.loss.part_class.needs_reference or config.kl.into == "loss"):
            columns["reference_log_probs"] = reference
        if reference is not None and self._kl_coefficient:
            divergence = kl_estimate(table.tensor(anchor), table.tensor(reference), config.kl.estimator)
            prepared.measured["kl"] = table.column(divergence)
            if config.kl.into == "reward":
                rewards -= self._kl_coefficient * divergence

        # Within a group, each agent role (as in self-play) gets its own baseline.
        baselines: dict[tuple[int, str], int] = {}
        baseline_numbers = []
        greedy_scores = []
        for index, group, trajectory in members:
            baseline_numbers.append(baselines.setdefault((index, trajectory.role), len(baselines)))
            greedy_scores.append(group.greedy_scores.get(trajectory.role, 0.0))
        inputs = AdvantageInputs(
            rewards,
            mask,
            groups=torch.tensor(baseline_numbers),
            config=config.advantage,
            values=table.tensor(await self.backend.forward(batch, "critic")) if self._has_critic else None,
            baselines=torch.tensor(greedy_scores),
            reference_log_probs=None if reference is None else table.tensor(reference),
            log_probs=None if own is None else table.tensor(own),
        )
        # The estimators run on a thread, because this event loop also receives the next step's rollouts.
        estimates = await asyncio.to_thread(self._estimator, inputs)
        if not isinstance(estimates, torch.Tensor) or estimates.shape != mask.shape:
            raise ValueError(f"{config.advantage.function} must return a tensor of [samples, response tokens]")
        columns["advantages"] = table.column(estimates)
        if inputs.values is not None:
            columns["values"] = table.column(inputs.values)
            columns["returns"] = table.column(await asyncio.to_thread(self._estimator.returns, inputs))
        prepared.batch = batch.with_columns(**columns)
        if anchor_waits:
            prepared.batch = await self._with_own_anchor(prepared)
        return prepared

    async def review(self, step: PreparedStep) -> None:
        if "kl" in step.measured:
            step.metrics["kl/mean"] = step.table.means(step.table.tensor(step.measured["kl"])).mean().item()
            step.metrics["kl/coefficient"] = self._kl_coefficient
        if "gap" in step.measured:
            mask = step.batch.columns["loss_mask"]
            is_computed = step.measured.get("is_computed", mask)
            gap = float(step.measured["gap"][mask & is_computed].mean())
            if not is_computed[mask].all():
                gap = await self._confirmed_gap(step, step.batch, gap)
            self._check_gap(step, gap)

    async def mini_batches(self, step: PreparedStep) -> AsyncIterator[MiniBatch]:
        """The policy trains before the critic, so that mismatched log-probs stop the run before any weight changes."""
        config = self.config
        if self._trains_policy(step.number):
            for batch, trajectories in self.cut(step):
                if config.loss.part_class.needs_trajectory_ratio and len(np.unique(trajectories)) < len(trajectories):
                    batch = await self._with_trajectory_ratios(batch, trajectories)
                yield MiniBatch(batch, self._policy_loss(), self.learning_rate(step))
        if self._has_critic:
            rate = config.trainer.critic.optimizer.rate_at(step.number, self.total_steps)
            for batch, _ in self.cut(step):
                yield MiniBatch(batch, Loss(config.loss, "critic"), rate)

    async def observe(self, step: PreparedStep, part: MiniBatch, metrics: Metrics) -> None:
        """Raises if trainer and rollout log-probs differ so much that the replicas must be serving other weights."""
        # Only the first mini-batch is checked, because later ones run on weights that this step has changed.
        if "logprob_gap/mean" in metrics and "logprob_gap/mean" not in step.metrics:
            gap = metrics["logprob_gap/mean"]
            if metrics.get("samples/skipped"):
                gap = await self._confirmed_gap(step, part.batch, gap)
            self._check_gap(step, gap)
        if "logprob_gap/mean" in metrics and not step.reported["policy"]["logprob_gap/mean"]:
            step.metrics |= self._origins.mean_gaps(metrics)
        await super().observe(step, part, metrics)

    def finish(self, step: PreparedStep) -> Metrics:
        metrics = super().finish(step)
        if self._trains_policy(step.number):
            metrics["ratio/first"] = step.reported["policy"]["ratio/mean"][0]
        if self._has_critic:
            metrics["critic/skipped"] = sum(step.reported["critic"]["skipped"])
        divergence = metrics.get("kl/mean", math.nan)
        if math.isfinite(divergence):
            samples = len(step.groups)
            self._kl_coefficient = adapted_coefficient(self._kl_coefficient, divergence, samples, self.config.kl)
        return metrics

    def _trains_policy(self, step: int) -> bool:
        return not self._has_critic or step > self.config.trainer.critic.warmup_steps

    def _advantages_need_anchor(self) -> bool:
        """The KL divergence is measured from the anchor, over every sample, before the advantages are estimated."""
        return bool(self._kl_coefficient) or self._estimator.needs_reference

    def _policy_loss(self) -> Loss:
        config = self.config
        coefficient = self._kl_coefficient if config.kl.into == "loss" else 0.0
        return Loss(config.loss, "policy", config.sampling.temperature, coefficient, config.kl.estimator)

    async def _log_probs_of(self, batch: TokenBatch, sequences: list[int]) -> Array:
        """Returns the policy's log-probs for these sequences' tokens, and the anchor's for the batch's other tokens."""
        computed = await self.backend.forward(batch.select(sequences), "policy", self.config.sampling.temperature)
        log_probs = objectives.anchor_of(batch.columns).copy()
        log_probs[batch.token_indices(sequences)] = computed
        return log_probs

    async def _with_own_anchor(self, step: PreparedStep) -> TokenBatch:
        batch = step.batch
        needed = skipping.needed_sequences(batch, self._policy_loss(), step.table.rows)
        anchor = await self._log_probs_of(batch, needed)
        is_computed = np.zeros(len(anchor), bool)
        is_computed[batch.token_indices(needed)] = True
        step.measured["is_computed"] = is_computed
        step.measured["gap"] = np.abs(anchor - batch.columns["log_probs"])
        return batch.with_columns(anchor_log_probs=anchor)

    async def _with_trajectory_ratios(self, batch: TokenBatch, trajectories: Array) -> TokenBatch:
        """Takes an extra forward pass, because a trajectory may span several micro-batches."""
        current = await self._log_probs_of(batch, skipping.needed_sequences(batch, self._policy_loss(), trajectories))
        anchor = objectives.anchor_of(batch.columns)
        return batch.with_columns(
            trajectory_log_ratio=objectives.trajectory_means(batch, trajectories, current - anchor)
        )

    def _reward(self, group: Group, trajectory: Trajectory) -> float:
        """Returns the reward, less DAPO's penalty for a response whose length nears `sampling.max_tokens`."""
        reward = self._rewards[group.dataset]
        score = trajectory.reward
        assert score is not None and trajectory.last_reply is not None
        excess = len(trajectory.last_reply.token_ids) - (self.config.sampling.max_tokens - reward.overlong_tokens)
        return score - reward.overlong_penalty * excess / reward.overlong_tokens if excess > 0 else score

    def _allowed_gap(self, step: PreparedStep) -> float:
        limit = self.config.batch.max_logprob_gap
        return math.inf if limit is None else limit * (1 + step.mean_age)

    async def _confirmed_gap(self, step: PreparedStep, batch: TokenBatch, gap: float) -> float:
        """Takes the gap of a part of the batch, and measures the whole batch's if it would stop the run.

        The samples that were not skipped may be a few tokens, or the oldest, and so far from the mean.
        """
        if gap > self._allowed_gap(step):
            return _gap(batch, await self.backend.forward(batch, "policy", self.config.sampling.temperature))
        return gap

    def _check_gap(self, step: PreparedStep, gap: float) -> None:
        step.metrics["logprob_gap/mean"] = gap
        allowed = self._allowed_gap(step)
        if gap > allowed:
            raise BatonError(
                f"the trainer's log-probabilities are {gap:.2f} from the rollout's, where {allowed:.2f} is allowed: "
                "the replicas serve other weights, or the learning rate is far too high (batch.max_logprob_gap)"
            )


def _gap(batch: TokenBatch, log_probs: Array) -> float:
    """Returns the mean distance between the trainer's log-probs and those with which the tokens were sampled."""
    return float(np.abs(log_probs - batch.columns["log_probs"])[batch.columns["loss_mask"]].mean())
