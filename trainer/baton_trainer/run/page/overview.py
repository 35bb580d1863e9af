"""What the page shows of runs before a step is chosen: metrics, extremes, and the settings that differ."""

import bisect
import contextlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from baton_trainer.config import LoggingConfig, flattened
from baton_trainer.run.identity import RunIdentity
from baton_trainer.run.page.groups import KeptGroups, Kind
from baton_trainer.run.records import Records, Row

Columns = dict[str, list[Any]]  # Each metric's value in each row, or None.

_EXTREMES = (
    ("lowest mean reward", "reward/mean", min),
    ("highest mean reward", "reward/mean", max),
    ("lowest single reward", "reward/min", min),
    ("highest single reward", "reward/max", max),
    ("longest responses", "response/length", max),
    ("largest gradient", "grad_norm", max),
)
# A report is passed around, so it shows no setting whose name suggests a secret.
_SECRET = re.compile(
    r"secret|password|credential|(api|access|\.)_?key$|token$|arguments\.(env|headers)\.", re.IGNORECASE
)
_WATCHED = ("metrics.jsonl", "validation.jsonl", "baton_run.json", "rollouts", "validation_rollouts")


class ShownRun:
    """One run's folder, which is read anew at each call, since the run may be going on."""

    def __init__(self, run_dir: Path, name: str) -> None:
        self.name = name
        self.run_dir = run_dir
        self.records = Records(run_dir)
        kinds: tuple[Kind, ...] = ("training", "validation")
        self.groups = {kind: KeptGroups(run_dir, kind) for kind in kinds}
        has_rows = any(next(self.records.rows(name), None) for name in ("metrics", "validation"))
        if not has_rows and RunIdentity.read(run_dir) is None:
            raise ValueError(f"{run_dir} has no steps in a metrics.jsonl; name a run's folder")

    def stamp(self) -> list[int]:
        """Returns what changes whenever the overview does."""
        stamp = []
        for name in _WATCHED:
            with contextlib.suppress(OSError):
                status = (self.run_dir / name).stat()
                stamp += [status.st_size, status.st_mtime_ns // 1000]
        return stamp

    def overview(self) -> Row:
        metrics = _columns(self.records.rows("metrics"))
        if "time/update" in metrics:  # Formats 1 and 2 have this name.
            newer = metrics.get("time/publish", [None] * len(metrics["step"]))
            pairs = zip(newer, metrics.pop("time/update"), strict=True)
            metrics["time/publish"] = [older if seconds is None else seconds for seconds, older in pairs]
        kept = {kind: groups.steps() for kind, groups in self.groups.items()}
        return {
            "name": self.name,
            "training": metrics,
            "validation": _columns(self.records.rows("validation")),
            "extremes": _extremes(metrics),
            "kept": kept,
            "without_text_up_to": self._without_text_up_to(kept["training"]),
        }

    def settings(self) -> dict[str, Any] | None:
        """A run of formats 1 and 2 has them only in its checkpoints."""
        identity = RunIdentity.read(self.run_dir)
        if identity and identity.config:
            return dict(flattened(identity.config))
        for index in sorted(self.run_dir.glob("checkpoints/step-*[0-9]/checkpoint.json"), reverse=True):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                return dict(flattened(json.loads(index.read_bytes())["notes"]["config"]))
        return None

    def groups_a_step(self) -> int:
        count: int = (self.settings() or {}).get("logging.samples", LoggingConfig().samples)
        return count

    def _without_text_up_to(self, steps: Sequence[int]) -> int | None:
        """The oldest steps lose their text first."""
        has_text = self.groups["training"].has_text
        with contextlib.suppress(ValueError):  # A damaged file is reported when its step is opened.
            if steps and not has_text(steps[0]):
                return steps[bisect.bisect_left(steps, True, lo=1, key=has_text) - 1]
        return None


def shown_runs(run_dirs: Sequence[Path]) -> list[ShownRun]:
    names = [run_dir.resolve().name for run_dir in run_dirs]
    if len(set(names)) < len(names):
        names = [f"{number}: {run_dir}" for number, run_dir in enumerate(run_dirs, 1)]
    return [ShownRun(run_dir, name) for run_dir, name in zip(run_dirs, names, strict=True)]


def overview_of(runs: Sequence[ShownRun]) -> Row:
    stamp = [run.stamp() for run in runs]  # It is taken first, so that no change goes unnoticed.
    return {"stamp": stamp, "runs": [run.overview() for run in runs], "differences": _differences(runs)}


def _differences(runs: Sequence[ShownRun]) -> list[list[str]]:
    """Returns each setting in which the runs differ, followed by each run's value."""
    settings = [run.settings() for run in runs]
    known = [own for own in settings if own is not None]
    rows = []
    for key in dict.fromkeys(key for own in known for key in own if key != "run_dir"):
        if any(key not in own or own[key] != known[0].get(key) for own in known):
            rows.append([key, *("unknown" if own is None else _value(own, key) for own in settings)])
    return rows


def _value(settings: dict[str, Any], key: str) -> str:
    if key not in settings:
        return "not set"
    if _SECRET.search(key):
        return "hidden"
    return re.sub(r"(?<=://)[^/]*@", "", json.dumps(settings[key], ensure_ascii=False))  # A URL may hold a password.


def _columns(rows: Iterable[Row]) -> Columns:
    numbers = [{key: value for key, value in row.items() if _is_number(value)} for row in rows]
    keys = dict.fromkeys(["step", *(key for row in numbers for key in row)])
    return {key: [row.get(key) for row in numbers] for key in keys}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _extremes(metrics: Columns) -> list[Row]:
    """A metric that never changes has none."""
    extremes = []
    for title, key, pick in _EXTREMES:
        values = zip(metrics["step"], metrics.get(key, ()), strict=False)
        by_step = {step: value for step, value in values if value is not None}
        if len(set(by_step.values())) > 1:
            step = pick(by_step, key=by_step.__getitem__)
            extremes.append({"title": title, "step": step, "value": by_step[step]})
    return extremes
