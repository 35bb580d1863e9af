"""What `baton train`, `eval`, `up` and `trainer` do, once their config is read."""

import contextlib
import dataclasses
import fcntl
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from baton import models, tasks
from baton.tool_calls import PARSERS
from baton_launcher import run_addresses
from baton_launcher.attach import Attached, attach
from baton_launcher.config import RunConfig
from baton_launcher.plan import describe_plan
from baton_launcher.stack import stack
from baton_rollout.engines import choose_engine
from baton_trainer import loop
from baton_trainer.checkpoints import RunCheckpoints
from baton_trainer.display import Display
from baton_trainer.environments.backstage import Backstage
from baton_trainer.environments.runner import Environment
from baton_trainer.inputs import Inputs
from baton_trainer.rewards.pool import RewardPool
from baton_trainer.trackers import tracking
from baton_trainer.validation import validate


async def train(config: RunConfig, dry_run: bool) -> None:
    display = Display()
    if config.trainer.ranks == 0 and config.coordinator is None:
        raise ValueError("trainer.ranks: training needs at least 1")
    inputs = await tasks.in_daemon_thread(lambda: Inputs.read(config, config.rollout.max_model_len, training=True))
    if checkpoint := RunCheckpoints(config.run_dir).last():
        checkpoint.require_fit(config.service_spec())
    elif (config.run_dir / "model").exists():  # Perhaps the very model that this run starts from.
        raise ValueError(f"run_dir: {config.run_dir} has a model and no checkpoint; a new run would replace it")
    async with _reward_pools(config) as rewards:
        for line in describe_plan(config, inputs, estimates=dry_run):
            display.say(line)
        if dry_run:
            return
        with _owning(config.run_dir), tracking(config) as track:
            async with attach(config, trainer=True) as fleet:
                environments, trainer = _environments(config, inputs, fleet, rewards), fleet.trainer
                assert trainer is not None
                await fleet.watching(
                    loop.train(lambda: loop.Run(config, inputs, environments, trainer, display, track))
                )
    display.say(f"the trained model is in {config.run_dir / 'model'}")


async def evaluate(config: RunConfig) -> None:
    inputs = await tasks.in_daemon_thread(lambda: Inputs.read(config, config.rollout.max_model_len, training=False))
    config = config.model_copy(update={"run_dir": config.run_dir / "eval"})  # A run may be using the folder itself.

    async def score() -> None:
        result = await validate(config, inputs.held_out, _environments(config, inputs, fleet, rewards), min_version=0)
        Display().validation(f"held-out, version {result.version}", result)

    async with _reward_pools(config) as rewards, attach(config, trainer=False) as fleet:
        await fleet.watching(score())


async def serve(config: RunConfig, advertise: str | None = None) -> None:
    """All services, or with `config.coordinator` only a trainer, until cancelled."""
    await tasks.in_daemon_thread(lambda: models.model_class(models.load_config(config.model)))
    async with stack(config) as services:
        if config.coordinator is not None:
            addresses = await services.start(trainer=True, advertise=advertise)
            print(f"baton trainer listening: grpc={addresses.trainer} http={addresses.trainer_http}", flush=True)
            await services.watch()
        print(f"engine: {choose_engine(config.rollout)}", flush=True)
        with _owning(config.run_dir):
            addresses = await services.start(trainer=config.trainer.ranks > 0)
            with run_addresses.published(addresses, config.run_dir):
                for name, address in dataclasses.asdict(addresses).items():
                    print(f"{name}: {address or 'none'}", flush=True)
                print(f"ready; addresses and logs are in {config.run_dir}", flush=True)
                await services.watch()


@contextlib.asynccontextmanager
async def _reward_pools(config: RunConfig) -> AsyncIterator[dict[str, RewardPool]]:
    async with contextlib.AsyncExitStack() as exits:
        pools = {}
        for name, dataset in config.sources.items():
            needed = dataset.environment.always_uses_reward or dataset.reward.function != "math"
            pools[name] = await exits.enter_async_context(RewardPool.running(dataset.reward, needed))
        yield pools


def _environments(
    config: RunConfig, inputs: Inputs, fleet: Attached, rewards: dict[str, RewardPool]
) -> dict[str, Environment]:
    def backstage(name: str) -> Backstage:
        return Backstage(
            fleet.rollouts, rewards[name], fleet.models, inputs.promptings[name], PARSERS[config.tool_parser]
        )

    return {
        name: Environment(name, each.environment, inputs.plays[name], backstage(name))
        for name, each in config.sources.items()
    }


@contextlib.contextmanager
def _owning(run_dir: Path) -> Iterator[None]:
    """The lock goes with the process, however it ends."""
    run_dir.mkdir(parents=True, exist_ok=True)
    with (run_dir / run_addresses.LOCK_NAME).open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"run_dir: another run is using {run_dir}") from None
        (run_dir / run_addresses.FILE_NAME).unlink(missing_ok=True)  # A killed run's.
        yield
