"""How many tokens the trainer computes for a batch of a real shape, over the count of its distinct tokens.

A batch is 16 groups of 8, with prompts of 1,000 tokens and log-normal responses whose median is 1,000. A micro-batch
holds 16,384 tokens. On one rank, the figure is the real backend's `tokens/computed` for a model of one small layer.
For more ranks it is counted from the plan. Each round is another batch. These are counts, so they hold on a GPU.
"""

import asyncio
import itertools

import numpy as np

from baton import Sample
from baton_trainer.backend.packing import TokenSequence, plan_packed
from benchmarks.figures import show
from tests.support import models
from tests.support.backend import backend_of, batch_of, unclipped

GROUPS = 16
GROUP_SIZE = 8
PROMPT_TOKENS = 1000
MEDIAN_TOKENS = 1000
SIGMA = 0.8
MAX_TOKENS = 15_000
BUDGET = 16_384
HIDDEN_SIZE = 4096


def run(setting, folder):
    batches = [samples_of(np.random.default_rng(seed)) for seed in range(setting.rounds)]
    distinct = [distinct_tokens(samples) for samples in batches]
    small = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    found = asyncio.run(on_the_backend(models.save_tiny("llama", folder, **small), batches))
    show("tokens/total over distinct tokens", np.array([metrics["tokens/total"] for metrics in found]) / distinct)
    show(
        "tokens/computed over them, 1 rank",
        np.array([metrics["tokens/computed"] for metrics in found]) / distinct,
        at_most=1.1,
    )
    for ranks in (4, 8):
        loads = np.array([planned_tokens(samples, ranks) for samples in batches])
        show(f"tokens/computed over them, {ranks} ranks", loads.sum(1) / distinct, at_most=1.1)
        show("  the busiest rank's tokens over the mean", loads.max(1) / loads.mean(1))


def samples_of(chance):
    def tokens(count):
        return chance.integers(3, models.VOCAB_SIZE, count).tolist()

    lengths = np.minimum(chance.lognormal(np.log(MEDIAN_TOKENS), SIGMA, (GROUPS, GROUP_SIZE)), MAX_TOKENS)
    prompts = [tokens(PROMPT_TOKENS) for _ in range(GROUPS)]
    samples = []
    for prompt, group_lengths in zip(prompts, lengths, strict=True):
        samples += [Sample(prompt, tokens(1 + int(length))) for length in group_lengths]
    return samples


def distinct_tokens(samples):
    return GROUPS * PROMPT_TOKENS + sum(len(sample.response_ids) for sample in samples)


async def on_the_backend(model, batches):
    async with backend_of(model, micro_batch_tokens=BUDGET) as backend:
        return [await backend.forward_backward(batch_of(samples), unclipped()) for samples in batches]


def planned_tokens(samples, ranks):
    sequences = [
        TokenSequence.of(np.array(sample.prompt_ids), np.array(sample.response_ids), (), None) for sample in samples
    ]

    def tokens(micro_batch):
        own = [sequences[index] for index in micro_batch]
        return sum(map(len, own)) - sum(later.shared_with(earlier) for earlier, later in itertools.pairwise(own))

    return [sum(map(tokens, share)) for share in plan_packed(sequences, ranks, BUDGET, HIDDEN_SIZE)]
