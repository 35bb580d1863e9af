"""The CPU time of one reload in vLLM's GPU worker, for a model with as many tensors as Qwen3-30B-A3B.

It runs on the simulated card. The tensors are tiny, so the time is Python's, which a GPU does not shorten.
"""

import asyncio
import os

import psutil

from baton.types import Interrupt
from baton_rollout.config import ReplicaConfig
from benchmarks.figures import show
from tests.support import models, simulated_card, snapshots

SIZES = {
    "num_hidden_layers": 48,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "max_position_embeddings": 256,
}


def run(setting, folder):
    if not simulated_card.has_official_wheel():
        raise SystemExit("this benchmark needs the official vLLM wheel: run it with .venv-card/bin/python")
    simulated_card.activate()
    os.environ[simulated_card.UNCHECKED_RELOADS] = "1"
    model = str(folder / "model")
    models.tiny_model("qwen3_moe", **SIZES).bfloat16().save_pretrained(model)
    models.tiny_tokenizer().save_pretrained(model)
    show("CPU seconds of a reload", asyncio.run(_measure(model, setting.rounds)), at_most=1)
    show("  with FP8", asyncio.run(_measure(model, setting.rounds, quantization="fp8")))


async def _measure(model, rounds, **settings):
    from tests.support.lone_replica import lone_replica  # The engines are imported once the card is on.

    seconds = []
    async with lone_replica(model, ReplicaConfig(engine="vllm", dtype="bfloat16", **settings)) as lone:
        tensors = dict(lone.engine.base_weights.tensors())
        print(f"  {len(tensors):,} tensors", flush=True)
        for version in range(1, rounds + 2):
            await asyncio.to_thread(snapshots.stage, lone.replica.store, tensors, version)
            before = _worker_seconds()
            await lone.replica.commit(version, Interrupt.ABORT)
            seconds.append(_worker_seconds() - before)
    return seconds[1:]


def _worker_seconds():
    times = [process.cpu_times() for process in psutil.Process().children(recursive=True)]
    return sum(spent.user + spent.system for spent in times)
