"""What `baton train`, `eval`, `up` and `trainer` do, once their config is read."""

import contextlib
import dataclasses
import fcntl
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from baton.errors import writing
from baton.model import pretrained
from baton.runtime import access, tasks
from baton_launcher.config.run_config import RunConfig
from baton_launcher.deploy import run_files
from baton_launcher.deploy.attach import adapt_to_fleet, attach, needs_own_trainer, plan_here
from baton_launcher.deploy.stack import start
from baton_launcher.machine import preflight
from baton_launcher.machine.hardware import Machine
from baton_launcher.planning.layout_report import describe_layout
from baton_launcher.planning.plan import Plan, plan
from baton_launcher.planning.preview import describe_prompts, describe_run, describe_trained_weights
from baton_launcher.planning.routing import describe_routing
from baton_launcher.planning.workload import Workload
from baton_trainer import train as training
from baton_trainer.backend.bases import hub_commits
from baton_trainer.backend.checkpoint import Checkpoint
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.rollouts import excerpts
from baton_trainer.rollouts.inputs import Inputs
from baton_trainer.rollouts.validation import require_scored, validate
from baton_trainer.run import starting
from baton_trainer.run.checkpoints import RunCheckpoints
from baton_trainer.run.display import Display
from baton_trainer.run.records import Row, finite
from baton_trainer.run.resumed_defaults import keep_adapted_layers, keep_saved_defaults


async def train(config: RunConfig, dry_run: bool, elsewhere: list[Machine] | None = None) -> None:
    with access.keys_withheld(), contextlib.ExitStack() as exits:  # A user's environment runs in this process.
        lock = functools.cache(lambda: exits.enter_context(_locked(config.run_dir)))
        if not dry_run and (config.checkpoint.mirror or config.resume_from):
            _require_writable(config.run_dir)
            lock()
            await tasks.in_daemon_thread(lambda: starting.bring_checkpoint(config, Display().say))
        await _train(config, dry_run, elsewhere, lock)


async def evaluate(config: RunConfig) -> None:
    with access.keys_withheld():
        await _evaluate(config)


async def _train(config: RunConfig, dry_run: bool, elsewhere: list[Machine] | None, lock: Callable[[], None]) -> None:
    display = Display()
    if not dry_run:
        await adapt_to_fleet(config)
    checkpoint = RunCheckpoints(config.run_dir).last()
    kept = keep_saved_defaults(config, checkpoint.notes.get("config", {})) if checkpoint else []
    if checkpoint is not None:
        keep_adapted_layers(config, checkpoint)
    spec = await pin_models(config, checkpoint)
    if config.trainer.ranks == 0 and config.coordinator is None:
        raise ValueError("trainer.ranks: training needs at least 1")
    async with Inputs.opened(config, spec.source_of("policy"), spec.max_model_len, training=True) as inputs:
        await tasks.in_daemon_thread(lambda: training.check(config, spec))
        prompts = await describe_prompts(config, inputs) if dry_run else []
        if dry_run:
            kept += await tasks.in_daemon_thread(
                lambda: starting.describe_start(config, lambda found: found.require_compatible(spec))
            )
        for line in itertools.chain(describe_run(config, inputs), kept, prompts):
            display.say(line)
        if elsewhere is None:
            _require_writable(config.run_dir)
            preflight.check_configured_listeners(config.listen)

        if dry_run:
            planned = await _plan_unconnected(config, inputs.longest_prompt, elsewhere)
        else:
            planned = await plan_here(config, inputs.longest_prompt, await needs_own_trainer(config))
        display.say(describe_trained_weights(planned))
        memory = planned.describe_memory() if dry_run else ()
        for line in itertools.chain(describe_layout(planned), planned.describe(), describe_routing(planned), memory):
            display.say(line)
        if not dry_run:
            lock()
            places = planned.placement.places() if planned.machines else {}
            await training.train(planned.config, inputs, attach(planned, trains=True), places=places)


async def _plan_unconnected(config: RunConfig, longest_prompt: int, elsewhere: list[Machine] | None) -> Plan:
    """A dry run asks no cluster and no fleet, so it knows their machines only if they are described."""
    trainer = config.trainer.ranks > 0
    if elsewhere is None and config.coordinator is None and config.ray.address is None:
        return await plan_here(config, longest_prompt, trainer)
    return plan(config, elsewhere or [], Workload.of(config, longest_prompt, trainer))


async def _evaluate(config: RunConfig) -> None:
    if not config.has_reward:
        raise ValueError(
            "`baton eval` scores with a reward, and this config has none; `baton train` gives a held-out loss"
        )
    spec = await pin_models(config)
    # Evaluation gets a folder of its own, since a training run may be using `run_dir`.
    config = config.model_copy(update={"run_dir": config.run_dir / "eval"})

    async def score() -> None:
        assert fleet.client is not None
        environments = inputs.environments(config, fleet.client, fleet.helper_models)
        result = await validate(config, inputs.held_out, environments, min_version=0)
        Display().validation(f"held-out, version {result.version}", result)
        scores = {"model": config.model, "version": result.version, **finite(result.metrics)}
        paths = _write_evaluation(config.run_dir, scores, excerpts.responses(result.groups, inputs.formatters))
        Display().say("the scores are in {}, and every response in {}".format(*paths))
        require_scored(result.groups)

    async with Inputs.opened(config, spec.source_of("policy"), spec.max_model_len, training=False) as inputs:
        planned = await plan_here(config, inputs.longest_prompt, trainer=False)
        async with attach(planned, trains=False) as fleet:
            await fleet.watching(score())


async def serve(config: RunConfig, advertise: str | None = None) -> None:
    """Runs all services until cancelled, or only a trainer if `config.coordinator` is set."""
    if not config.generates:  # SFT starts no replicas, but `baton up` should, so the config is treated as one for RL.
        config = config.model_copy(update={"method": "rl"})
    spec = await pin_models(config)
    await tasks.in_daemon_thread(lambda: pretrained.model_class(pretrained.load_config(spec.source_of("policy"))))
    planned = await plan_here(config, longest_prompt=0, trainer=config.trainer.ranks > 0, is_run=False)
    if config.coordinator is not None:
        async with start(planned, advertise) as services:
            addresses = services.addresses
            print(f"baton trainer listening: grpc={addresses.trainer} http={addresses.trainer_http}", flush=True)
            await services.watch()
    for line in planned.describe():
        print(line, flush=True)
    with _locked(config.run_dir):
        async with start(planned) as services:
            with run_files.published(services.addresses, config.run_dir):
                for name, address in dataclasses.asdict(services.addresses).items():
                    print(f"{name}: {address or 'none'}", flush=True)
                print(f"ready; addresses and logs are in {config.run_dir}", flush=True)
                await services.watch()


async def pin_models(config: RunConfig, checkpoint: Checkpoint | None = None) -> BackendSpec:
    """Pins each hub model to one commit, since a branch may move while a run lasts. A resumed run keeps its commits."""
    if checkpoint is not None:
        config.pin(checkpoint.commits_for(config.backend_spec()))
    config.pin(await tasks.in_daemon_thread(lambda: hub_commits(config.backend_spec())))
    return config.backend_spec()


def _write_evaluation(folder: Path, scores: Row, responses: Iterable[Row]) -> tuple[Path, Path]:
    suffixes = (f"-{number}" if number > 1 else "" for number in itertools.count(1))
    pairs = ((folder / f"scores{suffix}.json", folder / f"responses{suffix}.jsonl") for suffix in suffixes)
    scores_path, responses_path = next(pair for pair in pairs if not any(path.exists() for path in pair))
    with writing(responses_path):
        folder.mkdir(parents=True, exist_ok=True)
        with responses_path.open("w") as file:
            file.writelines(json.dumps(response) + "\n" for response in responses)
    with writing(scores_path):
        scores_path.write_text(json.dumps(scores, indent=2) + "\n")
    return scores_path, responses_path


def _require_writable(run_dir: Path) -> None:
    nearest = next(folder for folder in (run_dir, *run_dir.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"run_dir: {nearest} is not a folder that can be written to")


@contextlib.contextmanager
def _locked(run_dir: Path) -> Iterator[None]:
    """Keeps other runs out of `run_dir`. The kernel releases the lock even if this process is killed."""
    run_dir.mkdir(parents=True, exist_ok=True)
    with (run_dir / run_files.LOCK_NAME).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"run_dir: another run is using {run_dir}") from None
        run_files.remove_stale_addresses(run_dir)
        yield
