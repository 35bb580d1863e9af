"""The report's content. The template escapes everything, and the page has no script."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from baton_trainer.config import flattened
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.records import Records
from baton_trainer.run.report import charts

Rows = Sequence[Mapping[str, Any]]

_SAMPLED_STEPS = 12
_HEAD_BYTES = 1 << 16  # A page's title lies within so many bytes of its start.
_LINES = 6
_TIMES = {"time/trainer_wait": "waiting for rollouts", "time/train": "training", "time/publish": "updating weights"}
_COMPARED = {
    "reward/mean": "Reward",
    "response/length": "Response length, in tokens",
    "entropy": "Entropy",
    "groups/equal_rewards": "Share of groups with equal rewards",
    "logprob_gap/mean": "Gap between rollout and trainer log-probabilities",
    "time/step": "Seconds a step",
}


def render(run_dir: Path) -> str:
    steps, validations = _read(run_dir)
    rewards = [row["reward/mean"] for row in steps if charts.is_number(row.get("reward/mean"))]
    drawn = [
        charts.line_chart("Reward", steps, _keys(steps, "reward/", "/mean")),
        charts.line_chart("Reward, by dataset", steps, _keys(steps, "datasets/", "/reward/mean")),
        charts.line_chart("Reward, by role", steps, _keys(steps, "roles/", "/reward/mean")),
        charts.line_chart(
            "Validation",
            validations,
            (_keys(validations, "reward/", "/mean") + _keys(validations, "pass@", ""))[:_LINES],
        ),
        charts.line_chart("Loss", steps if any("loss" in row for row in validations) or not rewards else [], ["loss"]),
        charts.line_chart("Held-out loss", validations, ["loss"]),
        charts.line_chart("Staleness, in steps", steps, ["staleness/max", "staleness/mean"]),
        charts.line_chart("Gap between rollout and trainer log-probabilities", steps, ["logprob_gap/mean"]),
        charts.line_chart("Response length, in tokens", steps, ["response/length"]),
        charts.line_chart("Shares", steps, ["response/truncated", "groups/equal_rewards", "tools/used"]),
        charts.line_chart("Seconds a step", steps, [*_TIMES, "update/pause"]),
    ]
    return _page(
        "run",
        drawn,
        name=run_dir.resolve().name,
        steps=steps,
        rewards=rewards,
        validations=validations,
        times={label: _total(steps, key) for key, label in _TIMES.items()},
        paused=_total(steps, "update/pause"),
        idle=_total(steps, "time/replica_wait"),
        groups=_groups(run_dir),
    )


def require_replaceable(path: Path) -> None:
    """Raises ValueError if `path` holds something other than an earlier report."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if b" Baton</title>" not in head:
        raise ValueError(f"{path} is not a report of Baton's; move it, or name a file with --output")


def render_comparison(run_dirs: Sequence[Path]) -> str:
    if len(run_dirs) > _LINES:
        raise ValueError(f"at most {_LINES} runs can be compared, not {len(run_dirs)}")
    names = [run_dir.resolve().name for run_dir in run_dirs]
    if len(set(names)) < len(names):
        names = [f"{at}: {run_dir}" for at, run_dir in enumerate(run_dirs, 1)]
    steps: dict[str, Rows] = {}
    validations: dict[str, Rows] = {}
    for name, run_dir in zip(names, run_dirs, strict=True):
        steps[name], validations[name] = _read(run_dir)

    def chart(title: str, runs: Mapping[str, Rows], key: str) -> charts.Chart | None:
        rows = [{"step": row["step"], f"{name} ": row.get(key)} for name, rows in runs.items() for row in rows]
        # The trailing space keeps a run named "step" from overwriting the rows' "step" key.
        return charts.line_chart(title, rows, [f"{name} " for name in names])

    def last(runs: Mapping[str, Rows], key: str) -> list[str]:
        return [_number(rows[-1].get(key) if rows else None) for rows in runs.values()]

    table = {
        "Steps": [rows[-1]["step"] if rows else 0 for rows in steps.values()],
        "Last reward": last(steps, "reward/mean"),
        "Last held-out reward": last(validations, "reward/mean"),
        "Time in steps": [_duration(sum(_total(rows, key) for key in _TIMES)) for rows in steps.values()],
    }
    drawn = [
        chart("Validation", validations, "reward/mean"),
        chart("Held-out loss", validations, "loss"),
        *(chart(title, steps, key) for key, title in _COMPARED.items()),
    ]
    return _page("comparison", drawn, name=" and ".join(names), names=names, table=table | _differences(run_dirs))


def _differences(run_dirs: Sequence[Path]) -> dict[str, list[Any]]:
    """A run's config is read from its last checkpoint, so a run without one shows no settings."""
    saved = (RunCheckpoints(run_dir).last() for run_dir in run_dirs)
    configs = [dict(flattened(checkpoint.run_config)) if checkpoint else {} for checkpoint in saved]
    keys = dict.fromkeys(key for config in configs for key in config if key != "run_dir")
    differing = [key for key in keys if len({json.dumps(config[key]) for config in configs if key in config}) > 1]
    return {key: [json.dumps(config[key]) if key in config else "" for config in configs] for key in differing}


def _page(template: str, drawn: Sequence[charts.Chart | None], **content: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": _number, "duration": _duration}
    charted = [chart for chart in drawn if chart]
    return environment.get_template(f"{template}.html.jinja").render(charts=charted, frame=charts, **content)


def _read(run_dir: Path) -> tuple[Rows, Rows]:
    records = Records(run_dir)
    steps = list(records.rows("metrics"))
    validations = list(records.rows("validation"))
    for row in steps:
        if "time/update" in row:  # Run folders of formats 1 and 2 have this name.
            row["time/publish"] = row.pop("time/update")
    if not steps and not validations:
        raise ValueError(f"{run_dir} has no steps in a metrics.jsonl; name a run's folder")
    return steps, validations


def _groups(run_dir: Path) -> list[tuple[int, Rows]]:
    """Returns (step, samples) for each shown group. Older run folders have ungrouped samples with fewer fields."""
    missing: dict[str, Any] = dict.fromkeys(("ground_truth", "stop_reason", "advantage", "failure"))
    missing["reward_parts"] = {}
    numbers = set(_spread([row["step"] for row in Records(run_dir).rows("samples")]))
    groups: dict[tuple[int, int], list[Mapping[str, Any]]] = {}
    for row in Records(run_dir).rows("samples"):
        if row["step"] not in numbers:
            continue
        for at, sample in enumerate(row["samples"]):
            groups.setdefault((row["step"], sample.get("group", at)), []).append(missing | sample)
    return [(step, samples) for (step, _), samples in groups.items()]


def _keys(rows: Rows, start: str, end: str) -> list[str]:
    """Returns the metric names with this prefix and suffix, shortest first, so a total precedes its parts."""
    found = {key for row in rows for key in row if key.startswith(start) and key.endswith(end)}
    return sorted(found, key=lambda key: (len(key), key))[:_LINES]


def _total(rows: Rows, key: str) -> float:
    return float(sum(row[key] for row in rows if charts.is_number(row.get(key))))


def _spread(rows: Sequence[Any]) -> Sequence[Any]:
    if len(rows) <= _SAMPLED_STEPS:
        return rows
    return [rows[index * (len(rows) - 1) // (_SAMPLED_STEPS - 1)] for index in range(_SAMPLED_STEPS)]


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
