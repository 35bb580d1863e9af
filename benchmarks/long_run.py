"""A made-up step of a long run: 512 responses of 2,000 tokens, drawn from a real tokenizer's vocabulary."""

import functools
from types import SimpleNamespace

import numpy as np

from baton import Generation, Span
from baton.model import pretrained
from baton_trainer.rollouts.describing import Describer
from baton_trainer.types import Group, Score, Segment, Task, Trajectory

PROMPTS = 64
GROUP_SIZE = 8
PROMPT_TOKENS = 200
RESPONSE_TOKENS = 2000


def rows_of_a_step(model):
    """Returns what the loop hands to the archive. Random tokens compress less than a model's do."""
    tokenizer = pretrained.load_tokenizer(model)
    random = np.random.default_rng(0)

    def tokens(count):
        return (random.zipf(1.1, count) % (len(tokenizer) - 300) + 300).tolist()

    def trajectory(prompt_ids):
        token_ids = tokens(RESPONSE_TOKENS)
        half = RESPONSE_TOKENS // 2
        spans = [Span(0, half, 1, None, "r0", False), Span(half, RESPONSE_TOKENS, 2, None, "r1", False)]
        text = tokenizer.decode(token_ids)
        reply = Generation("", token_ids, [0.0] * len(token_ids), text, "stop", None, None, None, spans, prompt_ids)
        return Trajectory([Segment.of(reply)], reply, Score(random.random(), {"accuracy": 1.0}), text)

    groups = []
    for row in range(PROMPTS):
        prompt_ids = tokens(PROMPT_TOKENS)
        task = Task(row, {}, tokenizer.decode(prompt_ids), prompt_ids, [], "4")
        groups.append((Group(task, [trajectory(prompt_ids) for _ in range(GROUP_SIZE)]), None))
    formatter = SimpleNamespace(encoder=SimpleNamespace(tokenizer=tokenizer), decode_whole=tokenizer.decode)
    return functools.partial(Describer({"": formatter}, lambda version: version, {}).rows, groups)
