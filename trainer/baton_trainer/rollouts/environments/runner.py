"""Runs an environment's samples, and has them scored. A failed sample does not fail its group."""

import asyncio
import copy
import logging
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from baton import BatonError
from baton.errors import Code, invalid
from baton.runtime import tasks
from baton_trainer.config import EnvironmentConfig, TrainingConfig
from baton_trainer.rollouts.environments.cases import case_of_episode
from baton_trainer.rollouts.environments.isolation import Failure, LoopBridge, TimedOut, isolated
from baton_trainer.rollouts.environments.loading import LoadedEnvironment
from baton_trainer.rollouts.environments.overruns import Overrun
from baton_trainer.rollouts.environments.policy import Policy
from baton_trainer.rollouts.environments.services import RolloutServices
from baton_trainer.rollouts.rewards import failures
from baton_trainer.types import Group, Score, Task, Trajectory

log = logging.getLogger(__name__)

# The environment counts as broken when this many samples in a row fail.
MAX_FAILED_SAMPLES = 100
_FAILURES_SHOWN = 3


class Environment:
    """Runs one dataset's environment function for each sample of a group, and has the results scored."""

    def __init__(
        self, dataset: str, config: EnvironmentConfig, loaded: LoadedEnvironment, services: RolloutServices
    ) -> None:
        self._dataset = dataset
        self._config = config
        self._function = loaded.play
        self._services = services
        self._slots = asyncio.Semaphore(config.concurrency)
        self._successes = self._failures = self._failures_in_a_row = 0

    async def training_group(self, config: TrainingConfig, task: Task, position: int, min_version: int) -> Group:
        base = config.sampling.model_dump(include={"max_tokens", "temperature", "top_p", "stop"})
        base["top_k"] = max(config.sampling.top_k, 0)
        size = config.batch.group_size
        # Only a synchronous run seeds its requests: other runs are not reproducible, and seeds slow vLLM's sampler.
        first_seed = (config.seed * 2**31 + position * size) % 2**62
        settings = [base | {"seed": None if config.max_staleness else first_seed + index} for index in range(size)]
        if config.advantage.part_class.needs_greedy_baseline:
            settings.append(base | {"temperature": 0})
        samples = await self._run_samples(task, settings, min_version, training=True)
        sampled = [trajectory for sample in samples[:size] for trajectory in sample]
        trajectories = [trajectory for sample in samples for trajectory in sample]
        rules = self._services.rewards.config
        greedy = failures.for_training(trajectories, rules)[len(sampled) :]
        greedy = [trajectory for trajectory in greedy if trajectory.reward is not None]
        baselines = {}
        for role in {trajectory.role for trajectory in greedy}:
            rewards = [trajectory.reward or 0 for trajectory in greedy if trajectory.role == role]
            baselines[role] = statistics.fmean(rewards)
        return Group(task, failures.for_training(sampled, rules), baselines, self._dataset)

    async def validation_group(self, task: Task, settings: Sequence[Mapping[str, Any]], min_version: int) -> Group:
        samples = await self._run_samples(task, settings, min_version, training=False)
        trajectories = [trajectory for sample in samples for trajectory in sample]
        return Group(task, failures.for_validation(trajectories), dataset=self._dataset)

    async def _run_samples(
        self, task: Task, settings: Sequence[Mapping[str, Any]], min_version: int, training: bool
    ) -> list[list[Trajectory]]:
        """Runs a sample for each set of sampling parameters, then scores all unscored trajectories together."""
        began = time.time()
        seconds = [0.0] * len(settings)

        async def timed(index: int) -> list[Trajectory] | Overrun:
            outcome = await self._run_sample(task, settings[index], min_version, training)
            seconds[index] = time.time() - began
            return outcome

        outcomes = await tasks.all_of(map(timed, range(len(settings))))
        finished = [outcome for outcome in outcomes if isinstance(outcome, list) and not outcome[0].has_failed]
        samples = [[outcome.settled(finished)] if isinstance(outcome, Overrun) else outcome for outcome in outcomes]
        progress = self._services.rewards.progress
        cases = [
            case_of_episode(self._services.formatter, task, trajectory) | progress
            for sample in samples
            for trajectory in sample
            if trajectory.score is None and trajectory.last_reply
        ]
        scores = iter(await self._services.rewards.score(cases) if cases else ())

        def completed(trajectory: Trajectory, took: float) -> Trajectory:
            if trajectory.score is None:
                trajectory = replace(trajectory, score=next(scores), scored_at=progress)
            return replace(trajectory, began=began, seconds=took)

        timed_samples = zip(samples, seconds, strict=True)
        return [[completed(trajectory, took) for trajectory in sample] for sample, took in timed_samples]

    async def _run_sample(
        self, task: Task, sampling: Mapping[str, Any], min_version: int, training: bool
    ) -> list[Trajectory] | Overrun:
        bridge = LoopBridge()
        policy = Policy(self._services, bridge, task, sampling, min_version, training)

        async def run(own: Task) -> list[Trajectory]:
            return _as_trajectories(await self._function(own, policy), policy)

        # The built-in `single_turn` runs no user code, so it needs no thread of its own.
        if self._config.function == "single_turn":
            try:
                return await run(task)
            except BatonError as error:
                if error.code is not Code.INVALID_REQUEST:
                    raise
                raise invalid(f"the prompt of row {task.row_number} (counted from 0): {error}") from None
        found: list[Trajectory] | Overrun
        try:
            async with self._slots:
                successes = self._successes
                found = await isolated(lambda: run(copy.deepcopy(task)), self._config.timeout)
            self._successes = self._successes + 1
            self._failures_in_a_row = 0
        except Failure as failure:
            found = self._overrun(failure, policy, bridge) or [Trajectory.failed(str(failure))]
            if bridge.fatal is None:
                # Hung samples time out together, so a failure counts as consecutive only if no other sample
                # succeeded while this one ran.
                self._count(failure, in_a_row=successes == self._successes)
        finally:
            bridge.close()
        if bridge.fatal is not None:
            raise bridge.fatal
        return found

    def _overrun(self, failure: Failure, policy: Policy, bridge: LoopBridge) -> Overrun | None:
        """Returns None unless the config gives such a sample a reward, and it has tokens to put that on."""
        ran_out = bridge.ran_out or isinstance(failure, TimedOut)
        rule = self._services.rewards.config.on_timeout if ran_out else self._config.on_error
        if not policy.training or rule == "skip":
            return None
        try:
            so_far = policy.trajectory(list(policy.replies))
        except ValueError:  # It has no token of the policy's own choice.
            return None
        score = Score(None, failure=str(failure), timed_out=True)
        if not ran_out:
            score = Score(-math.inf if rule == "worst" else float(rule), failure=str(failure))
        so_far = replace(so_far, score=score, is_cut_short=True)
        if bridge.ran_out or not ran_out:
            return Overrun(so_far)
        seconds = self._config.timeout
        return Overrun(so_far, bridge.waits.total / seconds, bridge.waits.longest_call / seconds)

    def _count(self, failure: Failure, in_a_row: bool) -> None:
        self._failures += 1
        if in_a_row:
            self._failures_in_a_row += 1
        if self._failures <= _FAILURES_SHOWN:
            log.warning("a sample of environment %s failed:\n%s", self._config.function, failure)
        if self._failures_in_a_row >= MAX_FAILED_SAMPLES:
            error = BatonError(
                f"environment {self._config.function} failed {MAX_FAILED_SAMPLES} times in a row: {failure.last_line}"
            )
            error.add_note(str(failure).rstrip())
            raise error


def _as_trajectories(result: Any, policy: Policy) -> list[Trajectory]:
    """If an environment returns a reward, a text to score or None, all the sample's replies form one trajectory."""
    if isinstance(result, Trajectory):
        return [result]
    if isinstance(result, list | tuple):
        if not result or not all(isinstance(item, Trajectory) for item in result):
            raise ValueError("a list that an environment returns must hold trajectories, and at least one")
        return list(result)
    if isinstance(result, str):
        return [policy.trajectory(policy.replies, text=result)]
    return [policy.trajectory(policy.replies, result)]
