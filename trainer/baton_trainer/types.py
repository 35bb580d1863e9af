"""Defines the trainer's shared types: rollout results, training batches and the backend's interface.

Reward workers import this module, so it loads no torch.
"""

import json
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton import Generation, Span, UpdateReport
from baton.replay import KeptSets, Routes
from baton_trainer.config import KlEstimator, LossConfig
from baton_trainer.shared_ids import SharedIds

if TYPE_CHECKING:
    from baton.model.chat_format import Chat, Tools

Array = NDArray[Any]
Metrics = dict[str, float]
Role = Literal["policy", "reference", "teacher", "critic"]
# Maps "trained" and "dropped" to lists that give the epoch and dataset row of each such prompt in a step.
Prompts = dict[str, list[dict[str, Any]]]
# It returns a row for each trajectory, with texts and ids if its argument is true. It is slow, so a thread calls it.
RolloutRows = Callable[[bool], list[dict[str, Any]]]
PromptIndex = tuple[str, int]  # A dataset's name, and how many prompts the run had drawn from it before this one.


@dataclass(frozen=True)
class Task:
    """A row of a dataset, with its rendered prompt."""

    row_number: int  # The zero-based index in the dataset as stored.
    row: dict[str, Any]
    prompt: "str | Chat"
    prompt_ids: list[int]
    images: list[bytes]
    ground_truth: Any
    tools: "Tools" = ()

    @property
    def prompt_digest(self) -> str:
        """Names the prompt's messages and images, whatever the chat template makes of them."""
        digest = xxhash.xxh3_64(json.dumps(self.prompt, default=str).encode())
        for image in self.images:
            digest.update(image)
        return digest.hexdigest()


@dataclass(frozen=True)
class Score:
    """A sample's rewards.

    A sample whose `overall` is None is not trained on. `failure` is the reward function's error, and `timed_out` says
    that it was a timeout. `rewards.failures` gives such samples their reward once their group is scored, and replaces
    an `overall` of -inf.
    """

    overall: float | None
    others: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    timed_out: bool = False


@dataclass(frozen=True)
class Segment:
    """One training sequence. `spans` cover the sampled tokens; the rest, such as tool output, are masked."""

    prompt_ids: list[int] | SharedIds
    response_ids: list[int]
    log_probs: list[float]
    spans: list[Span]
    images: Sequence[bytes] = ()
    # The sequence's routes, in parts that follow one another. A conversation's turns share their earlier parts.
    routes: tuple[Routes, ...] = ()
    kept_sets: KeptSets | None = None

    @classmethod
    def of(cls, reply: Generation, images: Sequence[bytes] = (), earlier_routes: tuple[Routes, ...] = ()) -> "Segment":
        """`earlier_routes` are those of the positions for which the reply was not asked."""
        routes = (*earlier_routes, reply.routes) if reply.routes else earlier_routes
        if earlier_routes and reply.routes and reply.routes.start != earlier_routes[-1].end:
            routes = (reply.routes,)
        token_ids = reply.token_ids
        return cls(reply.prompt_ids, token_ids, reply.log_probs, reply.spans, tuple(images), routes, reply.kept_sets)

    def leads_to(self, prompt_ids: list[int] | SharedIds, images: Sequence[bytes]) -> bool:
        """Whether a prompt begins with exactly this sequence."""
        start = len(self.prompt_ids)
        # The response is compared first, since it is short and is what a template rewrites.
        if prompt_ids[start : start + len(self.response_ids)] != self.response_ids:
            return False
        has_same_prompt = np.array_equal(np.asarray(prompt_ids)[:start], self.prompt_ids)
        return has_same_prompt and tuple(images) == tuple(self.images)

    def joined(self, later: "Segment") -> "Segment":
        response_ids = later.prompt_ids[len(self.prompt_ids) :]
        offset = len(response_ids)
        later_spans = [replace(span, start=span.start + offset, end=span.end + offset) for span in later.spans]
        kept_sets = None
        if self.kept_sets or later.kept_sets:
            own = self.kept_sets or KeptSets.whole(len(self.response_ids))
            between = KeptSets.whole(offset - len(self.response_ids))
            kept_sets = KeptSets.joined([own, between, later.kept_sets or KeptSets.whole(len(later.response_ids))])
        return replace(
            self,
            response_ids=response_ids + later.response_ids,
            log_probs=self.log_probs + [0.0] * (offset - len(self.log_probs)) + later.log_probs,
            spans=self.spans + later_spans,
            routes=later.routes or self.routes,
            kept_sets=kept_sets,
        )


def question_of(prompt: str | Sequence[Mapping[str, Any]]) -> str:
    return prompt if isinstance(prompt, str) else str(prompt[-1]["content"])


def last_leading_to(
    segments: Sequence[Segment], prompt_ids: list[int] | SharedIds, images: Sequence[bytes]
) -> int | None:
    """Returns the index of the last of the sequences with which a prompt begins."""
    for index in reversed(range(len(segments))):
        if segments[index].leads_to(prompt_ids, images):
            return index
    return None


def stitch_segments(turns: Iterable[Segment]) -> list[Segment]:
    """Merges a turn into an earlier sequence if the turn's prompt begins with exactly that sequence's tokens."""
    segments: list[Segment] = []
    for new in turns:
        index = last_leading_to(segments, new.prompt_ids, new.images)
        if index is None:
            segments.append(new)
        else:
            segments[index] = segments[index].joined(new)
    return segments


@dataclass(frozen=True)
class Trajectory:
    """One episode, whose token sequences share one reward and count as one sample. A failed one has no segments."""

    segments: list[Segment]
    last_reply: Generation | None
    score: Score | None  # The score is None until the reward function has run.
    text: str = ""  # The response text that the reward function gets.
    role: str = ""
    replies: int = 1
    tool_calls: int | None = None  # None if the policy was offered no tools.
    is_cut_short: bool = False  # Whether the episode crashed or ran out of something, and so has no result.
    # In an episode with tools, these are its replies and the messages between them. Otherwise there are none.
    messages: "Chat" = ()
    # The `step` and `total_steps` that the reward function was told. It is None if the environment gave the score.
    scored_at: Mapping[str, int] | None = None
    # When its group began, in seconds since the epoch, and how long after that the episode ended.
    began: float = 0
    seconds: float = 0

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
        return (self.score.others if self.score else {}) | ({} if self.reward is None else {"overall": self.reward})

    @property
    def spans(self) -> list[Span]:
        return [span for segment in self.segments for span in segment.spans]

    @property
    def length(self) -> int:
        return sum(span.end - span.start for span in self.spans)

    @property
    def trained_length(self) -> int:
        """The number of sampled tokens, without those from constrained decoding, which are not trained on."""
        return sum(span.end - span.start for span in self.spans if not span.constrained)


@dataclass(frozen=True)
class Group:
    """The samples of one prompt, whose rewards are compared."""

    task: Task
    trajectories: list[Trajectory]
    # The greedy response's score per agent role, for ReMax.
    greedy_scores: dict[str, float] = field(default_factory=dict)
    dataset: str = ""
    sets: tuple[str, ...] = ()  # The validation sets that its prompt belongs to.

    @property
    def scored(self) -> list[Trajectory]:
        return [trajectory for trajectory in self.trajectories if trajectory.reward is not None]

    def has_equal_rewards(self, key: str = "overall") -> bool:
        """Returns whether the scored samples all have the same reward, comparing only within an agent role."""
        outcomes = {(sample.role, sample.rewards[key]) for sample in self.scored if key in sample.rewards}
        return len(outcomes) == len({role for role, _ in outcomes})

    @property
    def versions(self) -> set[int]:
        return {span.version for trajectory in self.trajectories for span in trajectory.spans}

    @cached_property
    def oldest_version(self) -> int:
        return min(self.versions)


def by_set(groups: Iterable[Group]) -> dict[str, list[Group]]:
    found: dict[str, list[Group]] = {}
    for group in groups:
        for name in group.sets:
            found.setdefault(name, []).append(group)
    return dict(sorted(found.items()))


@dataclass
class StepGroups:
    """The prompt groups that one step trains on, or some of them, and those that were dropped since the step before."""

    trained: dict[PromptIndex, Group] = field(default_factory=dict)
    # For each trained group, the age of its oldest token in training steps.
    ages: list[int] = field(default_factory=list)
    dropped: dict[PromptIndex, tuple[Group, str]] = field(default_factory=dict)
    # The version that holds the trainer's weights, unless the replicas do not have it yet.
    fresh_version: int | None = None
    # The groups of the first mini-batch, in a run that trains on arrival.
    first: set[PromptIndex] = field(default_factory=set)

    def without(self, prompts: set[PromptIndex]) -> "StepGroups":
        trained = {prompt: group for prompt, group in self.trained.items() if prompt not in prompts}
        ages = [age for prompt, age in zip(self.trained, self.ages, strict=True) if prompt in trained]
        return replace(self, trained=trained, ages=ages)


@dataclass(frozen=True)
class StepRecord:
    """What the run's files keep of a step's rollouts."""

    metrics: Metrics
    prompts: Prompts
    rollouts: RolloutRows | None = None


@dataclass(frozen=True)
class Validation:
    """The results of one version on the held-out data."""

    version: int
    metrics: Metrics
    examples: list[dict[str, Any]]
    groups: Sequence[Group] = ()
    rollouts: RolloutRows | None = None


@dataclass(frozen=True)
class SegmentTokens:
    """The tokens and images of one training sequence. The prompt holds one placeholder for each image."""

    prompt_ids: Array | SharedIds
    response_ids: Array
    images: tuple[bytes, ...] = ()
    routes: Routes | None = None
    kept_sets: KeptSets | None = None

    @property
    def nbytes(self) -> int:
        """The size of its arrays, without its images."""
        size = self.prompt_ids.nbytes + self.response_ids.nbytes
        if self.routes is not None:
            size += self.routes.experts.nbytes
        if self.kept_sets is not None:
            size += self.kept_sets.sizes.nbytes + self.kept_sets.token_ids.nbytes
        return size


@dataclass(frozen=True)
class TokenBatch:
    """Training sequences, and named columns: flat arrays with one value for each response token of the batch.

    To be trained on, a batch needs the columns `loss_mask` and `loss_weights`. Its loss is the sum of each token's loss
    times its weight, so splitting the batch never changes the gradient.
    """

    segments: list[SegmentTokens]
    columns: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, segments: Iterable[Any], **columns: Array) -> "TokenBatch":
        """Builds a batch from objects of the classes `Segment`, `Sample` or `SegmentTokens`.

        Equal prompts and equal images become one object each, which pickle then sends once.
        """
        prompts: dict[bytes, Array] = {}
        images: dict[bytes, bytes] = {}

        def convert(segment: Any) -> SegmentTokens:
            prompt = segment.prompt_ids
            if not isinstance(prompt, SharedIds):  # As arrays, an episode's forks would each hold their whole history.
                prompt = np.asarray(prompt, np.int32)
                prompt = prompts.setdefault(prompt.tobytes(), prompt)
            routes = segment.routes
            if isinstance(routes, tuple):
                routes = Routes.joined(routes) if routes else None
            return SegmentTokens(
                prompt,
                np.asarray(segment.response_ids, np.int32),
                tuple(images.setdefault(image, image) for image in segment.images),
                routes,
                segment.kept_sets,
            )

        return cls([convert(segment) for segment in segments], columns)

    def __len__(self) -> int:
        return len(self.segments)

    @cached_property
    def offsets(self) -> Array:
        """Where each sequence begins in the flat per-token arrays, and where the last one ends."""
        return np.cumsum([0, *(len(segment.response_ids) for segment in self.segments)])

    def with_columns(self, **columns: Array) -> "TokenBatch":
        return TokenBatch(self.segments, self.columns | columns)

    def without(self, record: Literal["routes", "kept_sets"]) -> "TokenBatch":
        cleared: dict[str, Any] = {record: None}
        return TokenBatch([replace(segment, **cleared) for segment in self.segments], self.columns)

    def token_indices(self, segments: Sequence[int]) -> Array:
        return np.concatenate([np.arange(0), *(np.arange(*self.offsets[index : index + 2]) for index in segments)])

    def select(self, segments: Sequence[int]) -> "TokenBatch":
        tokens = self.token_indices(segments)
        columns = {name: column[tokens] for name, column in self.columns.items()}
        return TokenBatch([self.segments[index] for index in segments], columns)


@dataclass(frozen=True)
class Loss:
    """The loss that `forward_backward` minimizes. `algorithms.objectives` computes it."""

    config: LossConfig = field(default_factory=LossConfig)
    role: Role = "policy"
    temperature: float = 1.0
    kl_coefficient: float = 0.0
    kl_estimator: KlEstimator = "k3"

    @property
    def needs_trainer_anchor(self) -> bool:
        return self.role == "policy" and self.config.build().needs_trainer_anchor


class Stateful(Protocol):
    """A part of a run whose state is saved in each checkpoint."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, notes: Mapping[str, Any]) -> list[str]:
        """Restores the state from a checkpoint's metadata, and returns messages for the user."""


class ReplicaCheck(Protocol):
    """Keeps the tokens of a faulty replica out of training."""

    async def before_training(self) -> None:
        """Is awaited when a batch is ready, and may find a replica faulty."""

    def distrusts(self, span: Span) -> bool: ...


class Backend(Protocol):
    """The interface to the models being trained, local or remote.

    Folder paths must be absolute and visible to every rank. If a rank dies, the backend goes back to its last
    checkpoint and the call raises `trainer_restarted`.
    """

    async def forward(self, batch: TokenBatch, role: Role = "policy", temperature: float = 1.0) -> Array:
        """Returns each response token's log-prob, or its value for the critic."""

    async def forward_backward(self, batch: TokenBatch, loss: Loss) -> Metrics:
        """Accumulates the gradient of the loss. Sequences that are known to give none are not computed."""

    async def optim_step(self, learning_rate: float, role: Role = "policy", divisor: float = 1.0) -> Metrics:
        """Divides the accumulated gradient, applies it and clears it. If it is not finite, `skipped` is 1."""

    async def discard_gradient(self) -> None:
        """Clears the policy's accumulated gradient without applying it."""

    async def publish(self, global_steps: int | None, interrupt: str, again: bool = False) -> Awaitable[UpdateReport]:
        """Returns once the weights are snapshotted. Await the result to wait until the replicas serve them.

        `again` resends the last snapshot, after an update that failed.
        """

    async def save(self, folder: os.PathLike[str], notes: Mapping[str, Any]) -> Awaitable[None]:
        """Starts a checkpoint and returns once the state is in host memory. Await the result for the disk write."""

    async def load(self, folder: os.PathLike[str]) -> None:
        """Restores weights and optimizer state from a checkpoint."""

    async def save_model(self, folder: os.PathLike[str]) -> None:
        """Saves the policy in `folder`, in the format that transformers' `from_pretrained` loads."""

    async def offload(self) -> None:
        """Moves weights and optimizer state to host memory, until any other method needs them again."""

    async def count_optimizer_steps(self) -> int:
        """Returns how many optimizer steps the policy has taken, including those of a loaded checkpoint."""
