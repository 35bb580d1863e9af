"""Tells the user a run's layout, how long a step should take, and which GPUs stay idle."""

from collections.abc import Iterator, Sequence

from baton_launcher.planning.choice import choose
from baton_launcher.planning.fit import Fit
from baton_launcher.planning.layouts import GpuLayout, OpenKeys, gpus_for_layout
from baton_launcher.planning.plan import Plan
from baton_launcher.planning.remedies import as_arguments
from baton_launcher.planning.step_time import StepTime

# A layout that the user set is compared with the automatic one, which is named if it is so many times as fast.
_WORTH_NAMING = 1.15


def describe_layout(plan: Plan) -> Iterator[str]:
    """Yields nothing without GPUs."""
    hardware = plan.hardware
    if hardware is None or not plan.work.trains:
        return
    config = plan.config
    fit = Fit(config, plan.work, hardware)
    is_chosen = plan.open_keys.has_a_count
    fits = not fit.shortages
    origin = "as set, on"
    if is_chosen:
        origin = "chosen for" if fits else "the closest to fitting"
    elif config.ray.address is not None:
        origin = "on"  # Here an unset key means 1.
    yield f"layout: {as_arguments(GpuLayout.of(config).settings(plan.asked, plan.work))}, {origin} {hardware}"
    if plan.left_to_others:
        yield f"  other programs use {_named(plan.left_to_others)}; the numbers below count only the rest"
    used = fit.used_gpus
    idle = [gpu for gpu in range(gpus_for_layout(config, hardware)) if gpu not in used]
    if idle:
        has_free_choice = fits and plan.open_keys.ranks and plan.open_keys.replicas == plan.work.replicas
        yield f"  idle: {_named(idle)}" + (", since more would not make a step faster" if has_free_choice else "")
    if not fits or len(hardware.gpus_per_node) > 1:  # The costs know no network.
        return
    time = StepTime(config, plan.work, fit)
    tokens = round(time.lengths.mean, -1) or time.lengths.mean
    assumed = f"if {'responses' if config.generates else 'samples'} average {tokens:.0f} tokens"
    if plan.engine == "transformers":
        assumed += " and replicas are as fast as vLLM"
    yield f"  a step takes about {_duration(time.seconds)} by estimate, {assumed}"
    if not is_chosen:
        best = choose(config, plan.work, hardware, OpenKeys.all_of(plan.work))
        if best and not best.shortages and best.seconds * _WORTH_NAMING < time.seconds:
            better = as_arguments(best.layout.settings(config, plan.work))
            yield f"  it would take about {_duration(best.seconds)} with {better}"


def _named(gpus: Sequence[int]) -> str:
    if len(gpus) == 1:
        return f"GPU {gpus[0]}"
    if gpus[-1] - gpus[0] == len(gpus) - 1:
        return f"GPUs {gpus[0]}-{gpus[-1]}"
    return f"GPUs {', '.join(map(str, gpus))}"


def _duration(seconds: float) -> str:
    return f"{max(seconds, 1):.0f} s" if seconds < 600 else f"{seconds / 60:.0f} minutes"
