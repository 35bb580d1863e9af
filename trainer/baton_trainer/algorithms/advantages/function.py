"""A user's plain function as an estimator."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from pydantic import Field

from baton_trainer.algorithms.advantages import AdvantageInputs, Estimator


class EstimatorFunction(Estimator):
    """The function finds these settings in `batch.config`, and gets `arguments`."""

    divide_by_std: bool = True
    gamma: float = Field(default=1.0, ge=0, le=1)
    lam: float = Field(default=1.0, ge=0, le=1)
    function: Callable[..., torch.Tensor]
    arguments: dict[str, Any]

    def __call__(self, batch: AdvantageInputs) -> torch.Tensor:
        settings = self.model_dump(exclude={"function", "arguments"})
        with_settings = dataclasses.replace(batch, config=batch.config.model_copy(update=settings))
        return self.function(with_settings, **self.arguments)
