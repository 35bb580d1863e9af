"""One step of learning: from a batch of groups to the trainer's optimizer steps."""

import math
import random
import statistics
from collections.abc import Iterator, Sequence

import torch

from baton import BatonError, Sample, TrainerClient
from baton_trainer.algorithms import advantages
from baton_trainer.algorithms.kl import adapted_coefficient, kl_estimate
from baton_trainer.buffer import Batch
from baton_trainer.config import TrainingConfig
from baton_trainer.environments.trajectory import Group, Trajectory
from baton_trainer.token_table import TokenTable

Metrics = dict[str, float]


class Learner:
    def __init__(self, config: TrainingConfig, trainer: TrainerClient, total_steps: int) -> None:
        self.kl_coefficient = config.kl.coefficient
        self._config = config
        self._rewards = {name: dataset.reward for name, dataset in config.sources.items()}
        self._trainer = trainer
        self._total_steps = total_steps
        self._estimate = advantages.estimator(config.advantage.function)

    async def learn(self, step: int, batch: Batch) -> Metrics:
        """`optimizer/steps` in the result is 0 if the policy did not change."""
        config = self._config
        members = [(index, group, each) for index, group in enumerate(batch.groups.values()) for each in group.scored]
        table = TokenTable([each for _, _, each in members])
        samples, lengths, mask = table.samples, table.lengths, table.mask
        sampled = table.gather([each.log_probs for each in samples])
        rewards = torch.zeros_like(sampled)
        rewards[range(len(members)), lengths - 1] = rewards.new_tensor([self._shaped(*each[1:]) for each in members])
        metrics: Metrics = {}

        anchor = sampled
        if config.batch.anchor == "trainer":
            anchor = table.gather(
                await self._trainer.compute_log_probs(samples, temperature=config.sampling.temperature)
            )
            samples = table.with_column(samples, "anchor_log_probs", anchor)
            metrics["logprob_gap/mean"] = (anchor - sampled)[mask].abs().mean().item()
        if self.kl_coefficient:
            rows = await self._trainer.compute_log_probs(
                samples, temperature=config.sampling.temperature, reference=True
            )
            divergence = kl_estimate(anchor, table.gather(rows), config.kl.estimator).where(mask, 0)
            metrics |= {"kl/mean": (divergence.sum(-1) / lengths).mean().item(), "kl/coefficient": self.kl_coefficient}
            if config.kl.into == "reward":
                rewards -= self.kl_coefficient * divergence
            else:
                samples = table.with_column(samples, "reference_log_probs", table.gather(rows))

        baselines: dict[tuple[int, str], int] = {}  # One for each role of each group.
        has_critic = config.advantage.function == "gae"
        inputs = advantages.AdvantageInputs(
            rewards,
            mask,
            groups=torch.tensor(
                [baselines.setdefault((index, each.role), len(baselines)) for index, _, each in members]
            ),
            config=config.advantage,
            values=table.gather(await self._trainer.compute_values(samples)) if has_critic else None,
            baselines=torch.tensor([group.greedy_scores.get(each.role, 0.0) for _, group, each in members]),
        )
        estimates = self._estimate(inputs)
        if not isinstance(estimates, torch.Tensor) or estimates.shape != mask.shape:
            raise ValueError(f"{config.advantage.function} must return a tensor of [samples, response tokens]")
        samples = table.with_column(samples, "advantages", estimates)
        mini_batches = list(self._mini_batches(step, [members[row][0] for row in table.rows]))
        if inputs.values is not None:
            targets = table.with_column(
                table.with_column(samples, "values", inputs.values), "returns", advantages.gae_returns(inputs)
            )
            metrics |= await self._train_critic(step, targets, mini_batches)
        if has_critic and step <= config.trainer.critic.warmup_steps:
            mini_batches = []
        metrics = await self._train_policy(step, samples, mini_batches) | metrics
        if "logprob_gap/mean" not in metrics:  # The critic is warming up, but wrong weights must still be noticed.
            own = table.gather(await self._trainer.compute_log_probs(samples, temperature=config.sampling.temperature))
            metrics["logprob_gap/mean"] = (own - sampled)[mask].abs().mean().item()
        self._check_gap(metrics["logprob_gap/mean"], batch)
        if "kl/mean" in metrics and math.isfinite(metrics["kl/mean"]):
            self.kl_coefficient = adapted_coefficient(self.kl_coefficient, metrics["kl/mean"], len(members), config.kl)
        return metrics

    async def _train_policy(self, step: int, samples: list[Sample], mini_batches: list[list[int]]) -> Metrics:
        config = self._config
        rate = config.optimizer.rate_at(step, self._total_steps)
        results = [
            await self._trainer.train_step(
                [samples[index] for index in indices],
                temperature=config.sampling.temperature,
                learning_rate=rate,
                loss=config.loss.model_dump(),
                kl_coefficient=self.kl_coefficient if config.kl.into == "loss" else 0.0,
                kl_estimator=config.kl.estimator,
            )
            for indices in mini_batches
        ]
        if not results:
            return {"optimizer/steps": 0, "optimizer/skipped": 0}
        skipped = sum(each["skipped"] for each in results)
        return _means(results, "") | {
            # Only the first mini-batch meets the weights as they were published.
            "logprob_gap/mean": results[0]["logprob_gap/mean"],
            "ratio/first": results[0]["ratio/mean"],
            "optimizer/steps": len(results) - skipped,
            "optimizer/skipped": skipped,
            "optimizer/learning_rate": rate,
        }

    async def _train_critic(self, step: int, samples: list[Sample], mini_batches: list[list[int]]) -> Metrics:
        rate = self._config.trainer.critic.optimizer.rate_at(step, self._total_steps)
        loss = self._config.loss.model_dump(include={"average", "value_clip"})
        results = [
            await self._trainer.train_critic([samples[index] for index in indices], learning_rate=rate, loss=loss)
            for indices in mini_batches
        ]
        return _means(results, "critic/") | {"critic/skipped": sum(each["skipped"] for each in results)}

    def _mini_batches(self, step: int, group_of: list[int]) -> Iterator[list[int]]:
        """Whole groups, in a new order each epoch."""
        config, order = self._config.batch, sorted(set(group_of))
        size, shuffler = config.mini_batch_prompts or len(order), random.Random(f"{self._config.seed}/{step}")
        for _ in range(config.ppo_epochs):
            shuffler.shuffle(order)
            for start in range(0, len(order), size):
                chosen = set(order[start : start + size])
                yield [index for index, group in enumerate(group_of) if group in chosen]

    def _shaped(self, group: Group, trajectory: Trajectory) -> float:
        reward, score = self._rewards[group.dataset], trajectory.reward
        assert score is not None and trajectory.last_reply is not None
        excess = len(trajectory.last_reply.token_ids) - (self._config.sampling.max_tokens - reward.overlong_tokens)
        return score - reward.overlong_penalty * excess / reward.overlong_tokens if excess > 0 else score

    def _check_gap(self, gap: float, batch: Batch) -> None:
        limit = self._config.batch.max_logprob_gap
        if limit is not None and gap > (allowed := limit * (1 + statistics.fmean(batch.ages))):
            raise BatonError(
                f"the trainer's log-probabilities are {gap:.2f} from the rollout's, where {allowed:.2f} is allowed: "
                "the replicas serve other weights, or the learning rate is far too high (batch.max_logprob_gap)"
            )


def _means(results: Sequence[Metrics], prefix: str) -> Metrics:
    names = sorted(results[0].keys() - {"skipped", "tokens"})
    return {prefix + name: statistics.fmean(each[name] for each in results) for name in names}
