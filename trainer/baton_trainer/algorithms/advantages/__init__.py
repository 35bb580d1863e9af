"""Advantage estimators, one class a file. `ADVANTAGES` in `parts.py` names them."""

from baton_trainer.algorithms.advantages.base import AdvantageInputs, Estimator, GroupEstimator

__all__ = ["AdvantageInputs", "Estimator", "GroupEstimator"]
