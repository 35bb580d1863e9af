"""Converts series of metrics into the coordinates of an SVG line chart."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LEFT = 52
RIGHT = 488
TOP = 10
BOTTOM = 170
_MAX_POINTS = 1000


@dataclass(frozen=True)
class Chart:
    """A line chart, laid out for the page to draw."""

    title: str
    lines: dict[str, list[tuple[float, float]]]
    colours: dict[str, int]  # A series keeps its palette index even when other series have no data.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, rows: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> Chart | None:
    series = {key: [(row["step"], row[key]) for row in rows if is_number(row.get(key))] for key in keys}
    series = {key: _downsample(points) for key, points in series.items() if points}
    if not series:
        return None
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    xs = _ticks(min(steps), max(steps), least=1)
    ys = _ticks(min(0, *values), max(0, *values), least=0)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - xs[0]) / (xs[-1] - xs[0]), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    lines = {key: [(x(step), y(value)) for step, value in points] for key, points in series.items()}
    return Chart(
        title,
        lines,
        {key: keys.index(key) for key in lines},
        [(x(tick), f"{tick:g}") for tick in xs],
        [(y(tick), f"{tick:.3g}") for tick in ys],
    )


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _downsample(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Keeps the lowest and highest point of each interval of steps, so that spikes still show."""
    size = math.ceil(2 * len(points) / _MAX_POINTS)
    buckets = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(bucket, key=lambda point: point[1]) for bucket in buckets for pick in (min, max)})


def _ticks(low: float, high: float, least: float) -> list[float]:
    """Returns round axis ticks that cover `low` to `high`, spaced no closer than `least`."""
    rough = max((high - low) / 5, least) or 0.2
    unit = 10 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
