"""The trainer alone, beside the tightest plain loop: the same model, samples and optimizer, on one rank.

The plain loop has no padding, takes logits only for responses, and uses fused AdamW. It computes no metrics. On a GPU
it would pack several samples into a pass, so there this baseline flatters Baton. With a prompt for each sample, both
compute the same tokens and the ratio is Baton's overhead. In groups, Baton computes each prompt once.
"""

import asyncio
import contextlib
import functools
import time

import numpy as np
import torch

from baton import Sample
from baton.model import pretrained
from baton_trainer.backend.device import keep_freed_memory
from benchmarks.figures import compare, in_turns
from tests.support.backend import backend_of, batch_of, unclipped

PROMPT_TOKENS = 512
RESPONSE_TOKENS = (40, 70, 100, 120, 150, 200, 270, 384)
RATE = 1e-6


def samples_of(prompts, lengths):
    chance = np.random.default_rng(0)
    made = [chance.integers(100, 10_000, PROMPT_TOKENS).tolist() for _ in range(prompts)]
    return [Sample(made[at % prompts], chance.integers(100, 10_000, size).tolist()) for at, size in enumerate(lengths)]


def plain_step(model, optimizer, samples, dtype):
    total = sum(len(sample.response_ids) for sample in samples)
    for sample in samples:
        token_ids = torch.tensor([sample.prompt_ids + sample.response_ids], device=model.device)
        length = len(sample.response_ids)
        with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
            logits = model(token_ids[:, :-1], logits_to_keep=length, use_cache=False).logits[0]
        log_probs = -torch.nn.functional.cross_entropy(logits.float(), token_ids[0, -length:], reduction="none")
        (-(log_probs - log_probs.detach()).exp().sum() / total).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


async def baton_step(backend, samples):
    await backend.forward_backward(batch_of(samples), unclipped())
    await backend.optim_step(RATE)


def run(setting, folder):
    keep_freed_memory()
    dtype = pretrained.compute_dtype("auto", pretrained.load_config(setting.model))
    model = pretrained.load_model(setting.model, torch.float32).to(setting.device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def tokens_a_second(step, samples):
        began = time.perf_counter()
        step(samples)
        seconds = time.perf_counter() - began
        return sum(len(sample.prompt_ids) + len(sample.response_ids) for sample in samples) / seconds

    with asyncio.Runner() as loop:
        exits = contextlib.AsyncExitStack()
        backend = loop.run(exits.enter_async_context(backend_of(setting.model, dtype="auto")))
        steps = {
            "Baton": lambda samples: loop.run(baton_step(backend, samples)),
            "plain loop": lambda samples: plain_step(model, optimizer, samples, dtype),
        }
        shapes = {"no shared prompts": samples_of(2, RESPONSE_TOKENS[2::3]), "a group": samples_of(1, RESPONSE_TOKENS)}
        for step in steps.values():
            step(samples_of(1, [8]))
        for shape, samples in shapes.items():
            speeds = {name: functools.partial(tokens_a_second, step, samples) for name, step in steps.items()}
            compare(f"trained tokens a second, {shape}", in_turns(setting, speeds, warm_up=False), *steps)
        loop.run(exits.aclose())
