"""Commands that take a config or a run. The config is read first, so that a mistake in it shows at once."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from baton.errors import printable, writing
from baton.runtime.addresses import ANY_LOOPBACK_PORT
from baton.runtime.paths import require_local
from baton_launcher.cli.service_commands import Advertise, Coordinator, Grpc, Http, Insecure
from baton_launcher.deploy import lifetime

commands = typer.Typer()

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or an example's name.")]
RunDirs = Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="A run's folder, or several to compare.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key.path=value ...]", show_default=False)]


@commands.command()
def train(
    config: ConfigName,
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check config and data, print the plan.")] = False,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="With --dry-run: plan for this many GPUs.")] = None,
    gpu_memory: Annotated[float | None, typer.Option(metavar="GB", help="With --gpus: each one's memory.")] = None,
) -> None:
    """Train. Starts the services, unless `coordinator=ADDR` is set."""
    from baton_launcher.config.run_config import load_config

    if gpus is not None or gpu_memory is not None:
        if not dry_run or gpus is None or gpu_memory is None:
            raise ValueError("to plan for another machine, give all of --dry-run, --gpus and --gpu-memory")
        if not (0 < gpus <= 4096 and 0 < gpu_memory <= 4096):
            raise ValueError("--gpus and --gpu-memory, which is in GB, must be above 0 and at most 4096")
    settings = load_config(config, overrides)
    from baton_launcher.deploy.remote_driver import run_on_worker_node

    async def work() -> None:
        status = None if dry_run else await run_on_worker_node(settings)
        if status is not None:
            lifetime.exit_now(status)
        from baton_launcher.cli import jobs
        from baton_launcher.machine.survey import described_machines

        elsewhere = described_machines(gpus, gpu_memory, bool(settings.ray.address)) if gpus and gpu_memory else None
        await jobs.train(settings, dry_run, elsewhere)

    lifetime.run(work(), spawns=True, service=False)


@commands.command()
def up(config: ConfigName, overrides: Overrides = None) -> None:
    """Run all services until interrupted. `trainer.ranks=0` leaves out the trainer."""
    from baton_launcher.config.run_config import load_config

    settings = load_config(config, overrides)
    if settings.coordinator is not None:
        raise ValueError("coordinator: `baton up` starts its own; set listen.coordinator to choose its address")
    from baton_launcher.cli import jobs

    lifetime.run(jobs.serve(settings), spawns=True)


@commands.command()
def trainer(
    config: ConfigName,
    coordinator: Coordinator,
    overrides: Overrides = None,
    grpc: Grpc = ANY_LOOPBACK_PORT,
    http: Http = ANY_LOOPBACK_PORT,
    advertise: Advertise = None,
    insecure: Insecure = False,
) -> None:
    """Run the trainer service."""
    from baton_launcher.config.run_config import load_config

    flags = {"coordinator": coordinator, "listen.trainer": grpc, "listen.trainer_http": http}
    changes = [f"{key}={json.dumps(value)}" for key, value in flags.items()]
    if insecure:
        changes.append("listen.insecure=true")
    settings = load_config(config, [*(overrides or ()), *changes])
    if settings.trainer.ranks == 0:
        raise ValueError("trainer.ranks: a trainer needs at least 1")
    from baton_launcher.cli import jobs

    lifetime.run(jobs.serve(settings, advertise), spawns=True)


@commands.command("eval")
def evaluate(config: ConfigName, overrides: Overrides = None) -> None:
    """Score `model`, or what the fleet at `coordinator=ADDR` serves, on `data.validation`."""
    from baton_launcher.config.run_config import load_config

    settings = load_config(config, overrides)
    from baton_launcher.cli import jobs

    lifetime.run(jobs.evaluate(settings), spawns=True, service=False)


@commands.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run_dir.")],
    step: Annotated[str, typer.Option(help="best, last or a number.")] = "last",
    output: Annotated[Path | None, typer.Option(help="Default: RUN/export/step-N.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the LoRA adapter, not merged weights.")] = False,
    dtype: Annotated[str, typer.Option(help="Default: the one that the replicas served.")] = "auto",
    base: Annotated[Path | None, typer.Option(help="Where the base model's folder is now, if it has moved.")] = None,
) -> None:
    """Write a checkpoint as a model for transformers and vLLM."""
    _require_local(run, output, base)
    from baton_trainer.run import export as exporting

    checkpoint = exporting.find_checkpoint(run, step)
    if step == "best":
        for line in exporting.better_steps(run, checkpoint):
            typer.echo(line, err=True)
    output = output or run / "export" / (checkpoint.folder.name + ("-adapter" if adapter else ""))
    remark = exporting.export(checkpoint, output, dtype, adapter, str(base.resolve()) if base else None)
    if remark:
        typer.echo(remark, err=True)
    print(output)


@commands.command()
def report(
    runs: RunDirs,
    output: Annotated[Path | None, typer.Option(help="Default: report.html, or comparison.html, in the first.")] = None,
    megabytes: Annotated[float, typer.Option(min=0, help="For the groups in it, beside about 5 for the rest.")] = 40,
) -> None:
    """Write the run page as one file, with each step's best and worst groups. Given several runs, compare them."""
    _require_local(*runs, output)
    from baton_trainer.run.page.report import render, require_replaceable

    if output is None:
        output = runs[0] / ("report.html" if len(runs) == 1 else "comparison.html")
        require_replaceable(output)
    page = render(runs, megabytes)
    with writing(output):
        output.write_bytes(page)
    print(output)


@commands.command()
def view(
    runs: RunDirs, port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback. 0 is any free one.")] = 0
) -> None:
    """Serve the run page, which has every rollout and follows a live run. Given several runs, compare them."""
    _require_local(*runs)
    from baton_trainer.run.page.server import serve

    lifetime.run(serve(runs, port))


@commands.command()
def score(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR")],
    overrides: Overrides = None,
    steps: Annotated[str | None, typer.Option(metavar="N or N-M", help="Default: all.")] = None,
    show: Annotated[int, typer.Option(min=0, help="How many of the largest changes to print.")] = 10,
) -> None:
    """Score a run's rollouts again, in this process, and show what changed. A breakpoint in the reward works."""
    _require_local(run)
    from baton_launcher.config.run_config import stored_config

    settings = stored_config(run, overrides)
    chosen = re.fullmatch(r"(\d+)(?:-(\d+))?", steps or f"0-{sys.maxsize}")
    if chosen is None:
        raise ValueError(f"--steps must be a number or a range such as 10-20, not {steps!r}")
    from baton_trainer.rescoring import rescore

    spec = settings.backend_spec()
    names_function = any(re.match(r"(datasets\.[^.]+\.)?reward(\.function)?=", text) for text in overrides or ())
    chosen_steps = range(int(chosen[1]), int(chosen[2] or chosen[1]) + 1)
    for line in rescore(settings, spec, chosen_steps, names_function, show).lines():
        print(printable(line))


@commands.command()
def doctor(
    config: Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="Also check that this one fits.")] = None,
    overrides: Overrides = None,
) -> None:
    """Check GPUs, vLLM, shared memory and ports, then generate, train and update with a tiny model."""
    from baton.runtime.reaper import reap_descendants_on_exit
    from baton_launcher.config.run_config import load_config

    settings = load_config(config, overrides) if config else None
    from baton_launcher.doctor.checks import examine

    reap_descendants_on_exit()
    raise typer.Exit(0 if examine(settings) else 1)


@commands.command()
def import_config(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="[FILE] [key=value ...]", help="A script that starts verl, or an EasyR1 YAML file."),
    ],
    run: Annotated[
        bool, typer.Option("--run", help="Let bash run the script, with stand-ins for its programs.")
    ] = False,
) -> None:
    """Print verl's or EasyR1's settings as a Baton config. Keys that have no effect here are listed."""
    from baton_launcher.importers import convert

    conversion = convert(arguments, run)
    for remark in conversion.remarks:
        print(printable(remark), file=sys.stderr)
    print(conversion.as_yaml(), end="")


def _require_local(*paths: Path | None) -> None:
    for path in paths:
        if path is not None:
            require_local(path)
