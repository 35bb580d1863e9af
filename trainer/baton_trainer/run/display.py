"""Prints one line per training step and, on a terminal, a progress bar below those lines."""

import contextlib
import re
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from baton.errors import printable
from baton_trainer.types import Validation

_EXCERPT_CHARACTERS = 200
_FAILURES = (
    "reward/failed",
    "environment/failed",
    "optimizer/skipped",
    "groups/dropped",
    "update/failed_replicas",
    "replicas/quarantined",
)
_STEP_LINE = {
    "reward/mean": "reward {:.3f}",
    "response/length": "length {:.1f}",
    "staleness/max": "staleness {:.0f}",
    "logprob_gap/mean": "gap {:.3f}",
    "time/step": "{:.1f} s",
}


def _is_headline(name: str, value: float) -> bool:
    return name.endswith("/mean") or name.startswith(("pass@", "loss")) or (name == "environment/failed" and value > 0)


class _Console(Console):
    """A console that goes quiet when its reader has gone."""

    def on_broken_pipe(self) -> None:
        """rich would exit here. But a signal that stops a run also ends its `tee`, and the run has yet to save."""
        self.quiet = True


class Display:
    """Prints a run's progress: a line for each step and validation, and a bar on a terminal."""

    def __init__(self, shows_loss: bool = False) -> None:
        self._shows_loss = shows_loss
        self._console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("")
        self._total = 0

    @contextlib.contextmanager
    def bar(self, total_steps: int) -> Iterator[None]:
        self.set_total(total_steps)
        with self._bar if self._console.is_terminal else contextlib.nullcontext():
            yield

    def set_total(self, total_steps: int) -> None:
        self._total = total_steps
        self._bar.update(self._task, total=total_steps)

    def say(self, text: str) -> None:
        try:
            self._console.print(printable(text))
        except OSError:  # The terminal was closed, or the log's disk is full.
            self._console.quiet = True

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=f"{activity:<20}")

    def step(self, step: int, metrics: dict[str, float]) -> None:
        self._bar.update(self._task, completed=step)
        shown = [form.format(metrics[name]) for name, form in _STEP_LINE.items() if name in metrics]
        if self._shows_loss:
            shown.insert(0, f"loss {metrics['loss']:.3f}")
        line = "  ".join([f"step {step:>{len(str(self._total))}}/{self._total}", *shown])
        self.say("  ".join([line, *(f"{name} {metrics[name]:.0f}" for name in _FAILURES if metrics.get(name))]))

    def validation(self, title: str, result: Validation) -> None:
        shown = {
            name.removesuffix("/mean").removeprefix("reward/").removeprefix("datasets/").removeprefix("roles/"): value
            for name, value in result.metrics.items()
            if _is_headline(name, value) and not name.startswith("sets/")
        }
        self.say(f"{title}: " + "  ".join(f"{name} {value:.3f}" for name, value in shown.items()))
        for name, value in result.metrics.items():
            of_set = re.fullmatch(r"sets/(.+)/(reward|loss)(/mean)?", name)
            if of_set:
                self.say(f"  {of_set[1]}: {of_set[2]} {value:.3f}")
        for example in result.examples:
            # The texts are printed as reprs, so that control characters are escaped.
            prompt = example["prompt"][-_EXCERPT_CHARACTERS:]
            response = example["response"][-_EXCERPT_CHARACTERS:]
            reward = "none" if example["reward"] is None else f"{example['reward']:.2f}"
            suffix = f"  (reward {reward})" if "reward/mean" in result.metrics else ""
            self.say(f"  {prompt!r} -> {response!r}{suffix}")
