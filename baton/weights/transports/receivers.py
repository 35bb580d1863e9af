"""The publisher's calls to the replicas of one update. A replica that fails is dropped."""

import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from baton.errors import BatonError, Code, one_line
from baton.runtime import rpc
from baton.runtime.access import Keys
from baton.runtime.limits import timeouts
from baton.v1 import weights_pb2, weights_pb2_grpc

Calls = Iterable[tuple[weights_pb2.Receiver, Any]]


class Receivers:
    """The replicas of the update under way, a channel to each, and why any was dropped."""

    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.version = 0
        self.is_last_try = False
        self.dropped: dict[str, str] = {}
        self._all: list[weights_pb2.Receiver] = []
        self._channels: dict[str, grpc.Channel] = {}

    @property
    def live(self) -> list[weights_pb2.Receiver]:
        return self.still_live(self._all)

    def still_live(self, receivers: Iterable[weights_pb2.Receiver]) -> list[weights_pb2.Receiver]:
        return [receiver for receiver in receivers if receiver.id not in self.dropped]

    def start(self, version: int, receivers: Iterable[weights_pb2.Receiver], is_last_try: bool) -> None:
        self.version = version
        self._all = list(receivers)
        self.is_last_try = is_last_try
        wanted = {receiver.address for receiver in self.live}
        for address in self._channels.keys() - wanted:
            self._channels.pop(address).close()
        for address in wanted - self._channels.keys():
            self._channels[address] = rpc.blocking_channel(address)

    def close(self) -> None:
        self.start(0, [], False)

    def require(self, ids: Iterable[str]) -> None:
        """Raises if one of the replicas `ids` has failed, since others on its node get their weights through it."""
        for lost in self.dropped.keys() & ids:
            raise BatonError(f"replica {lost}, which receives for its node: {self.dropped[lost]}", Code.TRANSFER_FAILED)

    def ask_any(self, method: str, request: Any, timeout: float) -> Any:
        # A replica that fails is dropped, so the loop tries the next. `call_each` raises when none is left.
        while True:
            answers = self.call_each(method, [(self.live[0], request)], timeout)
            if answers:
                return answers.popitem()[1]

    def call_each(self, method: str, calls: Calls, timeout: float) -> dict[str, Any]:
        """Calls the replicas and returns their answers by id. Drops failed replicas; raises if none is left."""
        answers = {}
        retry_cause = None
        for receiver, call in self._start_calls(method, calls, timeout):
            error = call.exception()
            if error is None:
                answers[receiver.id] = call.result()
                continue
            cause = rpc.to_baton_error(error, "it")
            if cause.code is Code.TRANSFER_FAILED and not self.is_last_try:
                # A failed transfer may be the sender's fault, so the update is retried and this replica is not dropped.
                retry_cause = f"stage: replica {receiver.id}: {cause}"
            else:
                self._drop(receiver, error)
        if retry_cause:
            raise BatonError(retry_cause, Code.TRANSFER_FAILED)
        self._require_one()
        return answers

    def call_together(
        self,
        method: str,
        requests: Calls,
        timeout: float,
        own_part: Callable[[], None],
        interrupt: Callable[[], None],
        while_waiting: Callable[[], None] = lambda: None,
    ) -> None:
        """Sends RPCs that make replicas join a collective, while the function `own_part` joins it from this side.

        The first failure cancels every RPC and runs `interrupt`, which must make `own_part` return.
        """
        ended: queue.SimpleQueue[tuple[weights_pb2.Receiver | None, Any]] = queue.SimpleQueue()

        def run_own_part() -> None:
            try:
                own_part()
                ended.put((None, None))
            except Exception as error:
                ended.put((None, error))

        def report(receiver: weights_pb2.Receiver) -> Callable[[Any], None]:
            return lambda call: None if call.cancelled() else ended.put((receiver, call.exception()))

        calls = self._start_calls(method, requests, timeout)
        for called, call in calls:
            call.add_done_callback(report(called))
        thread = threading.Thread(target=run_own_part, daemon=True)
        thread.start()
        try:
            unfinished = len(calls) + 1
            while unfinished:
                try:
                    receiver, error = ended.get(timeout=timeouts().heartbeat_interval)
                except queue.Empty:
                    while_waiting()
                    continue
                self._check_member(receiver, error)
                unfinished -= 1
        except BaseException:
            for _, call in calls:
                call.cancel()
            interrupt()
            raise
        finally:
            thread.join()

    def _check_member(self, receiver: weights_pb2.Receiver | None, error: Any) -> None:
        if error is None:
            return
        if receiver is None:
            raise BatonError(f"stage: the publisher's helper failed: {one_line(error)}", Code.TRANSFER_FAILED)
        cause = rpc.to_baton_error(error, "it")
        # One failure in a collective fails every participant, so only an unreachable replica is blamed and dropped.
        if cause.code is Code.UNREACHABLE and error.code() is grpc.StatusCode.UNAVAILABLE:
            self._drop(receiver, error)
        raise BatonError(f"stage: replica {receiver.id}: {cause}", Code.TRANSFER_FAILED)

    def _start_calls(self, method: str, calls: Calls, timeout: float) -> list[tuple[weights_pb2.Receiver, Any]]:
        return [
            (receiver, self._method(receiver, method).future(request, timeout=timeout))
            for receiver, request in calls
            if receiver.id not in self.dropped
        ]

    def _method(self, receiver: weights_pb2.Receiver, method: str) -> Any:
        return getattr(weights_pb2_grpc.WeightsStub(rpc.keyed(self._channels[receiver.address], self._keys)), method)

    def _drop(self, receiver: weights_pb2.Receiver, error: grpc.RpcError) -> None:
        self.dropped[receiver.id] = f"stage: {rpc.to_baton_error(error, 'it')}"

    def _require_one(self) -> None:
        if not self.live:
            causes = "; ".join(f"replica {name}: {cause}" for name, cause in self.dropped.items())
            raise BatonError(f"every replica dropped out of the update: {causes}", Code.TRANSFER_FAILED)
