"""Replicas and a trainer that sleep where GPUs would work, and speak the real protocols: `python -m ... COORDINATOR`.

A replica gives a token to each request in its batch at every tick, and the others wait for a slot. It stands still
while it loads weights, and its requests then go on, as under `interrupt: keep`. No weights move.
"""

import asyncio
import itertools
import math
import random
import sys
import time
from pathlib import Path

from baton.clients.coordinator import watch_fleet
from baton.runtime import rpc, tasks
from baton.serving.grpc_server import grpc_listener
from baton.v1 import common_pb2, coordinator_pb2, coordinator_pb2_grpc, rollout_pb2, trainer_pb2
from baton.v1.rollout_pb2 import Progress
from baton.weights.sending.session import UpdateSession
from benchmarks.simulated_replicas import Replica

REPLICAS = 2
SLOTS = 16
MEDIAN_TOKENS = 24
SIGMA = 0.8  # Lengths are log-normal.
# In seconds. With these, the two sides are about as fast as each other, which is the hardest case.
TICK = 0.01
TRAIN_A_TOKEN = 0.00028
CAPTURE = 0.02
TRANSFER = 0.03
LOAD = 0.02


class PacedReplica(Replica):
    """A simulated replica that generates at a set pace, with responses of random lengths."""

    def __init__(self, name):
        super().__init__(name, TICK, 0)
        self.chance = random.Random(name)
        self.clock = time.monotonic()

    async def Stream(self, frames, context):
        left = {}  # Tokens, by attempt, in the order of arrival.

        async def read():
            async for frame in frames:
                for attempt in frame.starts:
                    length = math.ceil(self.chance.lognormvariate(math.log(MEDIAN_TOKENS), SIGMA))
                    left[attempt.id] = min(length, attempt.request.sampling_params.max_tokens)
                for attempt in frame.cancels:
                    left.pop(attempt, None)

        def decode(attempt):
            left[attempt] -= 1
            progress = Progress(attempt=attempt, version=self.status.version, token_ids=[9], log_probs=[-1], text="a")
            if not left[attempt]:
                progress.end = Progress.STOP
                del left[attempt]
            return progress

        async def tick():
            while True:
                # By a clock of its own, since a sleep always ends late. It makes up for one tick at most.
                self.clock = max(self.clock + TICK, time.monotonic())
                batch = list(itertools.islice(left, SLOTS))
                await asyncio.sleep(self.clock - time.monotonic())
                progress = [decode(attempt) for attempt in batch if attempt in left]
                await context.write(rollout_pb2.ReplicaFrame(status=self.status, progress=progress))

        await tasks.race(read(), tick())

    async def Load(self, request, context):
        self.clock += LOAD
        await asyncio.sleep(LOAD)
        return await super().Load(request, context)


class PacedTrainer:
    """A simulated trainer, whose steps and updates take set times and compute nothing."""

    def __init__(self, coordinator):
        self.coordinator = coordinator
        self.channel = rpc.blocking_channel(coordinator)

    async def ForwardBackward(self, requests, _):
        tokens = sum([len(sample.response_ids) async for request in requests for sample in request.part.samples])
        await asyncio.sleep(tokens * TRAIN_A_TOKEN)
        return trainer_pb2.Metrics(metrics={"tokens": tokens, "logprob_gap/mean": 0, "ratio/mean": 1})

    async def OptimStep(self, request, _):
        return trainer_pb2.Metrics(metrics={"skipped": 0})

    async def StartUpdate(self, request, context):
        def update():
            with UpdateSession(self.channel, self.coordinator, ()) as session:
                time.sleep(TRANSFER)
                staged = [receiver.id for receiver in session.plan.receivers]
                snapshot = {"version": session.plan.version, "global_steps": request.global_steps}
                return session.commit(coordinator_pb2.CommitRequest(snapshot=snapshot, staged=staged))

        await asyncio.sleep(CAPTURE)
        await context.write(common_pb2.UpdateReport())
        await context.write(await asyncio.to_thread(update))

    async def Claim(self, request, context):
        await context.write(trainer_pb2.TrainerInfo())
        await asyncio.Event().wait()

    async def Describe(self, request, _):
        return trainer_pb2.TrainerInfo()

    async def SaveModel(self, request, _):
        Path(request.path).mkdir(exist_ok=True)
        return common_pb2.Empty()

    async def StartCheckpoint(self, request, context):
        await context.write(common_pb2.Empty())

    # A run calls none of these here.
    UpdateWeights = Describe
    Forward = SaveCheckpoint = LoadCheckpoint = Describe

    async def serve(self):
        async with grpc_listener("127.0.0.1:0", {"Trainer": self}) as address:
            async for _ in watch_fleet(self.coordinator, coordinator_pb2.WatchRequest.TRAINER, address):
                pass


async def main(address):
    async with rpc.channel(address) as channel:
        stub = coordinator_pb2_grpc.CoordinatorStub(channel)
        replicas = [PacedReplica(f"r{number}").serve(stub) for number in range(REPLICAS)]
        await tasks.all_of([PacedTrainer(address).serve(), *replicas])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
