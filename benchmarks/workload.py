"""A training task of a real shape: a long prompt, long-tailed responses, and a reward that a small model can raise.

Each prompt is a passage of Python's language reference, which comes with Python, and asks for a list of its points.
The reward is the share of the response's lines that are list items. It does not depend on the length.
A response's length follows from its prompt and its place in the group, so Baton and a peer do the same work.
"""

import json
import math
import random
import re
import threading
from collections import Counter
from pydoc_data.topics import topics

import yaml

PASSAGE_TOKENS = 480
MEDIAN_TOKENS = 100
MAX_TOKENS = 384
PROMPTS = 2
GROUP_SIZE = 8
REQUEST = "Give the three main points of this text, briefly, as a numbered list."


def reward(completions, **_):
    """TRL and Baton both call this function as it is."""
    responses = [[line for line in completion[0]["content"].splitlines() if line.strip()] for completion in completions]
    return [sum(bool(re.match(r"\s*\d+\. ", line)) for line in lines) / max(len(lines), 1) for lines in responses]


class Lengths:
    """Gives each sample of a prompt its length, from a log-normal distribution."""

    def __init__(self):
        self._asked = Counter()

    def of_next_sample(self, prompt_ids):
        prompt = tuple(prompt_ids)
        sample = self._asked[prompt] % GROUP_SIZE
        self._asked[prompt] += 1
        length = random.Random(f"{prompt}/{sample}").lognormvariate(math.log(MEDIAN_TOKENS), 0.7)
        return min(math.ceil(length), MAX_TOKENS)


class FixedLengthTurn:
    """Baton's environment: one reply, of exactly its given length."""

    def __init__(self):
        self._lengths = Lengths()
        self._lock = threading.Lock()

    async def __call__(self, task, policy):
        with self._lock:
            length = self._lengths.of_next_sample(task.prompt_ids)
        policy._sampling = {**policy._sampling, "ignore_eos": True}  # No real run would want this, so it has no key.
        await policy.generate(max_tokens=length)


def prompts(tokenizer):
    texts = [tokenizer.encode(" ".join(topics[name].split()[:1000])) for name in sorted(topics)]
    passages = [tokenizer.decode(ids[:PASSAGE_TOKENS]) for ids in texts if len(ids) >= PASSAGE_TOKENS]
    random.Random(0).shuffle(passages)
    return [[{"role": "user", "content": f"{passage}\n\n{REQUEST}"}] for passage in passages]


def write_config(folder, setting, tokenizer, steps):
    """A GPU gets eight times as many prompts a step, since it would otherwise stand mostly idle."""
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts(tokenizer)))
    config = {
        "model": setting.model,
        "run_dir": str(folder / "run"),
        "steps": steps,
        "max_staleness": 1,
        "data": {"train": "train.jsonl", "shuffle": False},
        "reward": {"function": f"{__file__}:reward", "workers": 1},
        "environment": {"function": f"{__file__}:FixedLengthTurn"},
        "sampling": {"max_tokens": MAX_TOKENS},
        "batch": {"prompts": PROMPTS if setting.device == "cpu" else 8 * PROMPTS, "group_size": GROUP_SIZE},
        "optimizer": {"learning_rate": 3e-5},
        "rollout": {"engine": "vllm", "max_model_len": 1024},
        "update": {"interrupt": "keep"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"
