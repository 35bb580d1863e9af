"""Checks a run's config, and runs its loop on the services that it is given. The loop itself is in `loop.py`."""

import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from baton import BatonError, RolloutClient
from baton.clients.coordinator import ReplicaControl
from baton.errors import Code
from baton.model import pretrained
from baton.runtime import tasks
from baton_trainer.backend.lora import targets_for
from baton_trainer.backend.probe import require_packing
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.starting_adapter import require_continuable
from baton_trainer.config import TrainingConfig
from baton_trainer.loop import TrainingLoop
from baton_trainer.rollouts.helper_models.pool import ModelPool
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.rollouts.source import DemonstrationSource, Rollouts
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.identity import RunIdentity, as_given
from baton_trainer.run.mirror import Mirror
from baton_trainer.run.records import Records
from baton_trainer.run.trackers import require_installed, tracking
from baton_trainer.run.updates import Clock, Colocation
from baton_trainer.timeline import Timeline
from baton_trainer.types import Backend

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


async def train(
    config: TrainingConfig,
    inputs: Inputs,
    launch: contextlib.AbstractAsyncContextManager[Fleet],
    clock: Clock = time.monotonic,
    places: Mapping[str, str] | None = None,
) -> None:
    """Starts the run's services and the training loop, which resumes from the last checkpoint if a rank dies.

    `places` names the GPUs of the trainer and of each replica.
    """
    restarts = Counter[int]()  # This counts the restarts from each checkpoint, keyed by the checkpoint's step.
    timeline = Timeline()
    await tasks.in_daemon_thread(lambda: _identify(config, places or {}))
    with tracking(config) as track:
        async with launch as fleet:
            assert fleet.backend is not None
            environments = fleet.client and inputs.environments(config, fleet.client, fleet.helper_models, timeline)
            while True:
                source = Rollouts(config, inputs, environments) if environments else DemonstrationSource(config, inputs)
                method = config.method_class(config, fleet.backend, source.total_steps, **config.method_arguments)
                loop = TrainingLoop(
                    config, source, method, fleet.backend, fleet.control, fleet.colocation, track, clock, timeline
                )
                try:
                    await fleet.watching(loop.run())
                    return
                except BatonError as error:
                    if error.code is not Code.TRAINER_RESTARTED or restarts[loop.saver.saved_step] == MAX_RESTARTS:
                        raise
                    restarts[loop.saver.saved_step] += 1
                    loop.display.say(str(error))


def _identify(config: TrainingConfig, places: Mapping[str, str]) -> None:
    """Notes the run's config in its folder, and in its mirror, which shows at once whether that can be written to."""
    earlier = RunIdentity.read(config.run_dir) or RunIdentity()
    given = as_given(config)
    replace(earlier, config=config.model_dump(mode="json"), given=given, places=dict(places)).write(config.run_dir)
    if config.checkpoint.mirror:
        Mirror(config.checkpoint.mirror).claim(config.run_dir)


def check(config: TrainingConfig, spec: BackendSpec) -> None:
    """Raises ValueError for a config mistake that would otherwise show only after the models have loaded."""
    require_installed(config.logging)
    config.load_parts()
    for role in spec.roles:
        model = pretrained.load_config(spec.source_of(role))
        pretrained.require_trainable(spec.source_of(role), model)
        ranks = spec.roles[role].ranks if role != "policy" else None
        # The policy's ranks may be yet to be chosen, and will be a multiple of `context_parallel`.
        if spec.trainer.ranks and spec.trainer.mesh_sizes(ranks or spec.trainer.ranks_multiple)[1] > 1:
            require_packing(model)
    require_continuable(spec.source_of("policy"), spec.trainer.lora)
    targets_for(spec.source_of("policy"), spec.trainer.lora)  # It refuses a layer that the model lacks.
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
