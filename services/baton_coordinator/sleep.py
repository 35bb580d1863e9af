"""Orders replicas to sleep (free their GPU memory) or to wake, and waits until they have done so."""

import asyncio
import contextlib
import math
from collections.abc import Collection

from baton.clients.fleet import SleepOrders, is_named
from baton.errors import BatonError, Code, invalid
from baton.runtime import tasks
from baton.runtime.limits import timeouts
from baton.types import ReplicaState
from baton.v1 import common_pb2
from baton_coordinator.roster import ReplicaRecord, Roster


class FleetSleep:
    """Gives the replicas each order to sleep or wake, and waits for those that it concerns to follow it."""

    def __init__(self, roster: Roster) -> None:
        self.orders = SleepOrders()
        self._roster = roster

    def renew(self, seconds: float, replicas: Collection[str]) -> None:
        """The replicas hear of it with their next heartbeats."""
        _require_positive(seconds)
        self.orders.give(seconds, replicas)

    async def sleep(self, seconds: float, replicas: Collection[str]) -> None:
        """Orders the named replicas to sleep, or all if none is named, and waits for them.

        A replica that has stopped sending heartbeats is not waited for, though it may still hold its memory. A name
        that no replica has is kept, since one may be on its way back.
        """
        _require_positive(seconds)
        await self._execute(self.orders.give(seconds, replicas))

    async def wake(self) -> None:
        await self._execute(self.orders.give(0, self.orders.replicas))

    async def _execute(self, order: common_pb2.SleepOrder) -> None:
        roster = self._roster
        to_sleep = order.seconds > 0

        def pending() -> list[str]:
            replicas = roster.replicas.items()
            return [name for name, replica in replicas if replica.alive and not _has_followed(replica.status, order)]

        def is_overruled() -> bool:
            has_other_names = set(self.orders.replicas) != set(order.replicas)
            return self.orders.is_asleep != to_sleep or (to_sleep and has_other_names)

        # A replica that the order does not concern is told too, so that it can repeat it. It holds up nobody.
        async with tasks.background(self._tell_all(order)):
            await roster.changed.until(lambda: not pending() or is_overruled(), timeouts().startup)
        verb = "sleep" if to_sleep else "wake"
        if is_overruled():
            raise BatonError(f"the order to {verb} ran out or was overruled before it was followed", Code.SUPERSEDED)
        late = pending()
        if late:
            raise BatonError(f"replica {late[0]} did not {verb} within {timeouts().startup:g} s", Code.NO_REPLICA)

    async def _tell_all(self, order: common_pb2.SleepOrder) -> None:
        """Sends the order now, since waiting for the next heartbeat would leave the GPUs idle."""

        async def tell(replica: ReplicaRecord) -> None:
            with contextlib.suppress(BatonError):
                await self._roster.ask(replica, replica.weights.OrderSleep(order, timeout=timeouts().control))

        await asyncio.gather(*map(tell, self._roster.replicas.values()))


def _has_followed(status: common_pb2.ReplicaStatus, order: common_pb2.SleepOrder) -> bool:
    """An order to wake has the names of the sleep that it ends."""
    is_concerned = is_named(status, order.replicas)
    if is_concerned and status.sleep_order < order.number:
        return False
    if order.seconds > 0:
        return status.asleep or not is_concerned
    return not status.asleep and status.state != ReplicaState.SLEEPING


def _require_positive(seconds: float) -> None:
    if not (math.isfinite(seconds) and seconds > 0):
        raise invalid(f"a sleep must last a positive number of seconds, not {seconds:g}")
