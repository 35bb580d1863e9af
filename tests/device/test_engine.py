"""The embedded engine, asleep and awake."""

import asyncio
import contextlib
from collections import defaultdict

import torch

from baton.weights.capturing.sources import TensorReader
from baton_rollout.config import ReplicaConfig
from baton_rollout.engines import EngineRequest, create_engine
from baton_rollout.served_model import ServedModel
from baton_rollout.store import SnapshotStore
from tests.support import models, parity, snapshots


class Caller:
    def __init__(self, folder, dtype):
        config = ReplicaConfig(dtype=dtype)
        self.served = ServedModel.read(folder, config)
        self.engine, self._ids = create_engine("transformers", self.served, config, self), iter(range(10**6))
        self._tokens, self._news = defaultdict(list), asyncio.Event()

    def on_tokens(self, request_id, token_ids, log_probs, version, likeliest, recorded):
        self._tokens[request_id] += [(*each, version) for each in zip(token_ids, log_probs, strict=True)]
        self._news.set()

    async def generate(self, prompts, tokens):
        """For each prompt, its response's ids, log-probabilities and versions."""
        ids = [next(self._ids) for _ in prompts]
        for each, prompt in zip(ids, prompts, strict=True):
            self.engine.submit(EngineRequest(each, prompt, None, tokens, 0, frozenset(), 1.0, 1.0, 0, each, 0))
        while any(len(self._tokens[each]) < tokens for each in ids):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), 1)
            self._news.clear()
            assert self.engine.failure is None
        return [list(zip(*self._tokens[each], strict=True)) for each in ids]


@contextlib.asynccontextmanager
async def caller_of(folder, dtype):
    caller = Caller(folder, dtype)
    try:
        async with asyncio.timeout(300):
            await caller.engine.start()
            yield caller
    finally:
        await caller.engine.close()


def test_it_has_parity_before_a_sleep_and_with_the_weights_that_it_wakes_to(device, tmp_path):
    folder, prompts = models.save_tiny("llama", tmp_path), [[0, 50, 60], list(range(40, 90)), [0, 7]]
    versions = [models.load(folder), models.perturbed(models.load(folder), seed=1)]

    async def check(caller, version):
        for prompt, (token_ids, log_probs, stamps) in zip(prompts, await caller.generate(prompts, 32), strict=True):
            gaps = [
                (parity.log_probs(each, prompt, token_ids) - torch.tensor(log_probs)).abs().mean() for each in versions
            ]
            assert set(stamps) == {version}
            assert gaps[version] < device.gap < gaps[1 - version]

    async def run():
        async with caller_of(folder, device.dtype) as caller:
            await check(caller, 0)
            await caller.engine.sleep()
            await caller.engine.wake(None)
            await check(caller, 0)
            await caller.engine.sleep()
            store = SnapshotStore(caller.served.layout)
            snapshots.stage(store, TensorReader().read(versions[1]), 1)
            store.promote(1)
            await caller.engine.wake(store.served)
            await check(caller, 1)

    asyncio.run(run())


def test_a_sleep_frees_the_size_of_its_weights(device, timed_model, rate):
    prompts, tokens = [[0, *range(10 + each, 42 + each)] for each in range(64)], 128 if device.is_gpu else 8

    async def run():
        async with caller_of(timed_model, device.dtype) as caller:
            await caller.generate(prompts, 2)
            with rate("generation, 64 requests at once", len(prompts) * tokens, "tokens a second"):
                await caller.generate(prompts, tokens)
            awake = torch.cuda.memory_allocated()
            await caller.engine.sleep()
            assert not any(each.numel() for each in caller.engine._model.parameters())
            assert not device.is_gpu or awake - torch.cuda.memory_allocated() >= caller.served.layout.nbytes

    asyncio.run(run())
