"""One worker object on each place of a pool, called together.

After a WorkerFailure some ranks may be stuck in a collective, so the group is fit only for `kill`.
"""

import asyncio
import os
import pkgutil
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

import ray

from baton import addresses
from baton.cluster.pool import ResourcePool
from baton.errors import BatonError, one_line
from baton.process.reaper import reap_descendants_on_exit
from baton.timeouts import timeouts

_DEATH_NOTICE_SECONDS = 2


class WorkerFailure(BatonError):
    def __init__(self, message: str, died: bool) -> None:
        super().__init__(message)
        self.died = died  # Else a worker raised, or the call missed its deadline.


class _Host:
    """The Ray actor that holds a worker."""

    def __init__(self, env: Mapping[str, str]) -> None:
        os.environ.update(env)
        reap_descendants_on_exit()

    def open_store(self) -> str:
        from baton.rendezvous import host_store

        host = ray.util.get_node_ip_address()
        self._store = host_store(host, timeouts().startup)
        return addresses.join(host, self._store.port)

    def join(self, store: str, rank: int, size: int) -> None:
        from baton.rendezvous import dial_store, join_default_group

        join_default_group(dial_store(store, timeouts().startup) if rank else self._store, rank, size)

    def build(self, target: str, *args: Any) -> None:
        self._worker = pkgutil.resolve_name(target)(*args)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)


class WorkerGroup:
    def __init__(self, name: str, pool: ResourcePool, env: Mapping[str, str]) -> None:
        self.name = name
        actor: Any = ray.remote(_Host)
        self._actors = [actor.options(**place.actor_options()).remote(dict(env)) for place in pool.places]

    def __len__(self) -> int:
        return len(self._actors)

    async def start(self, target: str, *args: Any, distributed: bool = False) -> None:
        """Builds `module:Class` on every rank, inside a `torch.distributed` group of their own if asked."""
        seconds = timeouts().startup
        if distributed:
            [store] = await self._gather([self._actors[0].open_store.remote()], seconds)
            await self._gather([a.join.remote(store, rank, len(self)) for rank, a in enumerate(self._actors)], seconds)
        await self._gather([actor.build.remote(target, *args) for actor in self._actors], seconds)

    async def on_all(self, method: str, *args: Any, seconds: float) -> list[Any]:
        return await self._gather([actor.call.remote(method, *args) for actor in self._actors], seconds)

    async def on_first(self, method: str, *args: Any, seconds: float) -> Any:
        return (await self._gather([self._actors[0].call.remote(method, *args)], seconds))[0]

    async def on_each(self, method: str, shares: Sequence[Any], *args: Any, seconds: float) -> list[Any]:
        """Rank r gets `shares[r]`, then `args`."""
        pairs = zip(self._actors, shares, strict=True)
        return await self._gather([actor.call.remote(method, share, *args) for actor, share in pairs], seconds)

    def kill(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    async def _gather(self, calls: Sequence[Awaitable[Any]], seconds: float) -> list[Any]:
        futures = [asyncio.ensure_future(call) for call in calls]
        try:
            done, pending = await asyncio.wait(futures, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
            if pending and any(future.exception() for future in done):
                # One rank's death makes the others raise, and Ray may tell us of theirs first.
                done, pending = await asyncio.wait(futures, timeout=_DEATH_NOTICE_SECONDS)
            errors = [(futures.index(future), error) for future in done if (error := future.exception())]
        finally:
            for future in futures:
                future.cancel()
        for rank, error in errors:
            if isinstance(error, ray.exceptions.RayActorError):
                raise WorkerFailure(f"{self.name} rank {rank} died", died=True) from error
        for rank, error in errors:
            cause = one_line(getattr(error, "cause", error))
            raise WorkerFailure(f"{self.name} rank {rank}: {cause}", died=False) from error
        if pending:
            raise WorkerFailure(f"{self.name} did not answer within {seconds:g} s", died=False)
        return [future.result() for future in futures]
