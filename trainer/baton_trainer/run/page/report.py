"""`baton report`: the run page as one file, with as many steps' best and worst groups as fit its size."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from baton_trainer.run.page.document import as_json, document
from baton_trainer.run.page.groups import Kind
from baton_trainer.run.page.lanes import lanes_of
from baton_trainer.run.page.overview import ShownRun, overview_of, shown_runs
from baton_trainer.run.records import Row

_HEAD_BYTES = 1 << 16  # A page's title lies within so many bytes of its start.
_MISFITS = 10  # So many steps may prove too large for the room that is left, before the report counts as full.


def render(run_dirs: Sequence[Path], megabytes: float) -> bytes:
    runs = shown_runs(run_dirs)
    overview = overview_of(runs)
    room = megabytes * 1e6 / len(runs)
    content = {
        "overview": overview,
        "timelines": [lanes_of(run.run_dir) for run in runs],
        "steps": [_steps_that_fit(run, own, room) for run, own in zip(runs, overview["runs"], strict=True)],
    }
    return document(runs, content)


def require_replaceable(path: Path) -> None:
    """Raises ValueError if `path` holds something other than an earlier report."""
    if not path.is_file() or not path.stat().st_size:
        return
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if b" Baton</title>" not in head:
        raise ValueError(f"{path} is not a report of Baton's; move it, or name a file with --output")


def _steps_that_fit(run: ShownRun, overview: Row, room: float) -> dict[Kind, dict[int, Row]]:
    included: dict[Kind, dict[int, Row]] = {"training": {}, "validation": {}}
    count = run.groups_a_step()
    misfits = 0
    for kind, step in dict.fromkeys(_by_interest(overview)):
        listed = _with_samples(run, kind, step, count)
        size = len(as_json({step: listed}))
        if size <= room:
            included[kind][step] = listed
            room -= size
        else:
            misfits += 1
            if misfits == _MISFITS:
                break
    return included


def _with_samples(run: ShownRun, kind: Kind, step: int, count: int) -> Row:
    groups = run.groups[kind]
    try:
        listed = groups.listed(step)
        chosen = [line | {"opened": groups.opened(step, line["group"])} for line in listed["groups"][:count]]
    except ValueError as error:
        return {"error": str(error)}
    return listed | {"groups": chosen}


def _by_interest(overview: Row) -> Iterator[tuple[Kind, int]]:
    """The extremes come first. However many of the rest are taken, they are spread over the run."""
    kept = overview["kept"]
    for extreme in overview["extremes"]:
        if extreme["step"] in kept["training"]:
            yield "training", extreme["step"]
    for training, validation in itertools.zip_longest(_spread(kept["training"]), _spread(kept["validation"])):
        if training is not None:
            yield "training", training
        if validation is not None:
            yield "validation", validation


def _spread(items: Sequence[Any]) -> list[Any]:
    """Returns the last item, the first, and then ever finer strides of the others."""
    strides = sorted(range(1, len(items) - 1), key=lambda at: -(at & -at))
    return [*items[-1:], *items[:1], *(items[at] for at in strides)]
