"""The one stream between a balancer and a replica.

The link judges the replica by itself: a broken stream or a silent one is a lost replica, with or
without a coordinator.
"""

import asyncio
import logging
from typing import Protocol

import grpc

from baton import rpc, tasks
from baton.timeouts import timeouts
from baton.types import ReplicaState
from baton.v1 import common_pb2, rollout_pb2, rollout_pb2_grpc

log = logging.getLogger(__name__)
Stream = grpc.aio.StreamStreamCall[rollout_pb2.BalancerFrame, rollout_pb2.ReplicaFrame]


class LinkListener(Protocol):
    def on_progress(self, progress: rollout_pb2.Progress) -> None: ...

    def on_backend_lost(self, backend: "Link", cause: str) -> None: ...

    def on_backends_changed(self) -> None: ...


class Link:
    def __init__(self, member: common_pb2.ReplicaStatus, listener: LinkListener) -> None:
        self.id = member.id
        self.address = member.address
        self.listed = True  # The coordinator knows it. An unlisted link lives until it breaks.
        self.status = common_pb2.ReplicaStatus(id=self.id, address=self.address, state=ReplicaState.STARTING)
        self._listener = listener
        self._attempts: set[int] = set()
        self._outbox = rollout_pb2.BalancerFrame()
        self._has_mail = asyncio.Event()
        self._silent_intervals = 0

    @property
    def load(self) -> int:
        return len(self._attempts)

    def serves(self, min_version: int) -> bool:
        return self.status.state == ReplicaState.SERVING and self.status.version >= min_version

    def start(self, attempt: rollout_pb2.Attempt) -> None:
        self._attempts.add(attempt.id)
        self._outbox.starts.append(attempt)
        self._has_mail.set()

    def cancel(self, attempt_id: int) -> None:
        self._attempts.discard(attempt_id)
        self._outbox.cancels.append(attempt_id)
        self._has_mail.set()

    async def run(self) -> None:
        """Keeps the stream open for as long as the replica is a member."""
        async with rpc.channel(self.address) as channel:
            stub = rollout_pb2_grpc.RolloutStub(channel)
            while self.listed:
                stream = stub.Stream()
                try:
                    cause = await tasks.race(self._read(stream), self._write(stream), self._watch_silence())
                except (grpc.RpcError, asyncio.InvalidStateError):
                    cause = "its connection broke"
                finally:
                    stream.cancel()
                self._lose(cause)
                await asyncio.sleep(timeouts().heartbeat_interval)

    async def _read(self, stream: Stream) -> str:
        async for frame in stream:
            if frame.status.id != self.id:
                return f"{frame.status.id} took its address"
            self._silent_intervals = 0
            # Status first, so that a request which is handed back is not sent here again.
            before, self.status = self.status, frame.status
            for progress in frame.progress:
                if progress.end:
                    self._attempts.discard(progress.attempt)
                self._listener.on_progress(progress)
            if (before.state, before.version) != (self.status.state, self.status.version):
                self._listener.on_backends_changed()
        return "it closed the stream"

    async def _write(self, stream: Stream) -> str:
        while True:
            await self._has_mail.wait()
            self._has_mail.clear()
            frame, self._outbox = self._outbox, rollout_pb2.BalancerFrame()
            await stream.write(frame)

    async def _watch_silence(self) -> str:
        self._silent_intervals = 0
        while self._silent_intervals <= timeouts().missed_heartbeats:
            await asyncio.sleep(timeouts().heartbeat_interval)
            self._silent_intervals += 1
        return f"it was silent for {timeouts().heartbeat:g} s"

    def _lose(self, cause: str) -> None:
        if self.status.state != ReplicaState.LOST:
            log.warning("lost replica %s with %d requests: %s", self.id, self.load, cause)
        self.status.state = ReplicaState.LOST
        self._attempts.clear()
        self._outbox.Clear()
        self._listener.on_backend_lost(self, f"replica {self.id} was lost: {cause}")
