"""Turns a run's `timeline.jsonl` into a lane for the trainer and for each replica, with the cause of each wait."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from baton_trainer import timeline
from baton_trainer.run.identity import RunIdentity
from baton_trainer.run.records import Records, Row
from baton_trainer.timeline import Interval

Stretch = tuple[str, float, float]  # An activity, its beginning and its end.

_FOR_WEIGHTS = "idle: no more may be sampled until the next weights"
# Why a replica has no request, by what the trainer does meanwhile.
_IDLE = {
    timeline.WAITING: "idle: the step waits for rewards, tools or other replicas",
    timeline.TRAINING: _FOR_WEIGHTS,
    timeline.PUBLISHING: _FOR_WEIGHTS,
    timeline.COMPARING: _FOR_WEIGHTS,
    timeline.VALIDATING: "idle: a validation is ending",
    timeline.SAVING: "idle: a checkpoint is being saved",
}


def lanes_of(run_dir: Path) -> Row:
    """A lane's stretches are `[index in activities, began, ended]`. `ends` has each step and the time of its end."""
    intervals: defaultdict[str, defaultdict[str, list[Interval]]] = defaultdict(lambda: defaultdict(list))
    ends = []
    for row in Records(run_dir).rows("timeline"):
        for lane, activity, began, ended in row["intervals"]:
            intervals[lane][activity].append((began, ended))
        ends.append((row["step"], max((ended for *_, ended in row["intervals"]), default=0)))
    of_trainer = intervals.pop(timeline.TRAINER, defaultdict(list))
    of_all = intervals.pop(timeline.EVERY_REPLICA, defaultdict(list))
    trainer = sorted(((name, *own) for name, spans in of_trainer.items() for own in spans), key=lambda own: own[1:])
    places = (RunIdentity.read(run_dir) or RunIdentity()).places
    lanes = {_titled(timeline.TRAINER, places.get("policy")): trainer}
    for replica, own in sorted(intervals.items(), key=lambda item: (len(item[0]), item[0])):
        by_rank = (timeline.ASLEEP, timeline.LOADING, timeline.GENERATING)
        busy = {activity: timeline.joined(own[activity] + of_all[activity]) for activity in by_rank}
        lanes[_titled(replica, places.get(replica))] = _replica_lane(busy, trainer)
    activities = sorted({activity for lane in lanes.values() for activity, _, _ in lane})
    numbered = [
        {"name": name, "stretches": [(activities.index(activity), began, ended) for activity, began, ended in lane]}
        for name, lane in lanes.items()
    ]
    return {"activities": activities, "lanes": numbered, "ends": ends}


def _titled(lane: str, place: str | None) -> str:
    return f"{lane}, {place}" if place else lane


def _replica_lane(busy: Mapping[str, Sequence[Interval]], trainer: Sequence[Stretch]) -> list[Stretch]:
    """Covers the time in which the run was going. Of the activities that hold at a time, the first counts."""
    edges = sorted({edge for intervals in busy.values() for interval in intervals for edge in interval})
    lane: list[Stretch] = []
    for of_trainer, first, last in trainer:
        inner = edges[bisect.bisect_right(edges, first) : bisect.bisect_left(edges, last)]
        for began, ended in itertools.pairwise([first, *inner, last]):
            holding = (activity for activity, intervals in busy.items() if _covers(intervals, began))
            activity = next(holding, _IDLE[of_trainer])
            if lane and lane[-1][0] == activity and lane[-1][2] == began:
                lane[-1] = (activity, lane[-1][1], ended)
            elif began < ended:
                lane.append((activity, began, ended))
    return lane


def _covers(intervals: Sequence[Interval], moment: float) -> bool:
    at = bisect.bisect_right(intervals, moment, key=lambda interval: interval[0])
    return at > 0 and moment < intervals[at - 1][1]
