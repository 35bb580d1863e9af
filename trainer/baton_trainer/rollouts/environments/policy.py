"""The handle through which one sample of an environment generates, scores, and calls other models.

`Policy`'s names without an underscore are public. It may be used from any thread's event loop.
"""

import random
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from baton import Generation
from baton.chat.format import Chat, Tools
from baton.request import StructuredOutputs
from baton_trainer.data.prompting import Prompting
from baton_trainer.rollouts.environments.backstage import Backstage
from baton_trainer.rollouts.environments.conversation import Conversation
from baton_trainer.rollouts.environments.hotline import Hotline
from baton_trainer.rollouts.rewards.worker import as_score
from baton_trainer.types import Segment, Task, Trajectory, stitch_segments

Reward = float | Mapping[str, float]


class Policy:
    def __init__(
        self,
        backstage: Backstage,
        hotline: Hotline,
        task: Task,
        sampling: Mapping[str, Any],
        min_version: int,
        training: bool,
    ) -> None:
        self.training = training  # Else it is a validation.
        self.random = random.Random(sampling.get("seed"))
        self.replies: list[Generation] = []  # Every one so far, as they ended.
        self._backstage = backstage
        self._hotline = hotline
        self._task = task
        self._sampling = sampling
        self._min_version = min_version
        self._session = uuid.uuid4().hex
        self._seeds = random.Random(sampling.get("seed"))
        self._images: dict[str, Sequence[bytes]] = {}
        self._homes: dict[str, int] = {}
        self._offered = task.tools

    async def generate(
        self,
        prompt: str | Chat | Sequence[int] | None = None,
        *,
        images: Sequence[bytes] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] | None = None,
    ) -> Generation:
        """One reply to text, messages or token ids; by default, to the task's prompt and images.

        The temperature is the run's, since the trainer must score the very distribution that was sampled.
        """
        return await self._generate(prompt, images, max_tokens, stop, structure=None)

    async def _generate(
        self,
        prompt: str | Chat | Sequence[int] | None,
        images: Sequence[bytes] | None,
        max_tokens: int | None,
        stop: Sequence[str] | None,
        structure: StructuredOutputs | None,
    ) -> Generation:
        prompting, images = self._backstage.prompting, self._images_for(prompt, images)
        prompt_ids = self._task.prompt_ids if prompt is None else self._as_ids(prompt, len(images))
        room = prompting.context if prompt is None else prompting.room_after(prompt_ids, images)  # The task's fits.
        if room < 1:
            raise ValueError(f"prompt: it leaves no room in the maximum context length of {prompting.context}")
        limit = self._sampling["max_tokens"]
        settings = {**self._sampling, "max_tokens": min(limit if max_tokens is None else max_tokens, limit, room)}
        if stop is not None:
            settings["stop"] = [stop] if isinstance(stop, str) else list(stop)
        if structure is not None:
            settings |= {"structured_outputs": structure, "stop": []}
        if settings.get("seed") is not None:
            settings["seed"] = self._seeds.getrandbits(62)
        # The first reply has no session, so that it is routed by the prompt that its group shares.
        request = {"prompt_ids": prompt_ids, "images": images, "session_id": self._session if self.replies else None}
        reply = await self._hotline.call(
            self._backstage.generate(**request, sampling_params=settings, min_version=self._min_version)
        )
        self._min_version = max(self._min_version, *(span.version for span in reply.spans))
        self._images[reply.request_id] = images
        self.replies.append(reply)
        return reply

    def chat(
        self, prompt: str | Chat | None = None, *, tools: Tools = (), images: Sequence[bytes] | None = None
    ) -> Conversation:
        """A conversation that keeps exact token ids from turn to turn. By default it opens with the task's prompt."""
        prompting, images = self._backstage.prompting, self._images_for(prompt, images)
        if prompt is None:
            prompting.require_shown(tools)
            tools = tools or self._task.tools
            opening = prompting.encode_task(self._task.prompt, len(images), tools)
        else:
            opening = prompting.encode(prompt, len(images), tools)
        self._offered = tools or self._offered
        return Conversation(
            lambda ids, **options: self.generate(ids, images=images, **options), prompting, opening, images
        )

    async def score(self, response: Generation | str) -> dict[str, float] | None:
        """The reward function's verdict on a reply or on text: a dict with `overall`, or None if it gave none."""
        if isinstance(response, str):
            length = len(self._backstage.prompting.encoder.tokenizer.encode(response, add_special_tokens=False))
            case = self._backstage.case_of(self._task, response, length, None)
        else:
            case = self._backstage.case_of(self._task, response.text, len(response.token_ids), response)
        score = await self._hotline.call(self._backstage.rewards.score_one(case))
        return None if score.overall is None else score.others | {"overall": score.overall}

    async def ask(self, model: str, item: Any, *, sticky: bool = False) -> Any:
        """What one of the config's `models` makes of an item. This sample's sticky calls all go to one replica."""
        if (pool := self._backstage.models.get(model)) is None:
            raise ValueError(f"there is no model {model!r}; the config has {list(self._backstage.models)}")

        async def ask() -> Any:
            if sticky and model not in self._homes:
                self._homes[model] = pool.next_home()
            return await pool.ask(item, self._homes[model] if sticky else None)

        return await self._hotline.call(ask())

    def trajectory(
        self, replies: Sequence[Generation], reward: Reward | None = None, *, text: str | None = None, role: str = ""
    ) -> Trajectory:
        """Replies to train on, with one reward. Without it, the reward function scores `text`, or the last reply.

        Trajectories are compared only with those of the same role.
        """
        if not replies and reward is not None and not self.training:  # A game may end before the policy's turn.
            return Trajectory([], None, as_score(reward), role=role, replies=0)
        if not replies:
            raise ValueError("a trajectory needs at least one reply of the policy")
        if self.training and all(span.constrained for reply in replies for span in reply.spans):
            raise ValueError(
                "every token of the trajectory was sampled under a schema or a forced tool call, and such tokens "
                "are not the policy's own choice, so there is nothing to train on"
            )
        segments = stitch_segments(Segment.of(each, self._images[each.request_id]) for each in replies)
        score = None if reward is None else as_score(reward)
        text, prompting, calls = replies[-1].text if text is None else text, self._backstage.prompting, None
        if self._offered:
            calls = sum(
                len(prompting.format.calls_in(prompting.read(each).to_parse, self._offered)) for each in replies
            )
        return Trajectory(segments, replies[-1], score, text, role, len(replies), calls)

    def _as_ids(self, prompt: Any, images: int) -> list[int]:
        is_ids = not isinstance(prompt, str) and all(isinstance(each, int) for each in prompt)
        return list(prompt) if is_ids else self._backstage.prompting.encode(prompt, images)

    def _images_for(self, prompt: object, images: Sequence[bytes] | None) -> Sequence[bytes]:
        return images if images is not None else self._task.images if prompt is None else ()


class BuiltInPolicy(Policy):
    """What Baton's own environments get. What it adds is not public."""

    @property
    def prompting(self) -> Prompting:
        return self._backstage.prompting

    generate_structured = Policy._generate

    def offer(self, tools: Tools) -> None:
        """Its replies' calls of these tools are counted, as those of a `chat` with tools are."""
        self._offered = tools or self._offered

    @property
    def max_tokens(self) -> int:
        return int(self._sampling["max_tokens"])
