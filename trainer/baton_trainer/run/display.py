"""What a run shows on the console: a line a step, and on a terminal a bar below them."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from baton.errors import printable
from baton_trainer.types import Validation

_EXCERPT_CHARACTERS = 200


class Display:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("")
        self._total = 0

    @contextlib.contextmanager
    def bar(self, total_steps: int) -> Iterator[None]:
        self._total = total_steps
        self._bar.update(self._task, total=total_steps)
        with self._bar if self._console.is_terminal else contextlib.nullcontext():
            yield

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=f"{activity:<10}")

    def step(self, step: int, metrics: dict[str, float]) -> None:
        self._bar.update(self._task, completed=step)
        line = (
            f"step {step:>{len(str(self._total))}}/{self._total}  reward {metrics['reward/mean']:.3f}"
            f"  length {metrics['response/length']:.1f}  staleness {metrics['staleness/max']:.0f}"
            f"  gap {metrics['logprob_gap/mean']:.3f}  {metrics['time/step']:.1f} s"
        )
        troubles = (
            "reward/failed",
            "environment/failed",
            "optimizer/skipped",
            "groups/dropped",
            "update/failed_replicas",
        )
        self.say("  ".join([line, *(f"{name} {metrics[name]:.0f}" for name in troubles if metrics.get(name))]))

    def validation(self, title: str, result: Validation) -> None:
        shown = {
            name.removesuffix("/mean").removeprefix("reward/").removeprefix("datasets/").removeprefix("roles/"): value
            for name, value in result.metrics.items()
            if name.endswith("/mean") or name.startswith("pass@") or (name == "environment/failed" and value)
        }
        self.say(f"{title}: " + "  ".join(f"{name} {value:.3f}" for name, value in shown.items()))
        for each in result.examples:
            # As reprs, so that a model's control characters stay text.
            prompt, response = each["prompt"][-_EXCERPT_CHARACTERS:], each["response"][-_EXCERPT_CHARACTERS:]
            reward = "none" if each["reward"] is None else f"{each['reward']:.2f}"
            self.say(f"  {prompt!r} -> {response!r}  (reward {reward})")
