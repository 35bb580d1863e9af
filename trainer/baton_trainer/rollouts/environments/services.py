"""What stands behind every sample's policy: the fleet, the reward function and the other models.

All of it lives on the run's own event loop.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton import Generation, RolloutClient
from baton.errors import Code
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton_trainer.data.formatter import PromptFormatter, ReplyText
from baton_trainer.rollouts.helper_models.pool import ModelPool
from baton_trainer.rollouts.rewards.conventions import Case
from baton_trainer.rollouts.rewards.pool import RewardPool
from baton_trainer.types import Task

_WORTH_WAITING_FOR = (Code.NO_REPLICA, Code.OVERLOADED)


@dataclass(frozen=True)
class RolloutServices:
    rollouts: RolloutClient
    rewards: RewardPool
    models: Mapping[str, ModelPool]
    formatter: PromptFormatter

    async def generate(self, **request: Any) -> Generation:
        """Outlasts a restart of the whole fleet, which takes longer than a balancer waits."""
        attempt = functools.partial(self.rollouts.generate, **request)
        while True:
            reply = await tasks.retried(
                attempt, timeouts().startup, when=lambda error: error.code in _WORTH_WAITING_FOR
            )
            if reply.stop_reason != "aborted":  # A reply that somebody cut off with `/abort` is no sample.
                return reply

    def case_of(self, task: Task, text: str, length: int, reply: Generation | None) -> Case:
        """What a reward function gets. `text` is the reply's own, unless an environment has chosen another."""
        formatter = self.formatter
        read = formatter.read(reply) if reply and text == reply.text else ReplyText(text, text, text)
        reasoning, content = formatter.format.split(read.to_parse)
        return {
            "response": read.marked,
            "reasoning": reasoning,
            "content": content,
            "plain_response": text,
            "raw_response": read.raw,
            "response_ids": reply.token_ids
            if reply
            else formatter.encoder.tokenizer.encode(text, add_special_tokens=False),
            "response_length": length,
            "stop_reason": reply.stop_reason if reply else "stop",
            "ground_truth": task.ground_truth,
            "prompt": task.prompt,
            "row": task.row,
        }
