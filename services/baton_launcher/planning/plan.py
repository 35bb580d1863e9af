"""Describes a run before it starts, and checks that the machines have the resources for it."""

import logging
import math
import os
from collections.abc import Iterator, Sequence

from baton_launcher.config.run_config import RunConfig
from baton_launcher.machine import preflight
from baton_launcher.machine.hardware import Machine
from baton_launcher.planning.fit import Fit, Hardware, Workload
from baton_launcher.planning.placement import Placement, place
from baton_launcher.planning.preview import describe_data, describe_trained_weights
from baton_launcher.planning.suggestions import explain_shortage
from baton_rollout.engines import choose_engine
from baton_rollout.served_model import served_length
from baton_trainer.data.mixture import Mixture
from baton_trainer.rollouts.inputs import Inputs

log = logging.getLogger(__name__)


def describe_run(config: RunConfig, inputs: Inputs) -> Iterator[str]:
    batch = config.batch
    commit = config.backend_spec().commits.get(config.model)
    yield f"model: {config.model}" + (f", at commit {commit}" if commit else "")
    yield from describe_data(config, inputs)
    yield describe_trained_weights(config)
    optimizer_steps = batch.ppo_epochs * math.ceil(batch.prompts / (batch.mini_batch_prompts or batch.prompts))
    samples = batch.prompts * batch.group_size if config.generates else batch.prompts
    yield (
        f"steps: {Mixture(config, inputs.sizes).total_steps}, each of {batch.prompts} prompts, "
        f"{samples} samples and {optimizer_steps} optimizer step{'s' if optimizer_steps > 1 else ''}"
    )
    yield config.method_class.describe(config)
    yield f"run_dir: {config.run_dir}"
    if config.coordinator is None or config.rollout.max_model_len:
        served_length(config.model, inputs.encoder.config, config.rollout)


def describe_start(config: RunConfig) -> Iterator[str]:
    _require_writable(config)
    preflight.check_configured_listeners(config.listen)
    if config.coordinator is not None:
        yield f"fleet: {config.coordinator}"
    elif config.ray.address is not None:
        yield f"placement: by the Ray cluster at {config.ray.address}"
    else:
        placement = place(config, [preflight.count_gpus()], config.starts_replicas, trainer=True)
        preflight.check_placement(config, placement, [Machine.read()])
        yield _describe_placement(placement)
        budget = f", with {placement.vllm_budget:.0%} of a GPU unless set" if placement.vllm_budget else ""
        if placement.replicas:
            yield f"engine: {choose_engine(config.rollout)}{budget}"


def describe_dry_run(config: RunConfig, longest_prompt: int, elsewhere: Hardware | None) -> Iterator[str]:
    """Yields the placement and memory estimates, for the hardware `elsewhere` or else for this machine."""
    hardware = elsewhere
    work = Workload.of(config, longest_prompt, trainer=config.trainer.ranks > 0)
    if elsewhere is not None:
        yield _describe_placement(place(config, elsewhere.gpus_per_node, work.replicas, work.trainer))
    else:
        yield from describe_start(config)
        if config.coordinator is None and config.ray.address is None:
            hardware = Hardware.of([Machine.read()], [preflight.count_gpus()])
    if not (work.replicas or work.trainer):
        return
    fit = Fit(config, work, hardware)
    yield from fit.describe()
    if hardware is None:
        yield "to see whether that fits a machine, add --gpus N --gpu-memory GB"
    elif fit.shortages:
        raise ValueError(explain_shortage(config, work, hardware))
    else:
        yield f"it fits {hardware}"


def check_machines(
    config: RunConfig, placement: Placement, machines: Sequence[Machine], gpus: Sequence[int], longest_prompt: int = 0
) -> None:
    """Raises ValueError if the run cannot start on these machines. `gpus` has each node's number of GPUs."""
    preflight.check_placement(config, placement, machines)
    hardware = Hardware.of(machines, gpus)
    if hardware:
        check_fit(config, Workload.of(config, longest_prompt, bool(placement.roles)), hardware)


def check_fit(config: RunConfig, work: Workload, hardware: Hardware) -> None:
    """Raises if the run cannot fit in memory even without activations and overheads.

    Logs a warning if it falls short only with them.
    """
    shortages = Fit(config, work, hardware).shortages
    if shortages:
        explanation = explain_shortage(config, work, hardware)
        if any(each.is_certain for each in shortages):
            raise ValueError(explanation)
        log.warning("with samples of full length, %s", explanation)


def _describe_placement(placement: Placement) -> str:
    return f"placement: {'; '.join(placement.describe())}"


def _require_writable(config: RunConfig) -> None:
    nearest = next(folder for folder in (config.run_dir, *config.run_dir.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"run_dir: {nearest} is not a folder that can be written to")
