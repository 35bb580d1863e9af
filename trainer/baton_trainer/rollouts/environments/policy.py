"""The handle through which one sample of an environment generates, scores, and calls other models.

Its methods work on any thread's event loop.
"""

import contextlib
import math
import random
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from baton import Generation
from baton.errors import context_full
from baton.model.chat_format import Chat, Tools
from baton.replay import Routes
from baton_trainer.data.formatter import PromptFormatter
from baton_trainer.rollouts.environments.cases import case_of
from baton_trainer.rollouts.environments.conversation import Conversation, TurnRequest, with_plain_prompt
from baton_trainer.rollouts.environments.isolation import LoopBridge
from baton_trainer.rollouts.environments.services import RolloutServices
from baton_trainer.rollouts.rewards.worker import as_score
from baton_trainer.rollouts.sandboxes.base import Sandbox, SandboxEnded
from baton_trainer.shared_ids import PromptStore, as_list
from baton_trainer.types import Score, Segment, Task, Trajectory, stitch_segments

Reward = float | Mapping[str, float]


class Policy:
    """What an environment runs one sample with, whether it is built in or a user's own. It keeps every reply."""

    def __init__(
        self,
        services: RolloutServices,
        bridge: LoopBridge,
        task: Task,
        sampling: Mapping[str, Any],
        min_version: int,
        training: bool,
    ) -> None:
        self.training = training
        self.random = random.Random(sampling.get("seed"))
        self.replies: list[Generation] = []  # These are the sample's replies, in the order in which they finished.
        self._services = services
        self._bridge = bridge
        self._task = task
        self._sampling = sampling
        self._min_version = min_version
        self._session = uuid.uuid4().hex
        self._seeds = random.Random(sampling.get("seed"))
        self._turns: dict[str, Segment] = {}  # Each reply as a sequence of its own, by its request's id.
        self._messages_before: dict[str, Chat] = {}  # What was said between each reply and the one before it.
        self._prompts = PromptStore()
        self._homes: dict[str, int] = {}
        self._tools = task.tools
        # This maps each value that `score` gave in place of a reward to the failure that it stands for.
        self._failed_scores: dict[float | None, Score] = {}

    async def generate(
        self,
        prompt: str | Chat | Sequence[int] | None = None,
        *,
        images: Sequence[bytes] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] | None = None,
    ) -> Generation:
        """Generates a reply to text, messages or token ids; by default, to the task's prompt and images.

        The temperature, `top_p` and `top_k` are the run's, since the trainer must score what was sampled from.
        """
        images = self._images_for(prompt, images)
        prompt_ids = self._task.prompt_ids if prompt is None else self._as_ids(prompt, len(images))
        return with_plain_prompt(await self.take_turn(TurnRequest(prompt_ids, images, max_tokens, stop)))

    async def take_turn(self, turn: TurnRequest) -> Generation:
        """Generates a reply, and returns it as `replies` keeps it."""
        formatter = self._services.formatter
        prompt_ids = turn.prompt_ids
        images = turn.images
        # The task's prompt was already checked against the context length.
        room = formatter.context if prompt_ids is self._task.prompt_ids else formatter.room_after(prompt_ids, images)
        if room < 1:
            self.note_ran_out()
            raise context_full(f"{formatter.context - room} tokens", formatter.context)
        limit = self._sampling["max_tokens"]
        budget = limit if turn.max_tokens is None else turn.max_tokens
        settings = {**self._sampling, "max_tokens": min(budget, limit, room)}
        if turn.stop is not None:
            settings["stop"] = [turn.stop] if isinstance(turn.stop, str) else list(turn.stop)
        if turn.structure is not None:
            settings |= {"structured_outputs": turn.structure, "stop": []}
        if settings.get("seed") is not None:
            settings["seed"] = self._seeds.getrandbits(62)
        # The first turn has no session id, so the balancer sends it to a replica that has its prompt cached.
        session_id = self._session if self.replies else None
        request: dict[str, Any] = {"prompt_ids": prompt_ids, "images": images, "session_id": session_id}
        known_routes: tuple[Routes, ...] = ()
        if self.training:
            request["return_kept_sets"] = True
        if self.training and self._services.routes:
            known_routes = self._services.routes.known_routes(list(self._turns.values()), prompt_ids, images)
            request["routes_from"] = known_routes[-1].end if known_routes else 0
        reply = await self._bridge.call_service(
            self._services.generate(**request, sampling_params=settings, min_version=self._min_version)
        )
        self._min_version = max(self._min_version, *(span.version for span in reply.spans))
        if self.replies:  # A sample of one reply has nothing to share.
            shared_prompt = cast(list[int], self._prompts.keep(reply.prompt_ids))
            reply = replace(reply, prompt_ids=shared_prompt, token_ids=as_list(reply.token_ids))
        self._turns[reply.request_id] = Segment.of(reply, images, known_routes)
        self._messages_before[reply.request_id] = turn.new_messages
        self.replies.append(reply)
        return reply

    def chat(
        self, prompt: str | Chat | None = None, *, tools: Tools = (), images: Sequence[bytes] | None = None
    ) -> Conversation:
        """Starts a conversation, by default from the task's prompt."""
        formatter = self._services.formatter
        images = self._images_for(prompt, images)
        if prompt is None:
            formatter.require_shown(tools)
            tools = tools or self._task.tools
            opening = formatter.encode_task(self._task.prompt, len(images), tools)
        else:
            opening = formatter.encode(prompt, len(images), tools)
        self._tools = tools or self._tools
        return Conversation(self.take_turn, formatter, prompt or self._task.prompt, opening, images, tools)

    @contextlib.asynccontextmanager
    async def sandbox(self, **arguments: Any) -> AsyncIterator[Sandbox]:
        """Opens a new sandbox. If the code inside passes a limit, the sample has run out as it may of time."""
        try:
            async with self._services.sandboxes(**arguments) as sandbox:
                yield sandbox
        except SandboxEnded:
            self.note_ran_out()
            raise

    async def score(self, response: Generation | str) -> dict[str, float] | None:
        """Returns the reward function's scores as a dict with `overall`, or None if it gave no score.

        If the function fails, `overall` follows `reward.on_timeout` or `reward.on_error`; `worst` is -inf.
        """
        score = await self.score_or_failure(response)
        rule = self._services.rewards.config.rule_for(score.timed_out)
        if score.failure and rule != "skip":
            stand_in = -math.inf if rule == "worst" else float(rule)
            self._failed_scores[stand_in] = score
            return {"overall": stand_in}
        return None if score.overall is None else score.others | {"overall": score.overall}

    async def score_or_failure(self, response: Generation | str) -> Score:
        if isinstance(response, str):
            length = len(self._services.formatter.encoder.tokenizer.encode(response, add_special_tokens=False))
            case = case_of(self.formatter, self._task, response, length, None)
        else:
            case = case_of(self.formatter, self._task, response.text, len(response.token_ids), response)
        return await self._bridge.call(self._services.rewards.score_one(case))

    async def ask(self, model: str, item: Any, *, sticky: bool = False) -> Any:
        """Returns a helper model's result for `item`.

        With `sticky`, all of this sample's calls go to the same copy of that model.
        """
        pool = self._services.models.get(model)
        if pool is None:
            raise ValueError(f"there is no model {model!r}; the config has {list(self._services.models)}")

        async def ask() -> Any:
            if sticky and model not in self._homes:
                self._homes[model] = pool.next_sticky_replica()
            return await pool.ask(item, self._homes[model] if sticky else None)

        return await self._bridge.call_service(ask())

    def trajectory(
        self, replies: Sequence[Generation], reward: Reward | None = None, *, text: str | None = None, role: str = ""
    ) -> Trajectory:
        """Returns the replies as a trajectory. Without `reward`, the reward function scores `text` or the last reply.

        Trajectories are compared only with those of the same role.
        """
        # A game may end before the policy has moved, so a validation trajectory may have no replies.
        if not replies and reward is not None and not self.training:
            return Trajectory([], None, as_score(reward), role=role, replies=0)
        if not replies:
            raise ValueError("a trajectory needs at least one reply of the policy")
        if self.training and all(span.constrained for reply in replies for span in reply.spans):
            raise ValueError(
                "every token of the trajectory was sampled under a schema or a forced tool call, and such tokens "
                "are not the policy's own choice, so there is nothing to train on"
            )
        segments = stitch_segments(map(self._segment_of, replies))
        score = None if reward is None else as_score(reward)
        # The failure is passed on, so that it is counted, and a group in which every sample timed out is skipped.
        if score is not None and score.overall in self._failed_scores:
            score = replace(self._failed_scores[score.overall], others=score.others)
        text = replies[-1].text if text is None else text
        formatter = self._services.formatter
        calls = None
        if self._tools:
            calls = sum(
                len(formatter.format.calls_in(formatter.read(reply).to_parse, self._tools)) for reply in replies
            )
        messages = self._episode_messages(replies)
        return Trajectory(segments, replies[-1], score, text, role, len(replies), calls, messages=messages)

    def _episode_messages(self, replies: Sequence[Generation]) -> Chat:
        between = [self._messages_before[reply.request_id] for reply in replies[1:]]
        if not (self._tools or any(message["role"] == "tool" for messages in between for message in messages)):
            return ()
        episode: list[Mapping[str, Any]] = []
        for before, reply in zip([(), *between], replies, strict=True):
            episode += [*before, self.formatter.message_of(reply, self._tools)]
        return episode

    def _segment_of(self, reply: Generation) -> Segment:
        turn = self._turns[reply.request_id]
        return replace(Segment.of(reply, turn.images), routes=turn.routes)

    def _as_ids(self, prompt: Any, images: int) -> list[int]:
        is_ids = not isinstance(prompt, str) and all(isinstance(item, int) for item in prompt)
        return list(prompt) if is_ids else self._services.formatter.encode(prompt, images)

    def _images_for(self, prompt: object, images: Sequence[bytes] | None) -> Sequence[bytes]:
        default = self._task.images if prompt is None else ()
        return default if images is None else images

    @property
    def formatter(self) -> PromptFormatter:
        return self._services.formatter

    def offer(self, tools: Tools) -> None:
        """Declares the tools that the model may call, so that the metrics count its calls of them."""
        self._tools = tools or self._tools

    def note_ran_out(self) -> None:
        """If the sample now fails, it is treated as one that ran out of time."""
        self._bridge.ran_out = True

    @property
    def max_tokens(self) -> int:
        return int(self._sampling["max_tokens"])
