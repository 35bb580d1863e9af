"""Monte Carlo tree search over the steps of a response. Each sample grows a tree of its own.

An iteration selects a node by UCT, has the policy complete the response from there, adds the new steps to the
tree, scores the whole response with the reward function, and backs the score up. So it costs one policy call.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from baton import Generation
from baton.runtime.user_code import load_function
from baton_trainer.config import Arguments
from baton_trainer.rollouts.environments.policy import Policy, Reward
from baton_trainer.types import Score, Task, Trajectory


class _Settings(Arguments):
    """The arguments of the `tree_search` environment."""

    iterations: PositiveInt = 16
    # The search cuts a response into steps, at each token that contains `separator` or after `step_tokens` tokens.
    separator: str = "\n"
    step_tokens: PositiveInt = 64
    exploration: NonNegativeFloat = 0.25
    # A node is expanded at most `widening * sqrt(visits)` times.
    widening: NonNegativeFloat = 1
    # This `file.py:function` is called after each iteration with the task and the complete responses so far.
    should_stop: str | None = None


@dataclass(eq=False)
class Node:
    """One step of a response in the tree, with the rewards found below it. The root has no step."""

    step: Generation | None = None
    parent: "Node | None" = None
    children: dict[tuple[int, ...], "Node"] = field(default_factory=dict)
    ends_response: bool = False
    visits: int = 0
    expansions: int = 0
    total: float = 0

    def lineage(self) -> list["Node"]:
        nodes = [self]
        while nodes[-1].parent is not None:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]


@dataclass(frozen=True)
class Path:
    """A complete response. A user's `should_stop` function may read `text`, `reward` and `rewards`."""

    text: str
    reward: float
    rewards: Reward
    steps: list[Generation]
    whole: Generation


@dataclass(frozen=True)
class Unscored:
    """A complete response without a finite reward. The search avoids it, and its group decides on its reward."""

    text: str
    score: Score
    steps: list[Generation]
    whole: Generation


class TreeSearch:
    """The environment in which each sample searches a tree of responses."""

    needs_reward = True

    def __init__(self, **arguments: Any) -> None:
        self._settings = settings = _Settings.of(arguments)
        self._should_stop: Callable[..., Any] = (
            load_function(settings.should_stop) if settings.should_stop else lambda *_: False
        )

    async def __call__(self, task: Task, policy: Policy) -> list[Trajectory]:
        root = Node()
        paths = dict[Node, Path]()
        unscored: dict[Node, Unscored] = {}
        for _ in range(self._settings.iterations):
            rewards = [path.reward for path in paths.values()]
            leaf = await self._expand(self._select(root, max(rewards) - min(rewards) if rewards else 0), task, policy)
            if leaf not in paths and leaf not in unscored:
                found = await _scored(leaf, policy)
                if isinstance(found, Path):
                    paths[leaf] = found
                else:
                    unscored[leaf] = found
            for node in leaf.lineage():
                node.visits += 1
                node.total += paths[leaf].reward if leaf in paths else min(rewards, default=0)
            if self._should_stop(task, list(paths.values())):
                break
        failed = []
        for path in unscored.values():
            if policy.training and (path.score.failure or path.score.overall is not None):
                trajectory = policy.trajectory(path.steps, text=path.text)
                failed.append(replace(trajectory, score=path.score, last_reply=path.whole))
        if not paths and not failed:
            raise ValueError("the reward function scored none of the tree's paths")
        kept = paths.values() if policy.training else [max(paths.values(), key=lambda path: path.reward)]
        scored = [
            replace(policy.trajectory(path.steps, path.rewards, text=path.text), last_reply=path.whole) for path in kept
        ]
        return scored + failed

    def _select(self, node: Node, reward_range: float) -> Node:
        """Returns the node to expand, descending by UCT (upper confidence bounds for trees).

        The descent stops at a node that has few expansions for its number of visits (progressive widening).
        """
        while node.expansions + 1 > self._settings.widening * math.sqrt(node.visits):
            open_children = [child for child in node.children.values() if not child.ends_response]
            if not open_children:
                break
            bonus = self._settings.exploration * (reward_range or 1) * math.sqrt(math.log(node.visits))
            node = max(open_children, key=lambda child: child.total / child.visits + bonus / math.sqrt(child.visits))
        return node

    async def _expand(self, node: Node, task: Task, policy: Policy) -> Node:
        """Samples the rest of a response from `node`, adds its steps to the tree, and returns its last step's node."""
        node.expansions += 1
        so_far = [token for ancestor in node.lineage() if ancestor.step for token in ancestor.step.token_ids]
        budget = policy.max_tokens - len(so_far)
        reply = await policy.generate(task.prompt_ids + so_far, images=task.images, max_tokens=budget)
        for step in self._steps_of(reply, policy):
            node = node.children.setdefault(tuple(step.token_ids), Node(step, node))
        node.ends_response = True
        return node

    def _steps_of(self, reply: Generation, policy: Policy) -> Iterator[Generation]:
        edges = [0]
        decode = policy.formatter.decode
        for end, token in enumerate(reply.token_ids[:-1], 1):
            separates = self._settings.separator and self._settings.separator in decode([token])
            if separates or end - edges[-1] >= self._settings.step_tokens:
                edges.append(end)
        return (_part(reply, *ends) for ends in itertools.pairwise([*edges, len(reply.token_ids)]))


def _part(reply: Generation, start: int, end: int) -> Generation:
    """Returns tokens `start:end` as a reply whose prompt is everything before them."""
    spans = [
        replace(span, start=max(span.start, start) - start, end=min(span.end, end) - start)
        for span in reply.spans
        if span.start < end and start < span.end
    ]
    return replace(
        reply,
        prompt_ids=reply.prompt_ids + reply.token_ids[:start],
        token_ids=reply.token_ids[start:end],
        log_probs=reply.log_probs[start:end],
        spans=spans,
    )


async def _scored(leaf: Node, policy: Policy) -> Path | Unscored:
    steps = [node.step for node in leaf.lineage() if node.step]
    token_ids = [token for step in steps for token in step.token_ids]
    text = policy.formatter.decode(token_ids)
    whole = replace(steps[-1], prompt_ids=steps[0].prompt_ids, token_ids=token_ids, text=text)
    score = await policy.score_or_failure(whole)
    if score.overall is None or score.overall == -math.inf:
        return Unscored(text, score, steps, whole)
    return Path(text, score.overall, score.others | {"overall": score.overall}, steps, whole)
