"""Puts replicas to sleep and wakes them, so that a trainer can take turns with them on their GPUs."""

import contextlib
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any

from baton.errors import BatonError, Code, invalid
from baton.runtime import addresses, rpc, tasks
from baton.runtime.access import Keys
from baton.runtime.limits import timeouts
from baton.v1 import common_pb2, coordinator_pb2, coordinator_pb2_grpc


class FleetClient:
    """A blocking client. `key` is the control key; by default, `BATON_CONTROL_KEY`."""

    def __init__(self, coordinator: str, *, key: str | None = None) -> None:
        addresses.split(coordinator)
        self._address = coordinator
        self._keys = Keys.of_caller(key)

    def sleep(self, seconds: float = 3600, *, replicas: Collection[str] | None = None) -> None:
        """Returns when the replicas with these ids, by default all, have freed their memory.

        The others take over their requests. The sleepers wake by themselves after `seconds`.
        """
        self._call("Sleep", coordinator_pb2.SleepRequest(seconds=seconds, replicas=_listed(replicas)))

    def wake(self) -> None:
        """Returns when every replica that slept has loaded the latest weights."""
        self._call("Wake", common_pb2.Empty())

    @contextlib.contextmanager
    def asleep(self, *, replicas: Collection[str] | None = None) -> Iterator[None]:
        """Replicas sleep inside the `with` block. If this process dies, they wake after BATON_SLEEP_SECONDS."""
        lease = SleepLease(self, replicas)
        try:
            lease.take()
            yield
        finally:
            lease.end()

    def _call(self, method: str, request: Any) -> None:
        def call() -> None:
            self._call_once(method, request, timeouts().startup + 2 * timeouts().control)

        tasks.retried(call, timeouts().reconnect, when=lambda error: error.code is Code.UNREACHABLE)

    def _call_once(self, method: str, request: Any, seconds: float) -> None:
        with rpc.blocking_channel(self._address) as channel, rpc.calling(f"coordinator {self._address}"):
            stub = coordinator_pb2_grpc.CoordinatorStub(rpc.keyed(channel, self._keys))
            getattr(stub, method)(request, timeout=seconds)


def _listed(replicas: Collection[str] | None) -> list[str]:
    """Returns the ids as an order holds them. There, an empty list means every replica."""
    if replicas is None:
        return []
    if isinstance(replicas, str) or not replicas or not all(isinstance(name, str) and name for name in replicas):
        raise invalid(f"replicas must be a list of one or more ids, or None for all, not {replicas!r}")
    return list(replicas)


class SleepLease:
    """Keeps the replicas with these ids, by default all, asleep: a thread repeats the order before it expires."""

    def __init__(self, fleet: FleetClient, replicas: Collection[str] | None = None) -> None:
        self._fleet = fleet
        self._replicas = _listed(replicas)
        self._has_ended = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="baton-sleep", daemon=True)

    @property
    def seconds(self) -> float:
        return timeouts().sleep

    def take(self) -> None:
        self._renewing.start()
        self._fleet.sleep(self.seconds, replicas=self._replicas or None)

    def stop_renewing(self) -> None:
        self._has_ended.set()

    def end(self) -> None:
        self.stop_renewing()
        # The renewing thread must end first, or a late renewal would put the woken replicas back to sleep.
        self._renewing.join()
        self._fleet.wake()

    def _renew(self) -> None:
        """Renews as often as a heartbeat, so that a new coordinator has the order before it answers any replica."""
        request = coordinator_pb2.SleepRequest(seconds=self.seconds, renewal=True, replicas=self._replicas)
        while not self._has_ended.wait(min(self.seconds / 4, timeouts().heartbeat_interval)):
            # One failed renewal is harmless, since the order lasts for at least four intervals.
            with contextlib.suppress(BatonError):
                self._fleet._call_once("Sleep", request, timeouts().control)


def is_named(replica: common_pb2.ReplicaStatus, names: Collection[str]) -> bool:
    """Whether an order with these names is for the replica. One with no names is for all."""
    return not names or replica.id in names or (bool(replica.replaces) and replica.replaces in names)


class SleepOrders:
    """The latest order for the replicas to sleep or wake: its number, whom it names, and when the sleep ends."""

    def __init__(self) -> None:
        self.number = 0
        self.replicas: list[str] = []
        self._ends_at = 0.0

    @property
    def seconds_left(self) -> float:
        return max(self._ends_at - time.monotonic(), 0)

    @property
    def is_asleep(self) -> bool:
        return self.seconds_left > 0

    @property
    def latest(self) -> common_pb2.SleepOrder:
        return common_pb2.SleepOrder(number=self.number, seconds=self.seconds_left, replicas=self.replicas)

    def keeps_asleep(self, replica: common_pb2.ReplicaStatus) -> bool:
        return self.is_asleep and is_named(replica, self.replicas)

    def give(self, seconds: float, replicas: Collection[str] = ()) -> common_pb2.SleepOrder:
        number = max(self.number + 1, time.time_ns() // 1_000_000)
        order = common_pb2.SleepOrder(number=number, seconds=seconds, replicas=replicas)
        self.adopt(order)
        return order

    def adopt(self, order: common_pb2.SleepOrder) -> bool:
        is_newer = order.number > self.number
        if is_newer:
            self.number = order.number
            self.replicas = list(order.replicas)
            self._ends_at = time.monotonic() + order.seconds
        return is_newer
