"""Whose turn it is on the GPUs, where replicas and trainer share them."""

import asyncio
from collections.abc import Awaitable, Callable

from baton import FleetClient, tasks
from baton.clients.fleet import SleepLease


class Turns:
    """Each call does nothing if the turn is that side's already, and runs to its end even if the caller leaves."""

    def __init__(self, coordinator: str) -> None:
        self._fleet = FleetClient(coordinator)
        self._lease: SleepLease | None = None
        self._one_at_a_time = asyncio.Lock()

    async def to_trainer(self) -> None:
        """Running requests go back to the balancer with their tokens, and go on in the replicas' next turn."""

        async def change() -> None:
            async with self._one_at_a_time:
                if self._lease is None:
                    self._lease = SleepLease(self._fleet)
                    await tasks.in_daemon_thread(self._lease.take)

        await tasks.uninterrupted(change())

    async def to_replicas(self, offload: Callable[[], Awaitable[None]]) -> None:
        async def change() -> None:
            async with self._one_at_a_time:
                if (lease := self._lease) is not None:
                    await offload()
                    self._lease = None
                    await tasks.in_daemon_thread(lease.end)

        await tasks.uninterrupted(change())

    def close(self) -> None:
        """It wakes nobody, since the run's replicas end with it."""
        if self._lease is not None:
            self._lease.let_lapse()
