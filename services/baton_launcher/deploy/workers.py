"""The command and the environment variables with which a plan's replicas and ranks are started."""

import os
from collections.abc import Mapping, Sequence

from baton.runtime.allocator import rank_allocator_environment
from baton_launcher.deploy.lifetime import own_environment
from baton_launcher.deploy.supervisor import as_flags
from baton_launcher.machine.hardware import FORWARDED, Machine
from baton_launcher.planning.plan import Plan


def rollout_command(plan: Plan, index: int = 0) -> list[str]:
    config = plan.config
    revision = config.backend_spec().source_of("policy").revision
    if config.revision is None and "revision" in plan.replica.vllm:  # The flag would override that option.
        revision = None
    flags = as_flags(model=config.model, revision=revision, trust_remote_code=config.trust_remote_code)
    return ["rollout", *flags, *as_flags(insecure=config.listen.insecure), plan.replica_at(index).as_flag()]


def worker_environment(plan: Plan) -> dict[str, str]:
    """Returns the launcher's variables to forward to Ray workers, except those that a node sets itself."""
    of_nodes = _set_on(plan.machines)
    env = {name: value for name, value in os.environ.items() if name.startswith(FORWARDED) and name not in of_nodes}
    threads = str(plan.threads)
    if plan.config.ray.address is None:
        threads = os.environ.get("OMP_NUM_THREADS", threads)
    return env | own_environment() | {"OMP_NUM_THREADS": threads}


def rank_environment(env: Mapping[str, str], machines: Sequence[Machine], cpu_offload: bool) -> dict[str, str]:
    """Returns `env`, the variables of all workers, with those that only the trainer's ranks get."""
    already_set = set(env) | _set_on(machines)
    return {**env, **rank_allocator_environment(already_set, cpu_offload)}


def _set_on(machines: Sequence[Machine]) -> set[str]:
    names: set[str] = set()
    for machine in machines:
        names |= machine.variables
    return names
