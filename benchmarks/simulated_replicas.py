"""Replicas without a model, which speak the real protocols: `python -m ... COORDINATOR COUNT PACE [PREFILL]`.

With a pace of 0 they answer at once. Otherwise each request gets a token every PACE seconds, and each prompt token
that is not in the replica's prefix cache stops the replica for PREFILL seconds. Such tokens count as generated.
"""

import asyncio
import contextlib
import functools
import sys

import uvloop

from baton.runtime import rpc, tasks
from baton.runtime.limits import timeouts
from baton.serving.grpc_server import grpc_listener
from baton.v1 import common_pb2, coordinator_pb2, coordinator_pb2_grpc, rollout_pb2, weights_pb2
from baton.v1.rollout_pb2 import Progress

BLOCK = 16


@functools.cache
def tokens(count):
    """A response like a real one: ids of five digits, and log-probabilities that are no round numbers."""
    ids = range(20_000, 20_000 + count)
    log_probs = [-(index + 1) / 97 for index in range(count)]
    return Progress(token_ids=ids, log_probs=log_probs, text="word" * count)


class Replica:
    """A simulated replica: it speaks a replica's RPCs, and makes up tokens at a set pace."""

    def __init__(self, name, pace, prefill):
        self.status = common_pb2.ReplicaStatus(id=name, state="serving", model="simulated", max_requests=20_000)
        self.pace = pace
        self.prefill = prefill
        self.cache = set()

    async def Stream(self, frames, context):
        left = {}
        outbox = rollout_pb2.ReplicaFrame()
        has_output = asyncio.Event()
        unread = []

        def emit(attempt, count):
            left[attempt] -= count
            progress = outbox.progress.add()
            progress.CopyFrom(tokens(count))
            progress.attempt = attempt
            progress.version = self.status.version
            if not left[attempt]:
                progress.end = Progress.LENGTH
                del left[attempt]

        async def read():
            async for frame in frames:
                for attempt in frame.starts:
                    left[attempt.id] = attempt.request.sampling_params.max_tokens
                    unread.extend([attempt.request.prompt_ids[:]] if self.prefill else [])
                    outbox.progress.add(attempt=attempt.id, version=self.status.version)  # It is taken.
                    if not self.pace:
                        emit(attempt.id, left[attempt.id])
                    has_output.set()
                for attempt in frame.cancels:
                    left.pop(attempt, None)

        async def step():
            while True:
                await asyncio.sleep(self.pace if self.pace else timeouts().heartbeat_interval)
                while unread:
                    await asyncio.sleep(self.prefill * self.compute(unread.pop()))
                for attempt in list(left):
                    emit(attempt, 1)
                has_output.set()

        async def write():
            nonlocal outbox
            while await has_output.wait():
                has_output.clear()
                frame = outbox
                outbox = rollout_pb2.ReplicaFrame()
                frame.status.CopyFrom(self.status)
                await context.write(frame)

        await tasks.race(read(), step(), write())

    def compute(self, prompt_ids):
        key = 0
        computed = len(prompt_ids) % BLOCK
        for end in range(BLOCK, len(prompt_ids) + 1, BLOCK):
            key = hash((key, *prompt_ids[end - BLOCK : end]))
            computed += BLOCK * (key not in self.cache)
            self.cache.add(key)
        self.status.tokens_generated += computed
        return computed

    async def Prepare(self, request, _):
        return weights_pb2.Receiver(id=self.status.id, address=self.status.address)

    async def Verify(self, request, _):
        return common_pb2.Empty()

    async def Load(self, request, _):
        self.status.version = request.version
        return weights_pb2.LoadResponse(status=self.status)

    # These are never called.
    Generate = Abort = Status = Describe = Expect = Join = Put = Offer = Attach = OrderSleep = Fetch = Verify
    Score = Quarantine = Verify

    async def serve(self, coordinator):
        async with grpc_listener("127.0.0.1:0", {"Rollout": self, "Weights": self}) as self.status.address:
            while True:
                with contextlib.suppress(rpc.grpc.RpcError):
                    await coordinator.Heartbeat(coordinator_pb2.HeartbeatRequest(status=self.status), timeout=15)
                await asyncio.sleep(timeouts().heartbeat_interval)


async def main(address, count, pace, prefill="0"):
    async with rpc.channel(address) as channel:
        stub = coordinator_pb2_grpc.CoordinatorStub(channel)
        await tasks.all_of(Replica(f"r{n}", float(pace), float(prefill)).serve(stub) for n in range(int(count)))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
