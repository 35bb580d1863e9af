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
from baton.tool_calls import Parser
from baton_trainer.data.prompting import Prompting
from baton_trainer.rollouts.helper_models.pool import ModelPool
from baton_trainer.rollouts.rewards.pool import RewardPool
from baton_trainer.rollouts.rewards.worker import Case
from baton_trainer.types import Task


@dataclass(frozen=True)
class Backstage:
    rollouts: RolloutClient
    rewards: RewardPool
    models: Mapping[str, ModelPool]
    prompting: Prompting
    tool_parser: Parser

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


def case_of(task: Task, text: str, length: int, stop_reason: str) -> Case:
    """What a reward function gets."""
    return {
        "response": text,
        "response_length": length,
        "stop_reason": stop_reason,
        "ground_truth": task.ground_truth,
        "prompt": task.prompt,
        "row": task.row,
    }
