"""One replica in this process, on each real engine."""

import asyncio
import os
from unittest import mock

import pytest
import pytest_asyncio

from baton import wire
from baton.request import RpcGenerateRequest
from baton.runtime import tasks
from baton.types import Interrupt
from baton.v1 import common_pb2
from baton.weights.capturing.sources import TensorReader
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines import create_engine
from baton_rollout.frontend import DirectFrontend
from baton_rollout.replica import Replica
from baton_rollout.served_model import ServedModel
from baton_rollout.store import SnapshotStore
from tests.support import engines, mixtures, models, snapshots
from tests.support.waiting import until


class Bench:
    def __init__(self, folder, engine, max_model_len=None, **vllm):
        config = ReplicaConfig(dtype="float32", max_model_len=max_model_len, vllm=engines.VLLM_OPTIONS | vllm)
        self.served = ServedModel.read(folder, config)
        store = SnapshotStore(self.served.layout)

        def make_engine(_):
            self.engine = create_engine(engine, self.served, config, self)
            return self.engine

        self.replica = Replica(common_pb2.ReplicaStatus(id="r0", engine=engine), self.served, store, make_engine, 0)
        self.front = DirectFrontend(self.replica)
        self.base = models.load(folder)
        self.models = {0: self.base}
        self.allowance = None  # If set, tokens past this many never leave the engine: a cut at an exact place.

    @property
    def model(self):
        return self.models[self.replica.jobs.version]

    def on_tokens(self, request_id, token_ids, log_probs, version, likeliest, recorded):
        if self.allowance is not None:
            if request_id not in self.replica.jobs._running:
                return
            withheld = len(token_ids[self.allowance :])
            if recorded.experts is not None and withheld:
                recorded = recorded._replace(experts=recorded.experts[:-withheld])
            token_ids, log_probs = token_ids[: self.allowance], log_probs[: self.allowance]
            self.allowance -= len(token_ids)
        if token_ids:
            self.replica.jobs.on_tokens(request_id, token_ids, log_probs, version, likeliest, recorded)

    def on_prompt_scored(self, *scored):
        self.replica.jobs.on_prompt_scored(*scored)

    def on_request_failed(self, *failure):
        self.replica.jobs.on_request_failed(*failure)

    def start(self, prompt_ids=(0, 50, 60, 70), *, fields=None, **sampling_params):
        request = {"prompt_ids": prompt_ids, "sampling_params": {"ignore_eos": True} | sampling_params}
        message = wire.encode_request(RpcGenerateRequest.parse(request | (fields or {})))

        async def generate():
            return wire.decode_generation(await self.front.dispatcher.generate(message))

        return asyncio.create_task(generate())

    async def update(self, model=None, interrupt="abort"):
        """Serves `model`, or new random weights, as the next version. Its label is ten times the version."""
        version = max(self.models) + 1
        self.models[version] = model = model or models.perturbed(self.base, version)
        await asyncio.to_thread(snapshots.stage, self.replica.store, TensorReader().read(model), version, version * 10)
        await self.replica.commit(version, Interrupt(interrupt))
        return version

    async def cut(self, cuts, same_weights=False, **arguments):
        """One response, with an update after each number of tokens in `cuts`."""
        self.allowance, done = cuts[0], cuts[0]
        response = self.start(**arguments)
        for next_cut in [*cuts[1:], None]:
            await until(lambda: self.allowance == 0 or response.done())
            assert not response.done(), response.result()
            original = self.replica.jobs.interrupt_running
            allowance, done = next_cut and next_cut - done, next_cut

            def interrupt_then_allow(original=original, allowance=allowance):
                original()
                self.allowance = allowance

            with mock.patch.object(self.replica.jobs, "interrupt_running", interrupt_then_allow):
                await self.update(self.model if same_weights else None)
        return await response

    async def until_decoding(self, count):
        await until(lambda: self.replica.jobs.decoding >= count)

    async def abort(self, *request_ids):
        for request_id in request_ids:
            assert self.front.dispatcher.abort(request_id)


async def _running(bench):
    with mock.patch.dict(os.environ):  # vLLM changes it.
        async with tasks.background(bench.replica.run()) as running, tasks.background(bench.front.wake_on_changes()):
            await until(lambda: bench.front.can_serve() or (running.done() and running.result()))
            yield bench
        await bench.replica.close()


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=engines.ENGINES)
async def bench(request, llama):
    async for running in _running(Bench(llama, request.param)):
        yield running


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cramped_vllm(llama):
    """Room for 8 sequences and 1,024 tokens, so that requests queue and are preempted."""
    options = {"max_num_seqs": 8, "block_size": 32, "num_gpu_blocks_override": 33, "disable_log_stats": False}
    bench = Bench(llama, "vllm", max_model_len=512, **options)
    async for running in _running(bench):
        yield running


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.card])],
)
async def mixture_bench(request, tmp_path_factory):
    """A mixture whose router has a selection bias, on each engine that records routes."""
    folder = mixtures.save("glm4_moe", tmp_path_factory.mktemp("mixture"))
    async for running in _running(Bench(folder, request.param)):
        yield running
