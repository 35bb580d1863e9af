"""Logging to TensorBoard, Weights & Biases and MLflow. A resumed run continues the same tracker run."""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from baton.errors import one_line
from baton_trainer.config import LoggingConfig, TrainingConfig

log = logging.getLogger(__name__)
Tracker = Callable[[int, dict[str, float]], None]


def require_installed(config: LoggingConfig) -> None:
    for name in config.trackers:
        if importlib.util.find_spec(name) is None:
            raise ValueError(f"logging.{name}: it is not installed; it comes with Baton's `{name}` extra")


@contextlib.contextmanager
def tracking(config: TrainingConfig) -> Iterator[Tracker]:
    openers = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
    with contextlib.ExitStack() as stack:
        trackers = {name: stack.enter_context(openers[name](config)) for name in config.logging.trackers}

        def track(step: int, metrics: dict[str, float]) -> None:
            for name, tracker in trackers.items():
                try:
                    tracker(step, metrics)
                except Exception as error:  # A dashboard that is down must not end a run.
                    log.warning("could not log step %d to %s: %s", step, name, one_line(error))

        yield track


def _run_id(config: TrainingConfig) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(config.run_dir))


@contextlib.contextmanager
def _tensorboard(config: TrainingConfig) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(config.run_dir / "tensorboard")) as writer:

        def track(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        yield track


@contextlib.contextmanager
def _wandb(config: TrainingConfig) -> Iterator[Tracker]:
    import wandb

    settings: dict[str, Any] = {"project": config.logging.wandb, "name": config.run_dir.name, "dir": config.run_dir}
    with wandb.init(id=_run_id(config), resume="allow", config=config.model_dump(mode="json"), **settings) as run:
        # A resumed run repeats steps, but W&B's built-in step counter can only increase.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})


@contextlib.contextmanager
def _mlflow(config: TrainingConfig) -> Iterator[Tracker]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    mlflow.set_experiment(config.logging.mlflow)
    earlier = mlflow.search_runs(filter_string=f"tags.baton_run = '{_run_id(config)}'", output_format="list")
    run_id = earlier[0].info.run_id if earlier else None
    with mlflow.start_run(run_id, run_name=config.run_dir.name, tags={"baton_run": _run_id(config)}):
        yield lambda step, metrics: mlflow.log_metrics({k.replace("@", "_at_"): v for k, v in metrics.items()}, step)
