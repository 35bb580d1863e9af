"""Holds a publisher's lease on one weight update, from the coordinator's Begin call to its Commit."""

import contextlib
import threading
import time
from collections.abc import Iterable
from typing import Any, Self

import grpc

from baton.errors import BatonError, Code
from baton.runtime import rpc, tasks
from baton.runtime.limits import timeouts
from baton.v1 import common_pb2, coordinator_pb2, coordinator_pb2_grpc


class Renewals:
    """Lets any rank report an update's progress, so that the coordinator does not cancel it as idle."""

    def __init__(self, channel: grpc.Channel, version: int) -> None:
        self._stub = coordinator_pb2_grpc.CoordinatorStub(channel)
        self._id = coordinator_pb2.UpdateId(version=version)
        self._interval = timeouts().heartbeat_interval
        self._renewed_at = time.monotonic()
        self._call: Any = None

    def note_progress(self) -> None:
        if time.monotonic() - self._renewed_at > self._interval:
            self._renewed_at = time.monotonic()
            self._call = self._stub.Renew.future(self._id, timeout=timeouts().control)


class UpdateSession:
    """Rank 0's lease on one update. Closing it before the commit cancels the update."""

    def __init__(self, channel: grpc.Channel, address: str, exclude: Iterable[str]) -> None:
        self._stub = coordinator_pb2_grpc.CoordinatorStub(channel)
        self._peer = f"coordinator {address}"
        self._committed = False
        self._wait_for_coordinator(address)
        self._begin: Any = self._stub.Begin(coordinator_pb2.BeginRequest(exclude=exclude))
        # The Begin stream stays open for the whole update, so a timer limits the wait for its first message.
        deadline = threading.Timer(timeouts().replica_wait + 2 * timeouts().control, self._begin.cancel)
        deadline.start()
        try:
            with rpc.calling(self._peer):
                self.plan: coordinator_pb2.UpdatePlan = next(self._begin)
        finally:
            deadline.cancel()
        self._id = coordinator_pb2.UpdateId(version=self.plan.version)
        self._renewals = Renewals(channel, self.plan.version)

    def _wait_for_coordinator(self, address: str) -> None:
        """Retries until the coordinator answers, since a missed gRPC keep-alive can fail a call early."""
        seconds = timeouts().reconnect
        deadline = time.monotonic() + seconds

        def ask() -> None:
            with rpc.calling(f"begin: within {seconds:g} s, the coordinator at {address}"):
                self._stub.Status(common_pb2.Empty(), wait_for_ready=True, timeout=max(deadline - time.monotonic(), 0))

        tasks.retried(ask, seconds, when=lambda error: error.retryable and time.monotonic() < deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._committed:
            # Closing the Begin stream would cancel the update too, but an immediate retry could arrive before that.
            with contextlib.suppress(grpc.RpcError):
                self._stub.Cancel(self._id, timeout=timeouts().control)
        self._begin.cancel()

    def note_progress(self) -> None:
        if self._begin.done():
            message = f"stage: update {self.plan.version} ended early: it expired, or the coordinator went away"
            raise BatonError(message, Code.SUPERSEDED)
        self._renewals.note_progress()

    def commit(self, request: coordinator_pb2.CommitRequest) -> common_pb2.UpdateReport:
        self.note_progress()
        self._committed = True
        seconds = 2 * timeouts().load + timeouts().drain + 3 * timeouts().control
        try:
            return self._stub.Commit(request, timeout=seconds)
        except grpc.RpcError as rpc_error:
            error = rpc.to_baton_error(rpc_error, self._peer)
        if error.code is Code.UNREACHABLE:
            message = f"commit: the outcome of update {self.plan.version} is unknown: {error}"
            raise BatonError(message, Code.OUTCOME_UNKNOWN)
        raise error
