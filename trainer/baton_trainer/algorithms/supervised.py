"""Supervised fine-tuning: cross-entropy on the assistant's tokens of each demonstration."""

from collections.abc import AsyncIterator

from baton_trainer.algorithms.method import Method, MiniBatch, PreparedStep
from baton_trainer.config import LossConfig, TrainingConfig
from baton_trainer.parts import CROSS_ENTROPY
from baton_trainer.types import Loss


class Supervised(Method):
    """Minimizes -log p over the tokens that the data marks as the assistant's."""

    generates = False
    needs_reward = False

    @classmethod
    def describe(cls, config: TrainingConfig) -> str:
        return "method: sft, with cross-entropy on the assistant's tokens of every turn"

    async def mini_batches(self, step: PreparedStep) -> AsyncIterator[MiniBatch]:
        for batch, _ in self.cut(step):
            yield MiniBatch(batch, Loss(LossConfig(function=CROSS_ENTROPY)), self.learning_rate(step))
