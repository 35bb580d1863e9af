"""How requests reach a replica: on a gRPC stream from a balancer, or directly from a client."""

import asyncio
from collections.abc import AsyncIterator

from baton.errors import BatonError, Code
from baton.runtime import rpc, tasks
from baton.runtime.limits import limits, timeouts
from baton.serving.call import Call
from baton.serving.dispatcher import Dispatcher
from baton.serving.grpc_server import RolloutService
from baton.types import ReplicaState
from baton.v1 import common_pb2, rollout_pb2
from baton_rollout.replica import Replica

# Many requests with long cached prompts can bring more routes in one step than gRPC takes in a message.
ROUTE_BYTES_PER_FRAME = 32 << 20


class DirectFrontend:
    """Serves requests that bypass the balancer and, as a balancer does, resumes them after an update."""

    def __init__(self, replica: Replica) -> None:
        self.dispatcher = Dispatcher(self)
        self._replica = replica

    @property
    def id(self) -> str:
        return self._replica.identity.id

    async def wake_on_changes(self) -> None:
        while True:
            await self._replica.changed.next(None)
            self.dispatcher.on_backends_changed()

    async def abort(self, request_id: str) -> bool:
        return self.dispatcher.abort(request_id)

    def choose(self, call: Call) -> "DirectFrontend | None":
        status = self._replica.status()
        if status.state == ReplicaState.DRAINING:
            raise BatonError(self.explain_wait(), Code.UNREACHABLE)
        if status.state != ReplicaState.SERVING:
            return None
        if status.version < call.min_version and not status.paused:
            message = f"replica {self.id} holds version {status.version}, below min_version {call.min_version}"
            raise BatonError(message, Code.STALE_REPLICA)
        if not call.taken and status.in_flight >= status.max_requests + limits().queued_requests:
            raise BatonError(f"replica {self.id} has {status.in_flight} requests; try again later", Code.OVERLOADED)
        return self

    def live_replicas(self) -> list[str]:
        return [self.id]

    def has_replica(self, call: Call) -> bool:
        return self._replica.reported_state in (ReplicaState.SERVING, ReplicaState.SLEEPING, ReplicaState.DRAINING)

    def start(self, attempt: rollout_pb2.Attempt) -> None:
        self._replica.jobs.start(attempt, self._report)

    def cancel(self, attempt_id: int) -> None:
        self._replica.jobs.cancel(attempt_id, self._report)

    def can_serve(self) -> bool:
        return self._replica.reported_state in (ReplicaState.SERVING, ReplicaState.SLEEPING)

    def explain_wait(self) -> str:
        return f"replica {self.id} is {self._replica.reported_state}"

    def fleet_status(self) -> common_pb2.FleetStatus:
        jobs = self._replica.jobs
        return common_pb2.FleetStatus(
            version=jobs.version, global_steps=jobs.global_steps, replicas=[self._replica.status()]
        )

    def _report(self, progress: rollout_pb2.Progress) -> None:
        asyncio.get_running_loop().call_soon(self.dispatcher.on_progress, progress)


class ReplicaRolloutService(RolloutService):
    """The Rollout service of a replica, which also has the stream that a balancer holds to it."""

    def __init__(self, front: DirectFrontend, replica: Replica) -> None:
        super().__init__(front)
        self._replica = replica

    async def Stream(self, frames: AsyncIterator[rollout_pb2.BalancerFrame], context: rpc.Context) -> None:
        replica = self._replica
        outbox = list[rollout_pb2.Progress]()
        has_output = asyncio.Event()

        def sink(progress: rollout_pb2.Progress) -> None:
            outbox.append(progress)
            has_output.set()

        async def read() -> None:
            async for frame in frames:
                for attempt in frame.starts:
                    replica.jobs.start(attempt, sink)
                    await asyncio.sleep(0)  # Yield, so that a burst of requests cannot delay heartbeats.
                for attempt_id in frame.cancels:
                    replica.jobs.cancel(attempt_id, sink)

        async def beat() -> None:
            while True:
                has_output.set()
                await replica.changed.next(timeouts().heartbeat_interval)

        async def write() -> None:
            draining = False
            while not draining:
                await has_output.wait()
                has_output.clear()
                frame = rollout_pb2.ReplicaFrame(status=replica.status(), progress=take_frame(outbox))
                if outbox:
                    has_output.set()
                for other, load in replica.jobs.loads.items():
                    if other is not sink:
                        frame.other_requests += len(load)
                        frame.other_tokens += load.tokens
                draining = frame.status.state == ReplicaState.DRAINING and not outbox
                await context.write(frame)

        try:
            await tasks.race(read(), beat(), write())
        finally:
            replica.jobs.cancel_all(sink)


def take_frame(outbox: list[rollout_pb2.Progress]) -> list[rollout_pb2.Progress]:
    """Removes and returns the first messages: all of them, unless their routes fill a frame."""
    count = 0
    route_bytes = 0
    for progress in outbox:
        count += 1
        if progress.HasField("routes"):
            route_bytes += len(progress.routes.experts)
            if route_bytes >= ROUTE_BYTES_PER_FRAME:
                break
    taken = outbox[:count]
    del outbox[:count]
    return taken
