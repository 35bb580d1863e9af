"""One replica in this process, for a test that needs an engine of its own."""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
from unittest import mock

from baton import wire
from baton.request import RpcGenerateRequest
from baton.runtime import tasks
from baton.types import Interrupt
from baton.v1 import common_pb2
from baton.weights.capturing import lora
from baton.weights.capturing.sources import TensorReader
from baton_rollout.engines import create_engine
from baton_rollout.engines.vllm_start import StartHistory
from baton_rollout.frontend import DirectFrontend
from baton_rollout.lifecycle import State
from baton_rollout.replica import Replica
from baton_rollout.served_model import ServedModel
from baton_rollout.store import SnapshotStore
from tests.support import snapshots
from tests.support.waiting import until


class LoneReplica:
    def __init__(self, model, config):
        self.served = ServedModel.read(model, config)
        store = SnapshotStore(self.served.layout)
        self._order_numbers = itertools.count(1)
        self._others_processes = set(multiprocessing.active_children())
        history = StartHistory()

        def make_engine(listener):
            self.engine = create_engine(config.engine, self.served, config, listener, history)
            return self.engine

        self.replica = Replica(common_pb2.ReplicaStatus(id="r0"), self.served, store, make_engine, 0, check_reload=True)
        self.front = DirectFrontend(self.replica)

    async def generate(self, prompt, **sampling_params):
        """`prompt` is token ids, or the fields of a request."""
        fields = prompt if isinstance(prompt, dict) else {"prompt_ids": prompt}
        request = RpcGenerateRequest.parse(fields | {"sampling_params": {"ignore_eos": True} | sampling_params})
        return wire.decode_generation(await self.front.dispatcher.generate(wire.encode_request(request)))

    async def update(self, model, interrupt="abort"):
        version = self.replica.jobs.version + 1
        reader = TensorReader({spec.name: spec.shape for spec in self.served.layout.specs})
        await asyncio.to_thread(snapshots.stage, self.replica.store, reader.read(model), version)
        await self.replica.commit(version, Interrupt(interrupt))

    @contextlib.asynccontextmanager
    async def asleep(self):
        """The engine must be the same one afterwards: a replica replaces one that fails to wake."""
        engine = self.engine
        await self._order_sleep(600, State.ASLEEP)
        yield
        await self._order_sleep(0, State.SERVING)
        assert self.engine is engine

    async def sleep_and_wake(self):
        async with self.asleep():
            pass

    async def kill_vllm_and_wait_for_the_next(self):
        engine = self.engine
        [core] = set(multiprocessing.active_children()) - self._others_processes
        core.kill()
        await until(lambda: self.engine is not engine and self.front.can_serve(), 300)

    async def _order_sleep(self, seconds, state):
        self.replica.on_sleep_order(common_pb2.SleepOrder(number=next(self._order_numbers), seconds=seconds))
        await until(lambda: self.replica.state is state)

    async def adapt(self, model):
        """Sends the LoRA adapter of `model` alone."""
        version = self.replica.jobs.version + 1
        reader = TensorReader({spec.name: spec.shape for spec in self.served.layout.specs})
        adapter = reader.read_adapter(model)
        layout = lora.adapter_layout(adapter, self.served.layout, await self.served.open_base_weights().checksum)
        await asyncio.to_thread(snapshots.stage, self.replica.store, adapter, version, layout=layout)
        await self.replica.commit(version, Interrupt.ABORT)


@contextlib.asynccontextmanager
async def lone_replica(model, config):
    lone = LoneReplica(model, config)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))  # vLLM changes it.
        stack.push_async_callback(lone.replica.close)
        running = await stack.enter_async_context(tasks.background(lone.replica.run()))
        await stack.enter_async_context(tasks.background(lone.front.wake_on_changes()))
        while not await lone.replica.changed.until(lone.front.can_serve, 0.2):
            if running.done():
                running.result()
        yield lone
