"""What an environment returns. The trainer gets the ids as they were sampled; text is for rewards and for people."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from baton import Generation, Span
from baton_trainer.data.tasks import Task
from baton_trainer.rewards.worker import Score


@dataclass(frozen=True)
class Segment:
    """One sequence for the trainer. A response token that no span covers was given to the policy, and is masked."""

    prompt_ids: list[int]
    response_ids: list[int]
    log_probs: list[float]
    spans: list[Span]
    images: Sequence[bytes] = ()

    @property
    def sampled(self) -> list[int]:
        """The places in the response that the policy filled."""
        return [place for span in self.spans for place in range(span.start, span.end)]

    def leads_to(self, later: "Segment") -> bool:
        known = self.prompt_ids + self.response_ids
        return later.prompt_ids[: len(known)] == known and later.images == self.images

    def joined(self, later: "Segment") -> "Segment":
        response_ids = later.prompt_ids[len(self.prompt_ids) :]
        offset = len(response_ids)
        return replace(
            self,
            response_ids=response_ids + later.response_ids,
            log_probs=self.log_probs + [0.0] * (offset - len(self.log_probs)) + later.log_probs,
            spans=self.spans
            + [replace(each, start=each.start + offset, end=each.end + offset) for each in later.spans],
        )


def stitch(replies: Iterable[tuple[Generation, Sequence[bytes]]]) -> list[Segment]:
    """A reply joins an earlier one only if its prompt continues that one's ids exactly."""
    segments: list[Segment] = []
    for reply, images in replies:
        new = Segment(reply.prompt_ids, reply.token_ids, reply.log_probs, reply.spans, tuple(images))
        index = next((at for at in reversed(range(len(segments))) if segments[at].leads_to(new)), None)
        if index is None:
            segments.append(new)
        else:
            segments[index] = segments[index].joined(new)
    return segments


@dataclass(frozen=True)
class Trajectory:
    """Its segments share one reward, and count as one in a baseline. That of a failed sample has none."""

    segments: list[Segment]
    last_reply: Generation | None
    score: Score | None  # None until the reward function has seen it.
    text: str = ""  # What the reward function gets as the response.
    role: str = ""
    replies: int = 1

    @classmethod
    def failed(cls, cause: str) -> "Trajectory":
        return cls([], None, Score(None, failure=cause), replies=0)

    @property
    def has_failed(self) -> bool:
        return not self.segments and self.reward is None

    @property
    def reward(self) -> float | None:
        return self.score.overall if self.score else None

    @property
    def rewards(self) -> dict[str, float]:
        """By key, with `overall` if it has one."""
        return (self.score.others if self.score else {}) | ({} if self.reward is None else {"overall": self.reward})

    @property
    def spans(self) -> list[Span]:
        return [span for segment in self.segments for span in segment.spans]

    @property
    def length(self) -> int:
        """In tokens that the policy sampled."""
        return sum(span.end - span.start for span in self.spans)


@dataclass(frozen=True)
class Group:
    task: Task
    trajectories: list[Trajectory]
    greedy_scores: dict[str, float] = field(default_factory=dict)  # ReMax's baseline, by role.
    dataset: str = ""

    @property
    def scored(self) -> list[Trajectory]:
        return [each for each in self.trajectories if each.reward is not None]

    @property
    def versions(self) -> set[int]:
        return {span.version for each in self.trajectories for span in each.spans}
