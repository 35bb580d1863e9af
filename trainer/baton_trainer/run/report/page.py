"""The report's content. The template escapes everything, and the page has no script."""

import json
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from baton_trainer.run.records import Records
from baton_trainer.run.report import charts

Rows = Sequence[Mapping[str, Any]]

_SAMPLED_STEPS = 12
_LINES = 6
_TIMES = {"time/trainer_wait": "waiting for rollouts", "time/train": "training", "time/update": "updating weights"}


def render(run_dir: Path) -> str:
    steps, validations, samples = (_read(run_dir, name) for name in ("metrics", "validation", "samples"))
    if not steps and not validations:
        raise ValueError(f"{run_dir} has no steps in a metrics.jsonl; name a run's folder")
    drawn = [
        charts.line_chart("Reward", steps, _keys(steps, "reward/", "/mean")),
        charts.line_chart("Reward, by dataset", steps, _keys(steps, "datasets/", "/reward/mean")),
        charts.line_chart("Reward, by role", steps, _keys(steps, "roles/", "/reward/mean")),
        charts.line_chart(
            "Validation",
            validations,
            (_keys(validations, "reward/", "/mean") + _keys(validations, "pass@", ""))[:_LINES],
        ),
        charts.line_chart("Staleness, in steps", steps, ["staleness/max", "staleness/mean"]),
        charts.line_chart("Gap between rollout and trainer log-probabilities", steps, ["logprob_gap/mean"]),
        charts.line_chart("Response length, in tokens", steps, ["response/length"]),
        charts.line_chart("Seconds a step", steps, [*_TIMES, "update/pause"]),
    ]
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"number": _number, "duration": _duration}
    return environment.from_string(template).render(
        name=run_dir.resolve().name,
        steps=steps,
        rewards=[row["reward/mean"] for row in steps if charts.is_number(row.get("reward/mean"))],
        validations=validations,
        charts=[chart for chart in drawn if chart],
        frame=charts,
        times={label: _total(steps, key) for key, label in _TIMES.items()},
        paused=_total(steps, "update/pause"),
        idle=_total(steps, "time/replica_wait"),
        samples=_spread(samples),
    )


def _read(run_dir: Path, name: str) -> Rows:
    try:
        rows = list(Records(run_dir).rows(name))
    except (json.JSONDecodeError, UnicodeError) as error:
        raise ValueError(f"{run_dir / name}.jsonl is damaged: {error}") from None
    if not all(isinstance(row, dict) and charts.is_number(row.get("step")) for row in rows):
        raise ValueError(f"{run_dir / name}.jsonl has a row without a step, so Baton did not write it")
    return rows


def _keys(rows: Rows, start: str, end: str) -> list[str]:
    """Shortest first, which puts the overall reward before its parts."""
    found = {key for row in rows for key in row if key.startswith(start) and key.endswith(end)}
    return sorted(found, key=lambda key: (len(key), key))[:_LINES]


def _total(rows: Rows, key: str) -> float:
    return float(sum(row[key] for row in rows if charts.is_number(row.get(key))))


def _spread(rows: Rows) -> Rows:
    if len(rows) <= _SAMPLED_STEPS:
        return rows
    return [rows[index * (len(rows) - 1) // (_SAMPLED_STEPS - 1)] for index in range(_SAMPLED_STEPS)]


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
