"""Rejection sampling (RAFT, arXiv:2304.06767): fine-tunes on the best responses of each group. Run it with:

baton train arithmetic method=examples/algorithms/best_of_n.py:BestOfN method_arguments.keep=2
"""

from collections.abc import AsyncIterator
from dataclasses import replace

from baton_trainer.algorithms.method import Method, MiniBatch, PreparedStep
from baton_trainer.config import LossConfig, TrainingConfig
from baton_trainer.types import Backend, Loss, StepGroups


class BestOfN(Method):
    """Minimizes the cross-entropy of each group's `keep` responses with the highest reward."""

    def __init__(self, config: TrainingConfig, backend: Backend, total_steps: int, keep: int = 1) -> None:
        super().__init__(config, backend, total_steps)
        self.keep = keep

    async def prepare(self, step: int, groups: StepGroups) -> PreparedStep:
        best = {}
        for prompt, group in groups.trained.items():
            ranked = sorted(group.scored, key=lambda trajectory: -trajectory.reward)
            best[prompt] = replace(group, trajectories=ranked[: self.keep])
        return PreparedStep.of(step, replace(groups, trained=best))

    async def mini_batches(self, step: PreparedStep) -> AsyncIterator[MiniBatch]:
        loss = Loss(LossConfig(function="cross_entropy"))
        for batch, _ in self.cut(step):
            yield MiniBatch(batch, loss, self.learning_rate(step))
