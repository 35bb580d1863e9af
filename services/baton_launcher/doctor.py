"""`baton doctor`: whether this machine can run Baton, and what to do where it cannot."""

import importlib.metadata
import resource
from collections.abc import Callable

import torch

from baton import addresses, tls
from baton.access import VARIABLES, Keys
from baton.errors import one_line
from baton_launcher import preflight
from baton_launcher.config import ListenConfig, RunConfig
from baton_launcher.placement import place
from baton_launcher.trial_update import trial_update
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines import choose_engine, vllm_obstacle

COMPOSE_PORTS = (7000, 7001, 7003, 8000)


class Caution(Exception):
    """Baton runs, but the user should know."""


def examine(config: RunConfig | None) -> bool:
    """Prints a line for each check, as it ends. False if one failed."""
    rollout = config.rollout if config else ReplicaConfig()
    checks: dict[str, Callable[[], str]] = {
        "GPUs": lambda: _gpus(config),
        "vLLM": lambda: _vllm(rollout),
        "shared memory": _shared_memory,
        "ports": lambda: _ports(config.listen if config else None),
        "access": _access,
        "update": lambda: trial_update(choose_engine(ReplicaConfig(engine=rollout.engine))),
    }
    healthy = True
    for name, check in checks.items():
        try:
            verdict, finding = "ok", check()
        except Caution as caution:
            verdict, finding = "note", str(caution)
        except Exception as error:  # One broken part must not hide the state of the rest.
            verdict, finding, healthy = "FAIL", one_line(error), False
        print(f"{verdict:<5}{name}: {finding}", flush=True)
    return healthy


def _gpus(config: RunConfig | None) -> str:
    preflight.check_machine(config.rollout if config else ReplicaConfig())
    count = preflight.count_gpus()
    if config is not None and config.ray.address is None:
        preflight.check_placement(config, place(config, [count], replicas=True, trainer=config.trainer.ranks > 0))
    if not count:
        raise Caution("torch sees none, so everything runs on the CPU")
    cards = map(torch.cuda.get_device_properties, range(count))
    return ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GB)" for card in cards)


def _vllm(rollout: ReplicaConfig) -> str:
    choose_engine(rollout)
    if obstacle := vllm_obstacle():
        raise Caution(f"{obstacle}, so the embedded engine is used")
    return ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in importlib.metadata.packages_distributions()["vllm"]
    )


def _shared_memory() -> str:
    try:
        preflight.check_shared_memory()
    except ValueError as shortage:
        if torch.cuda.device_count() > 1:
            raise
        raise Caution(f"{shortage} (one GPU, or none, can do without)") from None
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if torch.cuda.is_available() and locked != resource.RLIM_INFINITY:
        raise Caution(f"only {locked / 2**20:.0f} MB may be page-locked; use `ulimit -l unlimited`")
    free = preflight.free_shared_memory()
    return "this system has no /dev/shm, and needs none" if free is None else f"{free / 2**30:.1f} GB free"


def _ports(listen: ListenConfig | None) -> str:
    if listen is not None:
        preflight.check_configured_listeners(listen)
        return "those that the config names are free"
    for port in COMPOSE_PORTS:
        try:
            addresses.listen(addresses.join("127.0.0.1", port)).close()
        except ValueError as error:
            raise Caution(f"{error} (compose uses it by default)") from None
    return f"{', '.join(map(str, COMPOSE_PORTS))} are free for compose"


def _access() -> str:
    keys, secured = Keys.from_environment(), tls.server_files()
    if unset := [name for scope, name in VARIABLES.items() if not keys.for_scope(scope)]:
        raise Caution(f"without {' and '.join(unset)}, services stay on loopback")
    return f"both keys are set, and TLS is {'on' if secured else 'off'}"
