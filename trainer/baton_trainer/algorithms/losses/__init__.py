"""Policy losses, one class a file. `LOSSES` in `parts.py` names them."""

from baton_trainer.algorithms.losses.base import LossInputs, PolicyLoss

__all__ = ["LossInputs", "PolicyLoss"]
