"""The clients that an environment's samples use: for generation, rewards, and other models such as a judge."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton import Generation, RolloutClient
from baton.errors import Code
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_trainer.data.formatter import PromptFormatter, ReplyText
from baton_trainer.rollouts.environments.route_requests import RouteRequests
from baton_trainer.rollouts.helper_models.pool import ModelPool
from baton_trainer.rollouts.rewards.conventions import Case
from baton_trainer.rollouts.rewards.pool import RewardPool
from baton_trainer.types import Task

_RETRIED_CODES = (Code.NO_REPLICA, Code.OVERLOADED)


@dataclass(frozen=True)
class RolloutServices:
    """What one dataset's samples share: the fleet, the rewards, the helper models and the formatter."""

    rollouts: RolloutClient
    rewards: RewardPool
    models: Mapping[str, ModelPool]
    formatter: PromptFormatter
    routes: RouteRequests | None = None  # None unless the run replays routes.

    async def generate(self, **request: Any) -> Generation:
        """Retries for long enough to outlast a restart of the whole fleet, since the balancer gives up sooner."""
        attempt = functools.partial(self.rollouts.generate, **request)
        while True:
            reply = await tasks.retried(attempt, timeouts().startup, when=lambda error: error.code in _RETRIED_CODES)
            if reply.stop_reason == "aborted":  # A reply that `/abort` cut off is generated again.
                continue
            if self.routes and "routes_from" in request:
                self.routes.check(reply)
            return reply

    def case_of(self, task: Task, text: str, length: int, reply: Generation | None) -> Case:
        """Returns a reward function's input. `text` is what to score: the reply, or a text from the environment."""
        formatter = self.formatter
        read = formatter.read(reply) if reply and text == reply.text else ReplyText(text, text, text)
        reasoning, content = formatter.format.split(read.to_parse)
        ids = reply.token_ids if reply else formatter.encoder.tokenizer.encode(text, add_special_tokens=False)
        return {
            "response": read.marked,
            "reasoning": reasoning,
            "content": content,
            "plain_response": text,
            "raw_response": read.raw,
            "response_ids": ids,
            "response_length": length,
            "stop_reason": reply.stop_reason if reply else "stop",
            "ground_truth": task.ground_truth,
            "prompt": task.prompt,
            "row": task.row,
        }
