"""A group of Ray workers, one per rank of a resource pool, whose methods are called together.

Every call returns a future at once: block on `result()`, or `await` it. A rank runs its calls in order.
After a failure some ranks may be stuck in a collective, so a distributed group must then be killed.
"""

import concurrent.futures
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from baton.cluster.pool import GROUPS_PER_PLACE, ResourcePool
from baton.errors import BatonError, one_line
from baton.runtime import addresses
from baton.runtime.limits import timeouts
from baton.runtime.reaper import reap_descendants_on_exit
from baton.runtime.tasks import Pending, in_daemon_thread

if TYPE_CHECKING:
    from baton.cluster.batch import Batch

T = TypeVar("T")

_DEATH_NOTICE_SECONDS = 2
_BACKGROUND = "background"


class WorkerFailure(BatonError):
    """A call on a worker group failed on some rank, or was not answered in time."""

    def __init__(self, message: str, died: bool) -> None:
        super().__init__(message)
        self.died = died  # True if a worker's process died; False if it raised or the call timed out.


class WorkerGroup:
    """One worker on each place of a pool, and the calls that go to all of them or to one."""

    def __init__(
        self,
        pool: ResourcePool,
        worker: type | str,
        *args: Any,
        name: str = "worker",
        distributed: bool = True,
        env: Mapping[str, str] | None = None,
        background: bool = False,
    ) -> None:
        """Builds `worker(*args)` on every rank; `worker` may be `module:Class`. `self.ready` resolves when all exist.

        With `distributed`, the workers form their own default `torch.distributed` group.
        With `background`, each worker has a second thread for calls made with `in_background`.
        """
        import ray

        self._name = name
        remote: Any = ray.remote
        actor = remote(concurrency_groups={_BACKGROUND: 1})(Host) if background else remote(Host)
        self._actors = [actor.options(**place.actor_options()).remote(dict(env or {})) for place in pool.places]
        store = self._actors[0].open_store.remote() if distributed else None
        builds = [host.build.remote(store, rank, len(self), worker, *args) for rank, host in enumerate(self._actors)]
        hint = f"; it cannot start if {GROUPS_PER_PLACE} other groups live on its places"
        self.ready = self._gather(builds, timeouts().startup, lambda _: None, hint)

    def __len__(self) -> int:
        return len(self._actors)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def on_all(self, method: str, *args: Any, seconds: float | None = None) -> Pending[list[Any]]:
        return self._gather([actor.call.remote(method, *args) for actor in self._actors], seconds, list)

    def in_background(self, method: str, *args: Any) -> Pending[list[Any]]:
        """Runs `method` on each rank's background thread. Collectives in it need a separate process group."""
        calls = [actor.call.options(concurrency_group=_BACKGROUND).remote(method, *args) for actor in self._actors]
        return self._gather(calls, None, list)

    def on_first(self, method: str, *args: Any, seconds: float | None = None) -> Pending[Any]:
        return self._gather([self._actors[0].call.remote(method, *args)], seconds, lambda results: results[0])

    def on_each(
        self, method: str, shares: Sequence[Any], *args: Any, seconds: float | None = None
    ) -> Pending[list[Any]]:
        """Calls `method(shares[r], *args)` on each rank r."""
        return self._gather(self._distribute(method, shares, args), seconds, list)

    def on_batch(self, method: str, batch: "Batch", *args: Any, seconds: float | None = None) -> "Pending[Batch]":
        """Each rank gets a share of the rows, possibly empty, and returns a Batch. The results are joined in order."""
        from baton.cluster.batch import Batch

        def join(results: list[Any]) -> Batch:
            if not all(isinstance(result, Batch) for result in results):
                raise ValueError(f"{method} must return a Batch on every rank")
            return Batch.join(results)

        return self._gather(self._distribute(method, batch.split(len(self)), args), seconds, join)

    def kill(self) -> None:
        import ray

        for actor in self._actors:
            ray.kill(actor)

    def _distribute(self, method: str, shares: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        if len(shares) != len(self):
            raise ValueError(f"{method}: got {len(shares)} shares for {len(self)} ranks")
        return [actor.call.remote(method, share, *args) for actor, share in zip(self._actors, shares, strict=True)]

    def _gather(
        self, calls: list[Any], seconds: float | None, finish: Callable[[list[Any]], T], hint: str = ""
    ) -> Pending[T]:
        from ray.exceptions import RayActorError

        futures = [call.future() for call in calls]
        seconds = seconds or timeouts().trainer

        def wait() -> T:
            done, pending = concurrent.futures.wait(futures, seconds, concurrent.futures.FIRST_EXCEPTION)
            if pending and any(future.exception() for future in done):
                # When a rank dies, Ray may report the other ranks' errors first, so wait briefly to learn of the death.
                done, pending = concurrent.futures.wait(futures, _DEATH_NOTICE_SECONDS)
            errors = []
            for rank, future in enumerate(futures):
                error = future.exception() if future in done else None
                if error is not None:
                    errors.append((rank, error))
            for rank, error in errors:
                if isinstance(error, RayActorError):
                    raise WorkerFailure(f"{self._name} rank {rank} died", died=True) from error
            for rank, error in errors:
                cause = one_line(getattr(error, "cause", error))
                raise WorkerFailure(f"{self._name} rank {rank}: {cause}", died=False) from error
            if pending:
                raise WorkerFailure(f"{self._name} did not answer within {seconds:g} s{hint}", died=False)
            return finish([future.result() for future in futures])

        return in_daemon_thread(wait)


def bind_gloo_to(host: str) -> None:
    """Makes this process's gloo groups listen on the interface that has this address, unless the user named one.

    By itself gloo takes the address of the host name. That is often 127.0.1.1, which no other node can reach.
    """
    interface = addresses.interface_of(host)
    if interface is not None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class Host:
    """The Ray actor that holds one worker of a group."""

    def __init__(self, env: Mapping[str, str]) -> None:
        os.environ.update(env)
        reap_descendants_on_exit()
        self._failure: Exception | None = None

    def open_store(self) -> str:
        import ray

        from baton.runtime.device import host_store

        host = ray.util.get_node_ip_address()
        self._store = host_store(host, timeouts().startup)
        return addresses.join(host, self._store.port)

    def build(self, store: str | None, rank: int, size: int, worker: type | str, *args: Any) -> None:
        try:
            if store is not None:
                import ray

                from baton.runtime.device import connect_store, join_default_group

                bind_gloo_to(ray.util.get_node_ip_address())
                join_default_group(connect_store(store, timeouts().startup) if rank else self._store, rank, size)
            self._worker = (pkgutil.resolve_name(worker) if isinstance(worker, str) else worker)(*args)
        except Exception as error:
            self._failure = error
            raise

    def call(self, method: str, *args: Any) -> Any:
        if self._failure is not None:
            raise self._failure
        return getattr(self._worker, method)(*args)
