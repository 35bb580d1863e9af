"""A run's kept groups, as the page lists, opens and searches them."""

import itertools
import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from baton_trainer.run.archive.files import Row, StepFiles
from baton_trainer.run.archive.keeping import TRAINING_FOLDER, VALIDATION_FOLDER
from baton_trainer.run.archive.older import OlderSamples

Kind = Literal["training", "validation"]

_LISTED = ("group", "dataset", "row", "dropped", "reward", "failed", "question")
_OPENED = (
    *("sample", "role", "reward", "reward_parts", "advantage", "stop_reason", "length", "seconds"),
    *("question", "ground_truth", "prompt", "turns", "failure"),
)
_EXCERPT_CHARACTERS = 160
_HITS_A_STEP = 20
_HITS_AT_ONCE = 50
_SEARCH_SECONDS = 1


class KeptGroups:
    """The groups of a run's training, or of its validations. A step that is not kept raises ValueError."""

    def __init__(self, run_dir: Path, kind: Kind) -> None:
        self._files = StepFiles(run_dir / (TRAINING_FOLDER if kind == "training" else VALIDATION_FOLDER))
        self._older = OlderSamples(run_dir) if kind == "training" else None

    def steps(self) -> list[int]:
        return sorted({*self._files.steps(), *(self._older.steps() if self._older else ())})

    def has_text(self, step: int) -> bool:
        return self._source(step).has_text(step)

    def listed(self, step: int) -> Row:
        """Returns a line for each group: the best, the worst, the second best, and so on."""
        rows = self._source(step).rows(step, _LISTED)
        groups = [_line_of(list(own)) for _, own in itertools.groupby(rows, lambda row: row["group"])]
        return {"groups": _best_and_worst_first(groups), "count": len(groups), "has_text": self.has_text(step)}

    def opened(self, step: int, group: int) -> list[Row]:
        """Returns a group's samples. Each has its prompt only if that is not the first one's."""
        samples = self._source(step).group(step, group, _OPENED)
        for sample in samples[1:]:
            del sample["question"], sample["ground_truth"]
            if sample["prompt"] == samples[0]["prompt"]:
                del sample["prompt"]
        return samples

    def search(self, text: str, before: int | None) -> Row:
        """Searches from the newest step down, for a short while. `before` in the result says where to go on."""
        deadline = time.monotonic() + _SEARCH_SECONDS
        hits: list[Row] = []
        count = 0
        for step in reversed(self.steps()):
            if before is not None and step >= before:
                continue
            rows = self._source(step).matches(step, text)
            count += len(rows)
            hits += [_hit(step, row, text) for row in rows[:_HITS_A_STEP]]
            if len(hits) >= _HITS_AT_ONCE or time.monotonic() > deadline:
                return {"hits": hits, "count": count, "before": step}
        return {"hits": hits, "count": count, "before": None}

    def _source(self, step: int) -> StepFiles | OlderSamples:
        if self._files.path(step).exists():
            return self._files
        if self._older and step in self._older.steps():
            return self._older
        raise ValueError(f"the run has kept no rollouts of step {step}")


def _line_of(rows: Sequence[Row]) -> Row:
    rewards = [row["reward"] for row in rows if row["reward"] is not None]
    return {name: rows[0][name] for name in ("group", "dataset", "row", "dropped")} | {
        "question": (rows[0]["question"] or "")[-_EXCERPT_CHARACTERS:],
        "samples": len(rows),
        "failed": sum(bool(row["failed"]) for row in rows),
        "mean": statistics.fmean(rewards) if rewards else None,
        "min": min(rewards, default=None),
        "max": max(rewards, default=None),
    }


def _best_and_worst_first(groups: Sequence[Row]) -> list[Row]:
    """The best group holds the highest reward, so that one outlier is not lost in a mean. Unscored groups come last."""
    scored = [group for group in groups if group["mean"] is not None]
    best = sorted(scored, key=lambda group: (-group["max"], -group["mean"]))
    worst = sorted(scored, key=lambda group: (group["min"], group["mean"]))
    ordered: dict[int, Row] = {}
    rankings = itertools.cycle([iter(best), iter(worst)])
    while len(ordered) < len(scored):
        group = next(group for group in next(rankings) if group["group"] not in ordered)
        ordered[group["group"]] = group
    return [*ordered.values(), *(group for group in groups if group["mean"] is None)]


def _hit(step: int, row: Row, text: str) -> Row:
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    places = [row["response"], *(turn["text"] for turn in row["turns"]), row["question"]]
    found = next(filter(None, map(pattern.search, places)), None)
    excerpt = ""
    if found:
        margin = _EXCERPT_CHARACTERS // 2
        excerpt = found.string[max(found.start() - margin, 0) : found.end() + margin]
    return {"step": step, "group": row["group"], "sample": row["sample"], "reward": row["reward"], "excerpt": excerpt}
