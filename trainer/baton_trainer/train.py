"""The training loop, and the function that builds its parts.

Rollouts are generated continuously. Each step trains on a batch of them, and sends the new weights to the replicas.
"""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from baton import BatonError, RolloutClient
from baton.clients.coordinator import ReplicaControl
from baton.errors import Code
from baton.model import pretrained
from baton.runtime import tasks
from baton_trainer.algorithms.distillation import Distillation
from baton_trainer.algorithms.method import Method
from baton_trainer.algorithms.policy_gradient import PolicyGradient, check_functions
from baton_trainer.algorithms.supervised import Supervised
from baton_trainer.backend.probe import require_packing
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.starting_adapter import require_continuable
from baton_trainer.config import TrainingConfig
from baton_trainer.rollouts.helper_models.pool import ModelPool
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.rollouts.source import DemonstrationSource, Rollouts, Source
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.comparison import ReplicaComparison
from baton_trainer.run.progress import Run, Validator
from baton_trainer.run.records import Records
from baton_trainer.run.trackers import require_installed, tracking
from baton_trainer.run.updates import Clock, Colocation
from baton_trainer.types import Backend, StepGroups

METHODS: dict[str, type[Method]] = {"rl": PolicyGradient, "sft": Supervised, "distill": Distillation}
MAX_RESTARTS = 3  # The backend may die this many times between two checkpoints.

# A coroutine function that runs until some service has failed for good, and then raises.
Watch = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Fleet:
    """The services that a training run uses: rollout replicas, the training backend and helper models."""

    client: RolloutClient | None  # The client is None in supervised fine-tuning, which needs no replicas.
    backend: Backend | None
    helper_models: Mapping[str, ModelPool]
    watches: Sequence[Watch] = ()
    colocation: Colocation | None = None
    control: ReplicaControl | None = None

    async def watching(self, work: Awaitable[None]) -> None:
        await tasks.race(work, *(watch() for watch in self.watches))


async def loop(rollouts: Source, method: Method, backend: Backend, run: Run, comparison: ReplicaComparison) -> None:
    async def learn(groups: StepGroups) -> None:
        step = await method.prepare(run.step + 1, groups)
        async for part in method.mini_batches(step):
            await method.observe(step, part, await backend.forward_backward(part.batch, part.loss))
            await method.observe(step, part, await backend.optim_step(part.learning_rate, part.loss.role))
        metrics = method.finish(step) | comparison.take_metrics()
        committed = await run.publish_step(metrics, rollouts.consume(groups, step.advantages))
        rollouts.advance(committed, run.step)  # The weight update finishes in the background during the next step.
        if metrics["optimizer/steps"]:
            await comparison.follow_update(committed)

    async def wake_replicas() -> None:
        await run.wake_replicas()
        if run.is_colocated:  # They load their weights as they wake.
            comparison.ask()

    validation = Validator(rollouts.validate, method.held_out_loss)
    async with (
        contextlib.aclosing(rollouts),
        run.resumed([rollouts, method, comparison], rollouts.total_steps),
        comparison.watching(),
    ):
        method.total_steps = rollouts.total_steps  # A resume may have changed how many steps the data lasts.
        run.display.set_total(rollouts.total_steps)
        committed = await run.publish_first()
        await comparison.compare_first()
        await run.between_steps(validation)
        rollouts.advance(committed, run.step)
        async for groups in rollouts.batches(before_waiting=wake_replicas, check=comparison):
            await run.take_step(functools.partial(learn, groups))
            await run.between_steps(validation)
        await run.finish(validation, rollouts.dropped_at_end)


async def train(
    config: TrainingConfig,
    inputs: Inputs,
    launch: contextlib.AbstractAsyncContextManager[Fleet],
    clock: Clock = time.monotonic,
) -> None:
    """Starts the run's services and the training loop, which resumes from the last checkpoint if a rank dies."""
    restarts = Counter[int | None]()  # This counts the restarts from each checkpoint, keyed by the checkpoint's step.
    run: Run

    async def from_last_checkpoint() -> None:
        nonlocal run
        assert fleet.backend is not None
        rollouts = Rollouts(config, inputs, environments) if environments else DemonstrationSource(config, inputs)
        run = Run(config, fleet.backend, track, clock, fleet.colocation)
        method = METHODS[config.method](config, fleet.backend, rollouts.total_steps)
        comparison = ReplicaComparison(config, fleet.backend, fleet.control, inputs.encoder.tokenizer, run)
        await fleet.watching(loop(rollouts, method, fleet.backend, run, comparison))

    def should_restart(error: BatonError) -> bool:
        if error.code is not Code.TRAINER_RESTARTED or restarts[run.saved_step] == MAX_RESTARTS:
            return False
        restarts[run.saved_step] += 1
        run.display.say(str(error))
        return True

    with tracking(config) as track:
        async with launch as fleet:
            environments = fleet.client and inputs.environments(config, fleet.client, fleet.helper_models)
            await tasks.retried(from_last_checkpoint, when=should_restart, pause=0)


def check(config: TrainingConfig, spec: BackendSpec) -> None:
    """Raises ValueError for a config mistake that would otherwise show only after the models have loaded."""
    require_installed(config.logging)
    check_functions(config)
    for role in spec.roles:
        model = pretrained.load_config(spec.source_of(role))
        pretrained.require_trainable(spec.source_of(role), model)
        if spec.trainer.ranks and spec.trainer.mesh_sizes(spec.ranks_of(role))[1] > 1:
            require_packing(model)
    require_continuable(spec.source_of("policy"), spec.trainer.lora)
    if "critic" in spec.roles and config.trainer.critic.model:
        pretrained.require_same_tokens(spec.source_of("policy"), spec.source_of("critic"), "trainer.critic.model")
    if spec.teacher:
        pretrained.require_same_tokens(spec.source_of("policy"), spec.source_of("teacher"), "distill.teacher")
        pretrained.require_same_turn_end(spec.source_of("policy"), spec.source_of("teacher"), "distill.teacher")
    checkpoint, _ = RunCheckpoints(config.run_dir).latest_intact()
    Records(config.run_dir).require_own(resuming=checkpoint is not None)
    if checkpoint is not None:
        checkpoint.require_compatible(spec)
    # A new run would overwrite `run_dir/model`, which may be the very model that it starts from.
    elif (config.run_dir / "model").exists():
        raise ValueError(f"run_dir: {config.run_dir} has a model and no checkpoint; a new run would replace it")
