"""`baton doctor`: whether this machine can run Baton, and what to do where it cannot."""

import importlib.metadata
import math
from collections.abc import Callable

from baton.errors import one_line
from baton.runtime import access, addresses
from baton.runtime.access import Keys
from baton.runtime.device import visible_gpus
from baton.types import GB
from baton_launcher.config.run_config import ListenConfig, RunConfig
from baton_launcher.doctor.trial_run import trial_run
from baton_launcher.machine import preflight
from baton_launcher.machine.hardware import Machine
from baton_launcher.planning.plan import plan
from baton_launcher.planning.workload import Workload
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines import choose_engine, why_vllm_cannot_run

COMPOSE_PORTS = (7000, 7001, 7003, 8000)


class Notice(Exception):
    """A finding that the user should see, but that does not fail the check."""


def examine(config: RunConfig | None) -> bool:
    machine = Machine.read()

    def say(name: str, finding: str, verdict: str = "ok") -> None:
        print(f"{verdict:<5}{name}: {finding}", flush=True)

    checks: dict[str, Callable[[], str | None]] = {
        "GPUs": lambda: _gpus(config, machine),
        "vLLM": lambda: _vllm(config.rollout if config else ReplicaConfig()),
        "shared memory": lambda: _shared_memory(machine),
        "ports": lambda: _ports(config.listen if config else None),
        "access": _access,
        "trial run": lambda: trial_run(config, machine, say),
    }
    healthy = True
    for name, check in checks.items():
        try:
            finding = check()
            if finding:
                say(name, finding)
        except Notice as warning:
            say(name, str(warning), "note")
        except Exception as error:
            say(name, one_line(error), "FAIL")
            healthy = False
    return healthy


def _gpus(config: RunConfig | None, machine: Machine) -> str:
    machine.check(wants_vllm=config is None or config.rollout.engine != "transformers")
    if config is not None and config.ray.address is None:
        work = Workload.of(config, trainer=config.trainer.ranks > 0)
        plan(config, [machine], work).check_memory()
    if not machine.gpus:
        raise Notice("torch sees none, so everything runs on the CPU")
    return ", ".join(f"{card.name} ({card.total_memory / GB:.0f} GB)" for card in visible_gpus())


def _vllm(rollout: ReplicaConfig) -> str:
    choose_engine(rollout)
    reason = why_vllm_cannot_run()
    if reason:
        raise Notice(f"{reason}, so the embedded engine is used")
    return ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in importlib.metadata.packages_distributions()["vllm"]
    )


def _shared_memory(machine: Machine) -> str:
    try:
        machine.check_shared_memory()
    except ValueError as shortage:
        if len(visible_gpus()) > 1:
            raise
        raise Notice(f"{shortage} (one GPU, or none, can do without)") from None
    if machine.warning:
        raise Notice(machine.warning)
    free = machine.free_shared_memory
    return "this system has no /dev/shm, and needs none" if free == math.inf else f"{free / GB:.1f} GB free"


def _ports(listen: ListenConfig | None) -> str:
    if listen is not None:
        preflight.check_configured_listeners(listen)
        return "those that the config names are free"
    for port in COMPOSE_PORTS:
        try:
            addresses.listen(addresses.join("127.0.0.1", port)).close()
        except ValueError as error:
            raise Notice(f"{error} (compose uses it by default)") from None
    return f"{', '.join(map(str, COMPOSE_PORTS))} are free for compose"


def _access() -> str:
    keys = Keys.from_environment()
    secured = access.server_files()
    unset = keys.unset()
    if unset:
        raise Notice(f"without {' and '.join(unset)}, services stay on loopback")
    return f"both keys are set, and TLS is {'on' if secured else 'off'}"
