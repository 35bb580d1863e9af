"""Orders the replicas to sleep (free their GPU memory) or to wake, and waits until all have done so."""

import asyncio
import contextlib
import math

from baton.clients.fleet import SleepOrders
from baton.errors import BatonError, Code, invalid
from baton.runtime.limits import timeouts
from baton.types import ReplicaState
from baton.v1 import common_pb2
from baton_coordinator.roster import ReplicaRecord, Roster


class FleetSleep:
    """Gives the replicas each order to sleep or wake, and waits for them to follow it."""

    def __init__(self, roster: Roster) -> None:
        self.orders = SleepOrders()
        self._roster = roster

    async def sleep(self, seconds: float, is_renewal: bool) -> None:
        """Orders the replicas to sleep, and waits for them unless the order is a renewal.

        A replica that has stopped sending heartbeats is not waited for, though it may still hold its memory.
        """
        if not (math.isfinite(seconds) and seconds > 0):
            raise invalid(f"a sleep must last a positive number of seconds, not {seconds:g}")
        order = self.orders.give(seconds)
        if not is_renewal:
            await self._execute(order)

    async def wake(self) -> None:
        await self._execute(self.orders.give(0))

    async def _execute(self, order: common_pb2.SleepOrder) -> None:
        roster = self._roster
        to_sleep = order.seconds > 0

        async def tell(replica: ReplicaRecord) -> None:
            """Sends the sleep or wake order now, since waiting for the next heartbeat would leave the GPU idle."""
            with contextlib.suppress(BatonError):
                await roster.ask(replica, replica.weights.OrderSleep(order, timeout=timeouts().control))

        def pending() -> list[str]:
            replicas = roster.replicas.items()
            return [name for name, replica in replicas if replica.alive and not has_followed(replica.status)]

        def has_followed(status: common_pb2.ReplicaStatus) -> bool:
            is_done = status.asleep if to_sleep else not status.asleep and status.state != ReplicaState.SLEEPING
            return is_done and status.sleep_order >= order.number

        def is_overruled() -> bool:
            return self.orders.is_asleep != to_sleep

        await asyncio.gather(*map(tell, roster.replicas.values()))
        await roster.changed.until(lambda: not pending() or is_overruled(), timeouts().startup)
        verb = "sleep" if to_sleep else "wake"
        if is_overruled():
            raise BatonError(f"the order to {verb} ran out or was overruled before it was followed", Code.SUPERSEDED)
        late = pending()
        if late:
            raise BatonError(f"replica {late[0]} did not {verb} within {timeouts().startup:g} s", Code.NO_REPLICA)
