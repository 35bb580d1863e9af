"""A trainer rank's peak memory while it loads a model, and its activations under context parallelism.

Both are the growth of the process's peak resident size, on CPU ranks, with glibc told to hand freed tensors back.
Mapped pages of the model's files count too. Each rank first runs a tiny model, so that no import is counted.

Loading is of a random model of 16 layers that is saved in bfloat16, as a dense one and as one with experts. A rank's
share is its part of the float32 weights. The probe that follows is a forward pass, and gathers the embeddings and a
layer as every pass does. Activations are those of one sample of 8,192 tokens in 8 layers of size 256.
"""

import gc
import json
import os
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from baton import Sample
from baton.model.prompts import PromptEncoder
from baton_trainer.backend.loading import load_sharded
from baton_trainer.backend.spec import BackendSpec
from baton_trainer.backend.worker import RankWorker
from baton_trainer.config import TrainerConfig
from benchmarks.figures import show
from benchmarks.resident import peak_bytes
from tests.support import models
from tests.support.backend import NO_COORDINATOR, batch_of, unclipped
from tests.support.services import torchrun

_LARGE = {"num_hidden_layers": 16, "hidden_size": 1024, "num_attention_heads": 32, "num_key_value_heads": 8}
_SHAPES = {
    "dense": ("qwen3", _LARGE | {"intermediate_size": 4096, "vocab_size": 16_384}),
    "experts": ("qwen3_moe", _LARGE | {"num_experts": 16, "moe_intermediate_size": 256, "vocab_size": 16_384}),
    "long": ("qwen3", {"num_hidden_layers": 8, "hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 8}),
    "tiny": ("qwen3_moe", {}),
}
TOKENS = 8192


def run(setting, folder):
    for name, (kind, sizes) in _SHAPES.items():
        models.tiny_model(kind, **sizes).bfloat16().save_pretrained(folder / name)
        models.tiny_tokenizer().save_pretrained(folder / name)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    try:
        found = {ranks: on_ranks(ranks, folder) for ranks in (1, 2, 4)}
    finally:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
    for name in ("dense", "experts"):
        for ranks in (2, 4):
            own = [rank[name] for rank in found[ranks]]
            show(f"loading {name} on {ranks} ranks, each rank's peak in MB", [rank["peak"] / 1e6 for rank in own])
            show("  over its share plus one layer", [rank["peak"] / rank["allowed"] for rank in own], at_most=1.3)
            show("  the same with the probe's forward pass", [rank["with probe"] / rank["allowed"] for rank in own])
    [alone] = [rank["activations"] for rank in found[1]]
    show("activations of 1 rank, MB", [alone / 1e6])
    for ranks, target in ((2, {"at_most": 0.6}), (4, {})):
        show(
            f"  each of {ranks} context ranks, over that",
            [rank["activations"] / alone for rank in found[ranks]],
            **target,
        )


def on_ranks(ranks, folder):
    done = torchrun(ranks, "benchmarks.memory", folder)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def growth(work):
    """What `work` returns, and the bytes by which the peak resident size rose above the size before it."""

    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = psutil.Process().memory_info().rss
    return work(), peak_bytes() - before


def spec_of(model, **settings):
    return BackendSpec(str(model), TrainerConfig(ranks=dist.get_world_size(), dtype="float32", **settings))


def worker_of(model, **settings):
    return RankWorker("policy", spec_of(model, **settings), NO_COORDINATOR)


def loading(folder, **settings):
    spec = spec_of(folder, **settings)
    prompts = PromptEncoder(str(folder))
    (model, _), peak = growth(lambda: load_sharded("policy", spec, prompts, torch.float32, torch.device("cpu")))
    share = sum(parameter.to_local().nbytes for parameter in model.parameters())
    layer = sum(4 * parameter.numel() for parameter in model.model.model.layers[0].parameters())
    return {"peak": peak, "allowed": share + layer, "with probe": growth(lambda: worker_of(folder, **settings))[1]}


def activations(model):
    """A short pass comes first, so that the gradients exist already."""
    worker = worker_of(model, context_parallel=dist.get_world_size())
    short, long = (batch_of([Sample([5] * 8, [6] * (tokens - 7))]) for tokens in (16, TOKENS))
    worker.forward_backward([short], True, unclipped())
    return growth(lambda: worker.forward_backward([long], True, unclipped()))[1]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    worker_of(root / "tiny")
    figures = {"activations": activations(root / "long"), "dense": loading(root / "dense")}
    figures["experts"] = loading(root / "experts", expert_parallel=dist.get_world_size())
    (root / f"{dist.get_rank()}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()
