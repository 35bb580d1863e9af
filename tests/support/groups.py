"""Made-up groups, for the tests of what takes them."""

from baton import Generation, Span
from baton_trainer.config import TrainingConfig
from baton_trainer.types import Group, Score, Segment, Task, Trajectory, stitch_segments

TASK = Task(0, {}, "p", [0, 9], [], "4")


def config(**settings):
    return TrainingConfig(model="m", run_dir="r", **settings)


def trajectory(score, versions=(1,), token_ids=(5, 6), text="", role="", **others):
    edges = [*range(len(versions)), len(token_ids)]
    spans = [Span(edges[at], edges[at + 1], version, None, "r0", False) for at, version in enumerate(versions)]
    generation = Generation("", list(token_ids), [-1.0] * len(token_ids), text, "stop", None, None, None, spans, [0, 9])
    return Trajectory([Segment.of(generation)], generation, Score(score, others), text, role)


def group(*scores, **options):
    return Group(TASK, [trajectory(score, **options) for score in scores])


def of_turns(score, *turns):
    """A trajectory whose replies are these pairs of prompt and response."""

    def reply(prompt_ids, token_ids):
        spans = [Span(0, len(token_ids), 1, None, "r0", False)]
        return Generation("", token_ids, [-1.0] * len(token_ids), "", "stop", None, None, None, spans, prompt_ids), ()

    replies = [reply(*turn) for turn in turns]
    return Trajectory(stitch_segments(Segment.of(*each) for each in replies), replies[-1][0], Score(score))
