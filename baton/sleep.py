"""The latest order to sleep or wake, as the coordinator and each replica keep it.

They tell each other in every heartbeat, and the highest number wins. So the order outlives any one of them. A sleep has
an end, which its owner puts off for as long as it lives.
"""

import time

from baton.v1 import common_pb2


class SleepOrders:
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
        self.hear(order)
        return order

    def hear(self, order: common_pb2.SleepOrder) -> bool:
        """Whether it is news."""
        if is_news := order.number > self.number:
            self.number, self._ends_at = order.number, time.monotonic() + order.seconds
        return is_news
