"""A replica on Ray bundles. If its node is lost, Ray moves the bundles and the replica restarts there."""

import asyncio
import itertools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baton.cluster import ResourcePool, WorkerGroup
from baton.cluster.group import WorkerFailure
from baton.runtime import addresses, tasks
from baton.runtime.limits import timeouts
from baton_launcher.deploy.supervisor import Restart, Supervisor

log = logging.getLogger(__name__)


class PlacedReplica:
    """One replica as the launcher sees it: its reserved GPUs, and the supervisor that runs on their node."""

    def __init__(
        self, name: str, places: ResourcePool, command: Sequence[str], env: Mapping[str, str], logs: Path
    ) -> None:
        self._name = name
        self._places = places
        self._command = command
        self._env = env
        self._logs = logs
        self._group: WorkerGroup | None = None
        self._starts = itertools.count(1)
        self._restarting: asyncio.Task[None] | None = None
        self._may_restart = False
        self._failure: str | None = None

    async def start(self) -> None:
        """Starts a Ray worker on each of the replica's GPUs to reserve them. The first one launches the replica."""
        self._group = None
        seconds = 2 * timeouts().control
        group = WorkerGroup(self._places, Supervisor, name=f"replica {self._name}", distributed=False, env=self._env)
        try:
            await group.ready
            self._group = group
            gpus = sorted(await group.on_all("visible_gpus", seconds=seconds), key=lambda gpu: (len(gpu), gpu))
            listen = addresses.join(await group.on_first("node_host", seconds=seconds), 0)
            env: dict[str, str | None] = {}
            if self._places.places[0].has_gpu:
                env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "OMP_NUM_THREADS": None}
            number = next(self._starts)
            # A restarted replica takes a new id, since the coordinator may still list the old one.
            name = self._name if number == 1 else f"{self._name}-{number}"
            command = [*self._command, f"--grpc={listen}"]
            if number > 1:
                command.append(f"--replaces={self._name}")
            await group.on_first("start", name, command, env, self._logs, seconds=seconds)
            await group.on_first("listeners", seconds=timeouts().startup + seconds)
        except Exception:
            group.kill()
            raise

    async def restart_from_now_on(self) -> None:
        await self._call("restart_from_now_on")
        self._may_restart = True

    async def failure(self) -> str | None:
        if self._failure or (self._restarting and not self._restarting.done()):
            return self._failure
        try:
            cause: str | None = await self._call("failure")
        except WorkerFailure as error:
            if not (error.died and self._may_restart):
                return str(error)
            log.warning("replica %s lost its node or its Ray worker, and starts again when there is room", self._name)
            self._restarting = asyncio.create_task(self._restart())
            return None
        return cause

    async def restarts(self) -> list[Restart]:
        if self._restarting and not self._restarting.done():
            return []
        try:
            return await self._call("restarts") or []
        except WorkerFailure:
            return []

    async def stop(self) -> None:
        if self._restarting is not None:
            self._restarting.cancel()
        await self._call("stop")

    async def _restart(self) -> None:
        assert self._group is not None
        self._group.kill()
        try:
            # Until Ray has noticed that a node is gone, it puts new workers there, and they die.
            await tasks.retried(self.start, timeouts().startup, when=lambda error: error.died)
            await self.restart_from_now_on()
        except WorkerFailure as error:
            self._failure = f"replica {self._name} could not be placed again: {error}"

    async def _call(self, method: str) -> Any:
        return self._group and await self._group.on_first(method, seconds=2 * timeouts().control)
