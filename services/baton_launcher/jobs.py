"""What `baton train`, `eval`, `up` and `trainer` do, once their config is read."""

import asyncio
import contextlib
import dataclasses
import fcntl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path

from baton import RolloutClient, TrainerClient, models, tasks
from baton.clients.coordinator import fleet_status
from baton.errors import BatonError
from baton.timeouts import timeouts
from baton_launcher import run_addresses
from baton_launcher.claim import claim
from baton_launcher.config import RunConfig
from baton_launcher.plan import describe_plan
from baton_launcher.stack import stack
from baton_rollout.engines import choose_engine
from baton_trainer import loop
from baton_trainer.checkpoints import RunCheckpoints
from baton_trainer.display import Display
from baton_trainer.environment import SingleTurn
from baton_trainer.inputs import Inputs
from baton_trainer.rewards.pool import RewardPool
from baton_trainer.trackers import tracking
from baton_trainer.validation import validate


async def train(config: RunConfig, dry_run: bool) -> None:
    display = Display()
    if config.trainer.ranks == 0 and config.coordinator is None:
        raise ValueError("trainer.ranks: training needs at least 1")
    inputs = await tasks.in_daemon_thread(lambda: Inputs.read(config, config.rollout.max_model_len, training=True))
    assert inputs.train is not None
    train_tasks = inputs.train
    if checkpoint := RunCheckpoints(config.run_dir).last():
        checkpoint.require_fit(config.service_spec())
    elif (config.run_dir / "model").exists():  # Perhaps the very model that this run starts from.
        raise ValueError(f"run_dir: {config.run_dir} has a model and no checkpoint; a new run would replace it")
    async with RewardPool.running(config.reward) as rewards:
        for line in describe_plan(config, inputs, estimates=dry_run):
            display.say(line)
        if dry_run:
            return
        with _owning(config.run_dir), tracking(config) as track:
            async with _clients(config, trainer=True) as (watch, rollouts, trainer):
                assert trainer is not None
                environment = SingleTurn(rollouts, rewards)
                training = loop.train(
                    lambda: loop.Run(config, train_tasks, inputs.held_out, environment, trainer, display, track)
                )
                await tasks.race(training, watch())
    display.say(f"the trained model is in {config.run_dir / 'model'}")


async def evaluate(config: RunConfig) -> None:
    inputs = await tasks.in_daemon_thread(lambda: Inputs.read(config, config.rollout.max_model_len, training=False))
    assert inputs.held_out is not None
    config = config.model_copy(update={"run_dir": config.run_dir / "eval"})  # A run may be using the folder itself.
    async with RewardPool.running(config.reward) as rewards, _clients(config, trainer=False) as (_, rollouts, _):
        result = await validate(config, inputs.held_out, SingleTurn(rollouts, rewards), min_version=0)
        Display().validation(f"held-out, version {result.version}", result)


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
async def _clients(
    config: RunConfig, trainer: bool
) -> AsyncIterator[tuple[Callable[[], Awaitable[None]], RolloutClient, TrainerClient | None]]:
    """Starts whatever the fleet at `config.coordinator` lacks; without one, everything.

    First comes a watch, which raises when a service is gone for good.
    """
    async with stack(config) as services, contextlib.AsyncExitStack() as exits:
        if config.coordinator is None:
            addresses = await services.start(trainer)
            exits.enter_context(run_addresses.published(addresses, config.run_dir))
            balancers, trainers = [addresses.balancer_grpc or ""], [addresses.trainer or ""]
        else:
            balancers, trainers = await _registered(config.coordinator, trainer and config.trainer.ranks == 0)
            if trainer and not trainers:
                trainers = [(await services.start(trainer=True)).trainer or ""]
        rollouts = await exits.enter_async_context(RolloutClient(balancers))
        client = await exits.enter_async_context(TrainerClient(trainers[0])) if trainer else None
        watches: list[Callable[[], Awaitable[None]]] = [services.watch]
        if trainer:
            watches.append(await exits.enter_async_context(claim(trainers[0], config.service_spec())))
        yield lambda: tasks.race(*(watch() for watch in watches)), rollouts, client


async def _registered(coordinator: str, needs_trainer: bool) -> tuple[list[str], list[str]]:
    """The fleet's balancers and trainers, once it has those that are needed."""
    problem = f"the coordinator at {coordinator} did not answer"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeouts().reconnect):
            while True:
                try:
                    fleet = await fleet_status(coordinator)
                    if fleet.balancers and (fleet.trainers or not needs_trainer):
                        return list(fleet.balancers), list(fleet.trainers)
                    lacking = "trainer, and trainer.ranks is 0" if fleet.balancers else "balancer"
                    problem = f"the fleet at {coordinator} has no {lacking}"
                except BatonError as error:
                    if not error.retryable:
                        raise
                    problem = str(error)
                await asyncio.sleep(timeouts().heartbeat_interval)
    raise BatonError(problem)


@contextlib.contextmanager
def _owning(run_dir: Path) -> Iterator[None]:
    """The lock goes with the process, however it ends."""
    run_dir.mkdir(parents=True, exist_ok=True)
    with (run_dir / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"run_dir: another run is using {run_dir}") from None
        (run_dir / run_addresses.FILE_NAME).unlink(missing_ok=True)  # A killed run's.
        yield
