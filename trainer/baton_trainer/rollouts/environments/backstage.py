"""What stands behind every sample's policy: the fleet, the reward function and the other models.

All of it lives on the run's own event loop.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from baton import BatonError, Generation, RolloutClient
from baton.errors import Code
from baton.timeouts import timeouts
from baton_trainer.data.prompting import Prompting, ReplyText
from baton_trainer.rollouts.helper_models.pool import ModelPool
from baton_trainer.rollouts.rewards.conventions import Case
from baton_trainer.rollouts.rewards.pool import RewardPool
from baton_trainer.types import Task


@dataclass(frozen=True)
class Backstage:
    rollouts: RolloutClient
    rewards: RewardPool
    models: Mapping[str, ModelPool]
    prompting: Prompting

    async def generate(self, **request: Any) -> Generation:
        """Outlasts a restart of the whole fleet, which takes longer than a balancer waits."""
        deadline = None
        while True:
            try:
                generation = await self.rollouts.generate(**request)
            except BatonError as error:
                deadline = deadline or time.monotonic() + timeouts().startup
                if error.code not in (Code.NO_REPLICA, Code.OVERLOADED) or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(timeouts().heartbeat_interval)
            else:
                if generation.stop_reason != "aborted":  # Else somebody called /abort; it is no answer.
                    return generation

    def case_of(self, task: Task, text: str, length: int, reply: Generation | None) -> Case:
        """What a reward function gets. `text` is the reply's own, unless an environment has chosen another."""
        prompting = self.prompting
        read = prompting.read(reply) if reply and text == reply.text else ReplyText(text, text, text)
        reasoning, content = prompting.format.split(read.to_parse)
        return {
            "response": read.marked,
            "reasoning": reasoning,
            "content": content,
            "plain_response": text,
            "raw_response": read.raw,
            "response_ids": reply.token_ids
            if reply
            else prompting.encoder.tokenizer.encode(text, add_special_tokens=False),
            "response_length": length,
            "stop_reason": reply.stop_reason if reply else "stop",
            "ground_truth": task.ground_truth,
            "prompt": task.prompt,
            "row": task.row,
        }
