"""Puts all replicas to sleep and wakes them, so that a trainer can take turns with them on their GPUs."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

from baton.errors import BatonError, Code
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

    def sleep(self, seconds: float = 3600) -> None:
        """Returns when every replica has freed its memory. Replicas wake by themselves after `seconds`."""
        self._call("Sleep", coordinator_pb2.SleepRequest(seconds=seconds))

    def wake(self) -> None:
        """Returns when every replica has loaded the latest weights."""
        self._call("Wake", common_pb2.Empty())

    @contextlib.contextmanager
    def asleep(self) -> Iterator[None]:
        """Replicas sleep inside the `with` block. If this process dies, they wake after BATON_SLEEP_SECONDS."""
        lease = SleepLease(self)
        try:
            lease.take()
            yield
        finally:
            lease.end()

    def _call(self, method: str, request: Any) -> None:
        def call() -> None:
            with rpc.blocking_channel(self._address) as channel, rpc.calling(f"coordinator {self._address}"):
                stub = coordinator_pb2_grpc.CoordinatorStub(rpc.keyed(channel, self._keys))
                getattr(stub, method)(request, timeout=timeouts().startup + 2 * timeouts().control)

        tasks.retried(call, timeouts().reconnect, when=lambda error: error.code is Code.UNREACHABLE)


class SleepLease:
    """Keeps all replicas asleep: a thread renews the sleep request each time before it expires."""

    def __init__(self, fleet: FleetClient) -> None:
        self._fleet = fleet
        self._has_ended = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="baton-sleep", daemon=True)

    @property
    def seconds(self) -> float:
        return timeouts().sleep

    def take(self) -> None:
        self._renewing.start()
        self._fleet.sleep(self.seconds)

    def stop_renewing(self) -> None:
        self._has_ended.set()

    def end(self) -> None:
        self.stop_renewing()
        # The renewing thread must end first, or a late renewal would put the woken replicas back to sleep.
        self._renewing.join()
        self._fleet.wake()

    def _renew(self) -> None:
        while not self._has_ended.wait(self.seconds / 4):
            # One failed renewal is harmless, since the replicas' sleep lease lasts four renewal intervals.
            with contextlib.suppress(BatonError):
                self._fleet._call("Sleep", coordinator_pb2.SleepRequest(seconds=self.seconds, renewal=True))


class SleepOrders:
    """The latest order for the replicas to sleep or wake: its number, and when the sleep ends."""

    def __init__(self) -> None:
        self.number = 0
        self._ends_at = 0.0

    @property
    def seconds_left(self) -> float:
        return max(self._ends_at - time.monotonic(), 0)

    @property
    def is_asleep(self) -> bool:
        return self.seconds_left > 0

    @property
    def latest(self) -> common_pb2.SleepOrder:
        return common_pb2.SleepOrder(number=self.number, seconds=self.seconds_left)

    def give(self, seconds: float) -> common_pb2.SleepOrder:
        order = common_pb2.SleepOrder(number=max(self.number + 1, time.time_ns() // 1_000_000), seconds=seconds)
        self.adopt(order)
        return order

    def adopt(self, order: common_pb2.SleepOrder) -> bool:
        is_newer = order.number > self.number
        if is_newer:
            self.number = order.number
            self._ends_at = time.monotonic() + order.seconds
        return is_newer
