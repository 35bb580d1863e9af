"""The single-turn environment: a task becomes a group of scored trajectories."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from baton import BatonError, Generation, RolloutClient
from baton.errors import Code
from baton.timeouts import timeouts
from baton_trainer.config import TrainingConfig
from baton_trainer.data.tasks import Task
from baton_trainer.rewards.pool import RewardPool
from baton_trainer.rewards.worker import Score


@dataclass(frozen=True)
class Trajectory:
    """The trainer gets `generation.token_ids` as sampled. Its text is for the reward and for people."""

    generation: Generation
    score: Score


@dataclass(frozen=True)
class Group:
    task: Task
    trajectories: list[Trajectory]
    greedy_score: float | None = None  # ReMax's baseline.

    @property
    def scored(self) -> list[Trajectory]:
        return [each for each in self.trajectories if each.score.overall is not None]

    @property
    def versions(self) -> set[int]:
        return {span.version for each in self.trajectories for span in each.generation.spans}


class SingleTurn:
    def __init__(self, rollouts: RolloutClient, rewards: RewardPool) -> None:
        self._rollouts = rollouts
        self._rewards = rewards

    async def training_group(self, config: TrainingConfig, task: Task, position: int, min_version: int) -> Group:
        base, size = config.sampling.model_dump(include={"max_tokens", "temperature", "stop"}), config.batch.group_size
        # Only a synchronous run can repeat, and seeds slow vLLM's sampler.
        first_seed = (config.seed * 2**31 + position * size) % 2**62
        settings = [base | {"seed": None if config.max_staleness else first_seed + index} for index in range(size)]
        if config.advantage.function != "remax":
            return Group(task, await self.play(task, settings, min_version))
        *sampled, greedy = await self.play(task, [*settings, base | {"temperature": 0}], min_version)
        return Group(task, sampled, greedy.score.overall)

    async def play(self, task: Task, settings: Sequence[Mapping[str, Any]], min_version: int) -> list[Trajectory]:
        """One trajectory for each set of sampling parameters."""
        generations = await asyncio.gather(*(self._generate(task, each, min_version) for each in settings))
        cases = [
            {
                "response": each.text,
                "response_length": len(each.token_ids),
                "stop_reason": each.stop_reason,
                "ground_truth": task.ground_truth,
                "prompt": task.prompt,
                "row": task.row,
            }
            for each in generations
        ]
        return [Trajectory(*pair) for pair in zip(generations, await self._rewards.score(cases), strict=True)]

    async def _generate(self, task: Task, settings: Mapping[str, Any], min_version: int) -> Generation:
        """Outlasts a restart of the whole fleet, which takes longer than a balancer waits."""
        deadline = None
        while True:
            try:
                generation = await self._rollouts.generate(
                    prompt_ids=task.prompt_ids, images=task.images, sampling_params=settings, min_version=min_version
                )
            except BatonError as error:
                deadline = deadline or time.monotonic() + timeouts().startup
                if error.code not in (Code.NO_REPLICA, Code.OVERLOADED) or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(timeouts().heartbeat_interval)
            else:
                if generation.stop_reason != "aborted":  # Else somebody called /abort; it is no answer.
                    return generation
