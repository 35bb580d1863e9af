"""The simulated run's data and environment: prompts go through the real balancer, and come back as scored groups."""

import asyncio
from types import SimpleNamespace

from baton import Generation, Span
from baton.runtime import tasks
from baton.serving.dispatcher import Dispatcher
from baton.v1 import rollout_pb2
from baton_trainer.config import TrainingConfig
from baton_trainer.data.contents import Contents
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.types import Group, Score, Segment, Task, Trajectory
from benchmarks.simulation.workloads import BLOCK, GROUP_SIZE, Episode, Traffic

_ROWS = 10_000


class NumberedTasks:
    """A dataset whose prompts each repeat their row's number."""

    def __init__(self, traffic: Traffic) -> None:
        self.contents = Contents()
        self._length = traffic.prompt // BLOCK

    def __len__(self) -> int:
        return _ROWS

    def __getitem__(self, row: int) -> Task:
        return Task(row, {}, "", [row] * self._length, [], None)


def inputs_of(traffic: Traffic) -> Inputs:
    return Inputs(SimpleNamespace(tokenizer=None), {"": NumberedTasks(traffic)}, {}, {}, {})


class ScriptedEnvironment:
    """Plays each sample's episode, with the requests that `Policy` would make. Any number run at once."""

    def __init__(self, traffic: Traffic, dispatcher: Dispatcher) -> None:
        self._traffic = traffic
        self._dispatcher = dispatcher

    async def training_group(self, config: TrainingConfig, task: Task, position: int, min_version: int) -> Group:
        episodes = self._traffic.group(config.seed, task.row_number)
        samples = [
            self._play(config, task, task.row_number * GROUP_SIZE + number, episode, min_version)
            for number, episode in enumerate(episodes)
        ]
        return Group(task, await tasks.all_of(samples))

    async def _play(
        self, config: TrainingConfig, task: Task, sample: int, episode: Episode, min_version: int
    ) -> Trajectory:
        length = 0
        spans = []
        for turn in episode.turns:
            request = rollout_pb2.GenerateRequest(
                prompt_ids=task.prompt_ids + [sample] * length,
                session_id=f"sample-{sample}" if spans else "",
                min_version=min_version,
                sampling_params=rollout_pb2.SamplingParams(
                    max_tokens=config.sampling.max_tokens - length,
                    min_tokens=turn.reply,
                    seed=sample,
                    top_k=len(task.prompt_ids),
                ),
            )
            response = await self._dispatcher.generate(request)
            assert len(response.token_ids) == turn.reply, "a token was lost or repeated"
            for span in response.spans:
                spans.append(Span(length + span.start, length + span.end, span.version, None, span.replica, False))
            min_version = spans[-1].version
            length += turn.reply + turn.tool_output
            if turn.tool_seconds:
                await asyncio.sleep(turn.tool_seconds)
        segment = Segment(task.prompt_ids, [sample] * length, [0.0] * length, spans)
        last_reply = Generation("", [sample] * episode.turns[-1].reply, [], "", "stop", None, None, None, [], [])
        return Trajectory([segment], last_reply, Score(episode.reward), replies=len(episode.turns))
