"""Several copies of one service under one command: `baton rollout --replicas` and `baton balancer --workers`."""

import asyncio
import contextlib
import logging
import tempfile
from collections.abc import AsyncIterator

from baton.errors import BatonError
from baton.runtime import addresses, tasks
from baton.runtime.events import announce
from baton_launcher.deploy.supervisor import Supervisor
from baton_launcher.machine import preflight
from baton_launcher.machine.hardware import listed_gpus

log = logging.getLogger(__name__)


def gpu_groups(replicas: str, width: int, gpus: int) -> list[dict[str, str]]:
    """Returns each replica's CUDA_VISIBLE_DEVICES. `replicas` is a count, or `auto` for as many as fit."""
    if replicas != "auto" and not (replicas.isdecimal() and 0 < int(replicas) <= 1024):
        raise ValueError(f"--replicas must be auto or a number from 1 to 1024, not {replicas!r}")
    count = max(gpus // width, 1) if replicas == "auto" else int(replicas)
    preflight.check_replicas(count, width, gpus)
    if not gpus:
        return [{} for _ in range(count)]
    names = listed_gpus() or [str(index) for index in range(gpus)]
    return [{"CUDA_VISIBLE_DEVICES": ",".join(names[index * width : (index + 1) * width])} for index in range(count)]


def nth_address(address: str, index: int) -> str:
    host, port = addresses.split(address)
    return addresses.join(host, port + index if port else 0)


async def serve_replicas(arguments: list[str], name: str, groups: list[dict[str, str]], grpc: str, http: str) -> None:
    async with _supervised(len(groups)) as supervisors:
        for index, (supervisor, env) in enumerate(zip(supervisors, groups, strict=True)):
            listeners = [f"--grpc={nth_address(grpc, index)}", f"--http={nth_address(http, index)}"]
            supervisor.restart_from_now_on()
            supervisor.start(f"{name}{index}", [*arguments, *listeners], env, logs=None)
        await _until_all_fail(supervisors, "replica")


async def serve_balancer_workers(arguments: list[str], count: int, grpc: str, http: str) -> None:
    """The kernel spreads the connections to each port over the workers."""
    with (
        addresses.reserved(grpc) as grpc,
        addresses.reserved(http) as http,
        tempfile.TemporaryDirectory(prefix="baton-workers-") as folder,
    ):
        async with _supervised(count) as supervisors:
            for index, supervisor in enumerate(supervisors):
                own = [f"--grpc={grpc}", f"--http={http}", f"--workers={count}", f"--worker-of={folder}/{index}"]
                supervisor.start(f"worker {index}", [*arguments, *own], {}, logs=None)
            for supervisor in supervisors:
                await tasks.in_daemon_thread(supervisor.listeners)
                supervisor.restart_from_now_on()
            announce("balancer", grpc=grpc, http=http)
            await _until_all_fail(supervisors, "worker")


@contextlib.asynccontextmanager
async def _supervised(count: int) -> AsyncIterator[list[Supervisor]]:
    supervisors = [Supervisor() for _ in range(count)]
    try:
        yield supervisors
    finally:
        await asyncio.gather(*(asyncio.to_thread(supervisor.stop) for supervisor in supervisors))


async def _until_all_fail(supervisors: list[Supervisor], kind: str) -> None:
    failures: set[str] = set()
    while len(failures) < len(supervisors):
        await asyncio.sleep(1)
        for supervisor in supervisors:
            failure = supervisor.failure()
            if failure and failure not in failures:
                log.error("gave up: %s", failure)
                failures.add(failure)
    raise BatonError(f"every {kind} kept exiting; their errors are above")
