"""Rounds of measurements, and the lines that report them."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    """The command line's choices, which every benchmark is given."""

    model: str
    device: str
    transport: str
    rounds: int
    trl: str


def in_turns(
    setting: Setting, contenders: Mapping[str, Callable[[], float]], warm_up: bool = True
) -> dict[str, list[float]]:
    """After one round to warm up. They alternate, so that a machine's drift touches all alike."""
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(warm_up + setting.rounds)]
    return {name: [figures[name] for figures in rounds[warm_up:]] for name in contenders}


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    middle, low, high = (
        f"{pick(values):,.{0 if max(values) >= 100 else 3}f}" for pick in (statistics.median, min, max)
    )
    return f"{middle} ({low} to {high})"


def show(name: str, values: Sequence[float], at_least: float | None = None, at_most: float | None = None) -> None:
    middle = statistics.median(values)
    verdict = ""
    if at_least is not None:
        verdict = f"; target at least {at_least:g}: {'met' if middle >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"; target at most {at_most:g}: {'met' if middle <= at_most else 'MISSED'}"
    print(f"  {name}: {spread(values)}{verdict}", flush=True)


def compare(name: str, found: Mapping[str, Sequence[float]], ours: str, theirs: str, **target: float) -> None:
    """Each round gives one ratio."""
    for contender in (ours, theirs):
        show(f"{name}, {contender}", found[contender])
    show("  ratio", [a / b for a, b in zip(found[ours], found[theirs], strict=True)], **target)
