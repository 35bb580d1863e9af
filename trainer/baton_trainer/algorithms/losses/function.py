"""A user's plain function as a loss."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from pydantic import PositiveFloat

from baton_trainer.algorithms.losses import LossInputs
from baton_trainer.algorithms.losses.ppo import Ppo


class LossFunction(Ppo):
    """The function finds PPO's and SAPO's settings in `batch.config`, and gets `arguments`."""

    is_multiple_of_advantage = False

    tau_positive: PositiveFloat = 1.0
    tau_negative: PositiveFloat = 1.05
    function: Callable[..., torch.Tensor]
    arguments: dict[str, Any]

    def __call__(self, batch: LossInputs) -> torch.Tensor:
        settings = self.model_dump(exclude={"function", "arguments"})
        with_settings = dataclasses.replace(batch, config=batch.config.model_copy(update=settings))
        return self.function(with_settings, **self.arguments)

    def clipped(self, batch: LossInputs) -> torch.Tensor:
        """Returns the tokens whose ratio is outside the two clips."""
        ratio = batch.ratio
        return (ratio < 1 - self.clip_low) | (ratio > 1 + self.clip_high)
