"""Starts the ranks of a model (policy, critic, ...) in a Ray resource pool, or as one rank in the caller's process."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch.distributed as dist

from baton.cluster.group import WorkerFailure, WorkerGroup
from baton.cluster.pool import ResourcePool
from baton.errors import one_line
from baton.runtime import tasks
from baton.runtime.device import has_gpu, join_default_group
from baton_trainer.backend.device import keep_freed_memory
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.worker import RankWorker


class RankGroup(Protocol):
    """One model's ranks, on Ray or in this process. A call to them that fails raises `WorkerFailure`."""

    @property
    def ready(self) -> Awaitable[None]: ...

    def __len__(self) -> int: ...

    def on_all(self, method: str, *args: Any) -> Awaitable[list[Any]]: ...

    def on_each(self, method: str, shares: Sequence[Any], *args: Any) -> Awaitable[list[Any]]: ...

    def in_background(self, method: str, *args: Any) -> Awaitable[list[Any]]: ...

    def kill(self) -> None: ...


Launcher = Callable[[str, BackendSpec], RankGroup]


def on_ray(pools: Mapping[str, ResourcePool], coordinator: str, env: Mapping[str, str]) -> Launcher:
    def launch(role: str, spec: BackendSpec) -> RankGroup:
        pool = pools.get(role, pools["policy"])
        worker = f"{__name__}:worker_with_own_process"
        return WorkerGroup(pool, worker, role, spec, coordinator, name=role, env=env, background=True)

    return launch


def in_process(coordinator: str) -> Launcher:
    """Runs one rank for each role without Ray, so a crash of the rank also ends the caller."""
    return lambda role, spec: _InProcess(role, spec, coordinator)


def worker_with_own_process(role: str, spec: BackendSpec, coordinator: str) -> RankWorker:
    worker = RankWorker(role, spec, coordinator)
    # This call comes after the model has loaded, so that memory freed during loading still goes back to the OS.
    if not has_gpu():
        keep_freed_memory()
    return worker


class _InProcess:
    # All roles share one process group, so their calls must not overlap.
    _thread = ThreadPoolExecutor(1, "rank")

    def __init__(self, role: str, spec: BackendSpec, coordinator: str) -> None:
        self._role = role
        self._worker: RankWorker | None = None

        def build() -> None:
            if not dist.is_initialized():
                join_default_group(dist.HashStore(), 0, 1)
            self._worker = RankWorker(role, spec, coordinator)

        self.ready = self._submit(build)

    def __len__(self) -> int:
        return 1

    def on_all(self, method: str, *args: Any) -> Awaitable[list[Any]]:
        return self._submit(lambda: [getattr(self._worker, method)(*args)])

    def on_each(self, method: str, shares: Sequence[Any], *args: Any) -> Awaitable[list[Any]]:
        return self.on_all(method, *shares, *args)

    def in_background(self, method: str, *args: Any) -> Awaitable[list[Any]]:
        return self._submit(lambda: [getattr(self._worker, method)(*args)], tasks.in_daemon_thread)

    def kill(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            self._thread.submit(worker.close)

    def _submit(self, work: Callable[[], Any], start: Callable[[Any], object] = _thread.submit) -> Awaitable[Any]:
        def as_on_ray() -> Any:
            try:
                return work()
            except Exception as error:
                raise WorkerFailure(f"{self._role} rank 0: {one_line(error)}", died=self._worker is None) from error

        return tasks.submitted(as_on_ray, start)
