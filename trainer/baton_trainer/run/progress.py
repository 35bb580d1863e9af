"""How far a run has come, and whether it still learns."""

from collections.abc import Iterable

from baton import BatonError
from baton_trainer.types import Metrics

# A run stops after this many steps in a row whose gradients were all not finite.
MAX_FRUITLESS_STEPS = 10
_NOT_FINITE = "the rewards, the advantages or the loss are not finite"


class Progress:
    """Counts a run's steps. Outside a step, the weights and the position in the data are both those of `step`."""

    def __init__(self) -> None:
        self.step = 0
        self.is_in_step = False
        self.optimizer_steps = 0
        self._skipped_steps = 0  # The optimizer steps that were skipped since this start.
        self._fruitless_steps = 0  # The latest steps in which every optimizer step was skipped.

    def resume(self, step: int, optimizer_steps: int, earlier_metrics: Iterable[Metrics]) -> None:
        self.step = step
        self.optimizer_steps = optimizer_steps
        for metrics in earlier_metrics:
            self._count_fruitless(metrics)

    def begin_step(self) -> int:
        """Returns the new step's number."""
        self.is_in_step = True
        return self.step + 1

    def end_step(self, metrics: Metrics) -> None:
        self.step += 1
        self.is_in_step = False
        self.optimizer_steps += int(metrics["optimizer/steps"])
        self._skipped_steps += int(metrics["optimizer/skipped"])
        self._count_fruitless(metrics)

    def require_learning(self) -> None:
        self._require_fewer_fruitless_steps(MAX_FRUITLESS_STEPS)

    def require_learning_at_end(self) -> None:
        """One bad batch at the very end does not fail a run, unless it is half of the run or all that it trained."""
        self._require_fewer_fruitless_steps(2 if self.step > 2 and self.optimizer_steps else 1)

    def _count_fruitless(self, metrics: Metrics) -> None:
        if metrics.get("optimizer/steps"):
            self._fruitless_steps = 0
        elif metrics.get("optimizer/skipped"):
            self._fruitless_steps += 1

    def _require_fewer_fruitless_steps(self, limit: int) -> None:
        if self._fruitless_steps < limit:
            return
        if self._skipped_steps and not self.optimizer_steps:
            raise BatonError(
                f"all {self._skipped_steps} optimizer steps were skipped, so nothing was learned: {_NOT_FINITE}"
            )
        last_learned = self.step - self._fruitless_steps
        raise BatonError(f"every optimizer step after step {last_learned} was skipped: {_NOT_FINITE}")
