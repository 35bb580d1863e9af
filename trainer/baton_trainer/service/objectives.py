"""What one micro-batch adds to a step's loss and to its metrics."""

from dataclasses import dataclass

import torch

from baton_trainer.algorithms import losses
from baton_trainer.algorithms.config import KlEstimator, LossConfig
from baton_trainer.algorithms.kl import kl_estimate
from baton_trainer.service.micro_batch import MicroBatch

Terms = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Objective:
    loss: LossConfig
    totals: losses.Totals
    learning_rate: float
    temperature: float = 1.0
    kl_coefficient: float = 0.0
    kl_estimator: KlEstimator = "k3"

    def for_policy(self, batch: MicroBatch, log_probs: torch.Tensor, entropy: torch.Tensor) -> Terms:
        sampled, anchor = batch.required("log_probs"), batch.column("anchor_log_probs")
        inputs = losses.LossInputs(
            log_probs, sampled if anchor is None else anchor, batch.required("advantages"), batch.mask, self.loss
        )
        per_token = losses.policy_loss(self.loss.function)(inputs)
        if not isinstance(per_token, torch.Tensor) or per_token.shape != log_probs.shape:
            raise ValueError(f"{self.loss.function} must return a tensor of [samples, response tokens]")
        if anchor is not None:
            per_token = per_token * losses.bounded_ratio(anchor, sampled).clamp(max=self.loss.importance_cap)
        if self.loss.entropy_bonus:
            per_token = per_token - self.loss.entropy_bonus * entropy
        if self.kl_coefficient:
            divergence = kl_estimate(log_probs, batch.required("reference_log_probs"), self.kl_estimator)
            per_token = per_token + self.kl_coefficient * divergence
        ratio = inputs.ratio
        return self._averages(
            batch,
            per_token,
            {
                "entropy": entropy,
                "ratio/mean": ratio,
                "ratio/clipped": ((ratio < 1 - self.loss.clip_low) | (ratio > 1 + self.loss.clip_high)).float(),
                "logprob_gap/mean": (log_probs - sampled).abs(),
            },
        )

    def for_critic(self, batch: MicroBatch, values: torch.Tensor) -> Terms:
        per_token = losses.value_loss(values, batch.required("values"), batch.required("returns"), self.loss.value_clip)
        return self._averages(batch, per_token, {"value/mean": values})

    def _averages(self, batch: MicroBatch, loss: torch.Tensor, others: Terms) -> Terms:
        means = {name: losses.average(each.detach(), batch.mask, self.totals, "token") for name, each in others.items()}
        return {"loss": losses.average(loss, batch.mask, self.totals, self.loss.average), **means}
