"""Waiting for services that were just started."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from baton import BatonError, RolloutClient
from baton.errors import Code
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton.types import ReplicaState

_POLL_SECONDS = 0.25
_REMINDER_SECONDS = 15


async def until_serving(address: str, count: int, failure: Callable[[], Awaitable[str | None]]) -> None:
    """Waits until `count` replicas serve behind `address`. Raises as soon as `failure` returns a cause."""
    seconds = 2 * timeouts().startup  # The wait is doubled so that a replica's own, clearer timeout error comes first.

    async def check() -> None:
        cause = await failure()
        if cause:
            raise BatonError(cause)
        replicas = (await client.status())["replicas"]
        for replica in replicas:
            if replica["state"] == ReplicaState.QUARANTINED:
                raise BatonError(f"replica {replica['id']} cannot serve: {replica['quarantine']}")
        if sum(replica["state"] == ReplicaState.SERVING for replica in replicas) < count:
            seen = ", ".join(f"{replica['id']} is {replica['state']}" for replica in replicas)
            seen = seen or "none has registered"
            raise BatonError(f"the replicas did not serve within {seconds:g} s: {seen}", Code.NO_REPLICA)

    async with RolloutClient(address) as client:
        await tasks.retried(check, seconds, pause=_POLL_SECONDS)


@contextlib.asynccontextmanager
async def show_progress(part: str) -> AsyncIterator[None]:
    began = time.monotonic()

    async def remind() -> None:
        while True:
            await asyncio.sleep(_REMINDER_SECONDS)
            print(f"still starting {part}, after {time.monotonic() - began:.0f} s", flush=True)

    print(f"starting {part}", flush=True)
    async with tasks.background(remind()):
        yield
    print(f"started {part} in {time.monotonic() - began:.0f} s", flush=True)
