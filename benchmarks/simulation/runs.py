"""One simulated run: the real loop, buffer, method and balancer, on timed replicas and ranks."""

import asyncio
import contextlib
import gc
import io
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from baton.runtime import tasks
from baton.serving import load
from baton_trainer.config import TrainingConfig
from baton_trainer.loop import TrainingLoop
from baton_trainer.rollouts.source import Rollouts
from baton_trainer.run.records import Records
from baton_trainer.timeline import Timeline
from baton_trainer.types import Metrics
from benchmarks.simulation.clock import VirtualLoop, now
from benchmarks.simulation.episodes import ScriptedEnvironment, inputs_of
from benchmarks.simulation.node import GPUS, MODEL, NodeCosts, Split, costs_of
from benchmarks.simulation.ranks import TimedBackend, TimedColocation
from benchmarks.simulation.replicas import TimedFleet
from benchmarks.simulation.workloads import BLOCK, GROUP_SIZE, MAX_RESPONSE_TOKENS, WORKLOADS, Episode

PROMPTS = 64
WARM_UP_STEPS = 4
STEPS = 12


@dataclass(frozen=True)
class Outcome:
    """Means over the measured steps. A share is of all 8 GPUs' time."""

    tokens_a_second: float  # Sampled tokens that were trained on or skipped, for each GPU.
    step_seconds: float
    needed_seconds: float  # What a step's work takes if no GPU waits, every cache is full and nothing is done twice.
    training_share: float
    decode_share: float
    prefill_share: float
    preemptions: float
    handovers: float
    mean_age: float
    max_age: float

    def __str__(self) -> str:
        return (
            f"{self.tokens_a_second:5,.0f} tokens/s/GPU, {self.step_seconds:3.0f} s a step, "
            f"{self.step_seconds / self.needed_seconds:.2f} x its work; train {self.training_share:.0%}, "
            f"decode {self.decode_share:.0%}, prefill {self.prefill_share:.0%}; {self.preemptions:.0f} preemptions, "
            f"{self.handovers:.1f} hand-overs; age {self.mean_age:.1f}, at most {self.max_age:.0f}"
        )


def simulate(workload: str, split: Split, steps: int = STEPS, **settings: Any) -> Outcome:
    """`settings` are top-level keys of a run's config, such as `max_staleness=0` or `batch={"prompts": 32}`."""
    gc.freeze()  # Otherwise much of a run goes to looking for garbage among the libraries' objects.
    with (
        tempfile.TemporaryDirectory(prefix="baton-simulation-") as folder,
        contextlib.redirect_stdout(io.StringIO()),
        # The balancer counts in ids, each of which is a block here.
        mock.patch.object(load, "MAX_EXPECTED_TOKENS", load.MAX_EXPECTED_TOKENS // BLOCK),
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        config = TrainingConfig.model_validate(settings_of_run(Path(folder), settings))
        return runner.run(_run(workload, split, steps, config))


def settings_of_run(run_dir: Path, settings: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        "model": MODEL,
        "run_dir": run_dir,
        "steps": 1000,  # The run is stopped long before, so that no measured step is one that empties the buffer.
        "sampling": {"max_tokens": MAX_RESPONSE_TOKENS // BLOCK},
        "update": {"interrupt": "keep"},  # As in the recipes for long responses.
        "checkpoint": {"every": None, "minutes": None},
        "logging": {"rollouts_gigabytes": 0},
    }
    batch = {"prompts": PROMPTS, "group_size": GROUP_SIZE} | settings.get("batch", {})
    return defaults | settings | {"batch": batch}


async def _run(workload: str, split: Split, steps: int, config: TrainingConfig) -> Outcome:
    traffic = WORKLOADS[workload]
    costs = costs_of(split)
    fleet = TimedFleet(split, costs)
    backend = TimedBackend(config, split, costs, fleet)
    colocation = TimedColocation(fleet) if split.sleepers else None
    rollouts = Rollouts(config, inputs_of(traffic), {"": ScriptedEnvironment(traffic, fleet.balancer.dispatcher)})
    method = config.method_class(config, backend, rollouts.total_steps)
    rows: dict[int, Metrics] = {}
    has_ended = asyncio.Event()
    last_step = WARM_UP_STEPS + steps

    def track(step: int, row: Metrics) -> None:
        rows[step] = row | vars(fleet.counts)
        rows[step] |= {"now": now(), "busy": backend.busy_seconds, "even": backend.even_seconds}
        rows[step]["handovers"] = colocation.handovers if colocation else 0
        if step == last_step:
            has_ended.set()

    loop = TrainingLoop(config, rollouts, method, backend, None, colocation, track, now, Timeline())
    await tasks.race(loop.run(), has_ended.wait())

    def a_step(name: str) -> float:
        return (rows[last_step][name] - rows[WARM_UP_STEPS][name]) / steps

    measured = range(WARM_UP_STEPS + 1, last_step + 1)
    groups = []
    for record in Records(config.run_dir).rows("prompts"):
        if record["step"] in measured:
            groups += [traffic.group(config.seed, prompt["row"]) for prompt in record["trained"]]
    tokens = BLOCK * sum(turn.reply for group in groups for episode in group for turn in episode.turns)
    generating = _least_generation_seconds(groups, traffic.prompt, costs) * split.tensor_parallel / steps
    gpu_seconds = GPUS * a_step("now")
    return Outcome(
        tokens_a_second=tokens / steps / gpu_seconds,
        step_seconds=a_step("now"),
        needed_seconds=(generating + a_step("even") * split.ranks) / GPUS,
        training_share=a_step("busy") * split.ranks / gpu_seconds,
        decode_share=a_step("decode_seconds") * split.tensor_parallel / gpu_seconds,
        prefill_share=a_step("prefill_seconds") * split.tensor_parallel / gpu_seconds,
        preemptions=a_step("preemptions"),
        handovers=a_step("handovers"),
        mean_age=statistics.fmean(rows[step]["staleness/mean"] for step in measured),
        max_age=max(rows[step]["staleness/max"] for step in measured),
    )


def _least_generation_seconds(groups: list[list[Episode]], prompt: int, costs: NodeCosts) -> float:
    """Returns the time of one replica whose cache is always full, and which computes each token once."""
    seconds = len(groups) * costs.serving.prefill_seconds(prompt)
    tokens = 0
    read = 0.0
    held = 0.0  # As `read`, but a group's samples hold one copy of their prompt.
    for episode in (episode for group in groups for episode in group):
        context = prompt
        for turn in episode.turns:
            reply = BLOCK * turn.reply
            tokens += reply
            read += reply * (context + reply / 2)
            held += reply * (context + reply / 2 - prompt + prompt / GROUP_SIZE)
            context += reply
            if turn.tool_output:
                seconds += costs.serving.prefill_seconds(BLOCK * turn.tool_output, context)
                context += BLOCK * turn.tool_output
    decode_steps = max(held / (BLOCK * costs.cache_blocks), tokens / costs.batch_size)
    return seconds + decode_steps * costs.serving.decode_seconds(tokens / decode_steps, read / decode_steps)
