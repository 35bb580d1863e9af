"""`baton rollout --replicas`: a replica on each group of GPUs, each a process that is restarted when it dies."""

import asyncio
import logging

from baton import addresses
from baton.errors import BatonError
from baton_launcher import preflight
from baton_launcher.supervisor import Supervisor

log = logging.getLogger(__name__)


def gpu_groups(replicas: str, width: int, gpus: int) -> list[dict[str, str]]:
    """Each replica's environment. `auto` is as many as the GPUs hold, or one on a CPU."""
    if replicas != "auto" and not (replicas.isdecimal() and 0 < int(replicas) <= 1024):
        raise ValueError(f"--replicas must be auto or a number from 1 to 1024, not {replicas!r}")
    count = max(gpus // width, 1) if replicas == "auto" else int(replicas)
    preflight.check_replicas(count, width, gpus)
    if not gpus:
        return [{} for _ in range(count)]
    names = preflight.listed_gpus() or [str(index) for index in range(gpus)]
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[index * width : (index + 1) * width])} for index in range(count)]


def nth_address(address: str, index: int) -> str:
    """Ports count up from a fixed one."""
    host, port = addresses.split(address)
    return addresses.join(host, port and port + index)


async def serve(arguments: list[str], name: str, groups: list[dict[str, str]], grpc: str, http: str) -> None:
    """Runs until cancelled, or until every replica has been given up."""
    supervisors = [Supervisor() for _ in groups]
    try:
        for index, (supervisor, env) in enumerate(zip(supervisors, groups, strict=True)):
            listeners = [f"--grpc={nth_address(grpc, index)}", f"--http={nth_address(http, index)}"]
            supervisor.restart_from_now_on()
            supervisor.start(f"{name}{index}", [*arguments, *listeners], env, log_dir=None)
        failures: set[str] = set()
        while len(failures) < len(supervisors):
            await asyncio.sleep(1)
            for failure in {failure for each in supervisors if (failure := each.failure())} - failures:
                log.error("gave up: %s", failure)
                failures.add(failure)
        raise BatonError("every replica kept exiting; their errors are above")
    finally:
        await asyncio.gather(*(asyncio.to_thread(each.stop) for each in supervisors))
