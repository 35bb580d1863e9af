"""On-policy distillation: the student samples, and a token's advantage is minus its reverse KL from the teacher.

If the run also has a reward, the advantages that it gives are added.
"""

from collections.abc import Sequence

import numpy as np

from baton_trainer.algorithms.method import PreparedStep, table_of
from baton_trainer.algorithms.objectives import anchor_of
from baton_trainer.algorithms.policy_gradient import PolicyGradient
from baton_trainer.config import TrainingConfig
from baton_trainer.types import Array, Group, StepGroups, TokenBatch


class Distillation(PolicyGradient):
    """A token's advantage is -coefficient (log p - log p of the teacher), as in arXiv:2306.13649."""

    needs_reward = False
    needs_teacher = True
    needs_whole_batch = False

    @classmethod
    def describe(cls, config: TrainingConfig) -> str:
        return f"method: distill, from {config.distill.teacher}; {super().describe(config)}"

    async def prepare(self, step: int, groups: StepGroups) -> PreparedStep:
        prepared = await super().prepare(step, groups)
        batch = prepared.batch
        mask = batch.columns["loss_mask"]
        divergence = await self._reverse_kl(batch, anchor_of(batch.columns))
        advantages = batch.columns["advantages"] - self.config.distill.coefficient * np.where(mask, divergence, 0)
        prepared.batch = batch.with_columns(advantages=advantages.astype(np.float32))
        prepared.measured["teacher_kl"] = divergence
        return prepared

    async def review(self, step: PreparedStep) -> None:
        await super().review(step)
        # The policy loss is only a surrogate whose value says nothing, so the run reports the divergence as its loss.
        step.metrics["loss"] = float(step.measured["teacher_kl"][step.batch.columns["loss_mask"]].mean())

    async def held_out_loss(self, groups: Sequence[Group]) -> float:
        batch = table_of(groups).batch
        student = await self.backend.forward(batch, "policy", self.config.sampling.temperature)
        return float((await self._reverse_kl(batch, student))[batch.columns["loss_mask"]].mean())

    def _advantages_need_anchor(self) -> bool:
        return True

    async def _reverse_kl(self, batch: TokenBatch, student: Array) -> Array:
        """Returns each token's estimate of the reverse KL, which is unbiased because the student sampled it."""
        teacher = await self.backend.forward(batch, "teacher", self.config.sampling.temperature)
        return np.asarray(student - teacher)
