"""The one stream between a balancer and a replica.

A broken or silent stream marks the replica as lost, with or without a coordinator.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from typing import Protocol

import grpc

from baton.runtime import rpc, tasks
from baton.runtime.limits import timeouts
from baton.serving.load import Load
from baton.types import ReplicaState
from baton.v1 import common_pb2, rollout_pb2, rollout_pb2_grpc

log = logging.getLogger(__name__)
Stream = grpc.aio.StreamStreamCall[rollout_pb2.BalancerFrame, rollout_pb2.ReplicaFrame]

_FRAME_BYTES = 16 << 20  # A batch of requests ends at this size, far below gRPC's message limit.


class LinkListener(Protocol):
    """Hears what a replica reports on its link, and of the link's loss."""

    def on_progress(self, progress: rollout_pb2.Progress) -> None: ...

    def on_room(self) -> None: ...

    def on_backend_lost(self, backend: "Link", cause: str) -> None: ...

    def on_backends_changed(self) -> None: ...


class Link:
    """The balancer's stream to one replica, and what it knows of that replica's state and load."""

    def __init__(
        self, member: common_pb2.ReplicaStatus, listener: LinkListener, refresh_routing: Callable[[], bool]
    ) -> None:
        """`refresh_routing` is called when the replica's state changes.

        It returns whether waiting requests should be routed again.
        """
        self.id = member.id
        self.address = member.address
        # This is False once the coordinator drops the replica. Its stream then stays open, but is never reopened.
        self.listed = True
        self.status = common_pb2.ReplicaStatus(id=self.id, address=self.address, state=ReplicaState.STARTING)
        self.serving = False
        self.version = 0
        self.paused = False
        self.max_requests = 0
        self.sleeping = False
        self.waking = False
        self._listener = listener
        self._refresh_routing = refresh_routing
        self._own = Load()
        # The load from other balancers and direct callers.
        self._other_requests = 0
        self._other_tokens = 0
        self._outbox: deque[rollout_pb2.BalancerFrame] = deque()
        self._last_frame_bytes = 0
        self._has_output = asyncio.Event()
        self._silent_intervals = 0

    @property
    def requests(self) -> int:
        return len(self._own) + self._other_requests

    @property
    def tokens(self) -> int:
        return self._own.tokens + self._other_tokens

    @property
    def own_requests(self) -> int:
        return len(self._own)

    @property
    def own_tokens(self) -> int:
        return self._own.tokens

    @property
    def room(self) -> int:
        """Returns how many more requests the replica can take.

        Other callers' requests are not counted while this balancer has none on the replica.
        """
        own = len(self._own)
        return self.max_requests - (own + self._other_requests if own else 0)

    def start(self, attempt: rollout_pb2.Attempt) -> None:
        self._own.start(attempt)
        self._open_frame(attempt.ByteSize()).starts.add().CopyFrom(attempt)

    def cancel(self, attempt_id: int) -> None:
        self._own.end(attempt_id)
        self._open_frame(0).cancels.append(attempt_id)

    def on_frame(self, frame: rollout_pb2.ReplicaFrame) -> None:
        room = self.room
        before = (self.serving, self.version, self.paused)
        # Update the replica's state first, so that a request which it returns unfinished is not routed to it again.
        matters = self._take_status(frame.status)
        self._other_requests = frame.other_requests
        self._other_tokens = frame.other_tokens
        for progress in frame.progress:
            if progress.end:
                self._own.end(progress.attempt)
            else:
                self._own.grow(progress.attempt, len(progress.token_ids))
            self._listener.on_progress(progress)
        if matters:
            self._listener.on_backends_changed()
        elif self.room > room or before != (self.serving, self.version, self.paused) or not frame.progress:
            self._listener.on_room()

    async def run(self) -> None:
        async with rpc.channel(self.address) as channel:
            stub = rollout_pb2_grpc.RolloutStub(rpc.keyed(channel))
            while self.listed:
                stream = stub.Stream()
                try:
                    cause = await tasks.race(self._read(stream), self._write(stream), self._watch_silence())
                except grpc.RpcError as error:
                    cause = str(rpc.to_baton_error(error, "it"))
                except asyncio.InvalidStateError:
                    cause = "its connection broke"
                finally:
                    stream.cancel()
                self._lose(cause)
                await asyncio.sleep(timeouts().heartbeat_interval)

    def _take_status(self, status: common_pb2.ReplicaStatus) -> bool:
        """Returns whether the new status changes which weight versions the fleet can serve."""
        before = (self.serving, self.sleeping, self.version, self.status.floor)
        was_asleep = self.status.asleep or self.waking
        self.status = status
        self.serving = status.state == ReplicaState.SERVING
        self.version = status.version
        self.sleeping = status.state == ReplicaState.SLEEPING
        self.waking = self.sleeping and was_asleep and not status.asleep
        self.paused = status.paused
        self.max_requests = status.max_requests
        return before != (self.serving, self.sleeping, self.version, status.floor) and self._refresh_routing()

    def _open_frame(self, more_bytes: int) -> rollout_pb2.BalancerFrame:
        if not self._outbox or self._last_frame_bytes > _FRAME_BYTES:
            self._outbox.append(rollout_pb2.BalancerFrame())
            self._last_frame_bytes = 0
        self._last_frame_bytes += more_bytes
        self._has_output.set()
        return self._outbox[-1]

    async def _read(self, stream: Stream) -> str:
        async for frame in stream:
            if frame.status.id != self.id:
                return f"{frame.status.id} took its address"
            self._silent_intervals = 0
            self.on_frame(frame)
        return "it closed the stream"

    async def _write(self, stream: Stream) -> str:
        while True:
            await self._has_output.wait()
            self._has_output.clear()
            while self._outbox:
                await stream.write(self._outbox.popleft())

    async def _watch_silence(self) -> str:
        self._silent_intervals = 0
        while self._silent_intervals <= timeouts().missed_heartbeats:
            await asyncio.sleep(timeouts().heartbeat_interval)
            self._silent_intervals += 1
        return f"it was silent for {timeouts().heartbeat:g} s"

    def _lose(self, cause: str) -> None:
        if self.status.state == ReplicaState.LOST:
            return
        log.warning("lost replica %s with %d requests: %s", self.id, len(self._own), cause)
        self.status.state = ReplicaState.LOST
        self._take_status(self.status)
        self._own = Load()
        self._other_requests = 0
        self._other_tokens = 0
        self._outbox.clear()
        self._listener.on_backend_lost(self, f"replica {self.id} was lost: {cause}")
