"""Long episodes: the tokens that the trainer computes for them, and the memory that the loop holds.

The tokens are counted from the plan for 4 ranks and the default budget, so they hold on a GPU. A batch is 4 groups of 8
episodes of 24 turns, with log-normal lengths, whose template drops the reasoning of earlier turns.

The memory is the peak of a new process, in which 256 conversations of 100 turns run at once on a simulated fleet, and
reach 32,000 tokens. Then they become one batch, which is planned for the ranks.
"""

import asyncio
import itertools
import json
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import numpy as np

from baton import Generation, Span
from baton_trainer.algorithms.method import TokenTable
from baton_trainer.backend import packing
from baton_trainer.config import TrainerConfig
from benchmarks.figures import show
from benchmarks.resident import peak_bytes
from tests.support.chat_models import real_template
from tests.support.scripted import scripted

CONTEXT = 32_768
# The median tokens of the prompt, and in each turn of the reasoning, the answer and the observation.
SHAPES = [(500, 100, 30, 100), (1000, 300, 50, 300), (1000, 1000, 100, 300), (8000, 300, 50, 300)]
EPISODES = 256
TURNS = 100
CONVERSATION = f"""
async def play(task, policy):
    chat = policy.chat()
    for turn in range({TURNS}):
        await chat.reply()
        chat.add(f"{{turn}}{{policy.random.randrange(10**4)}}" + " seen there" * 105)
    return 1
"""


def run(setting, folder):
    budget = TrainerConfig().micro_batch_tokens
    for shape in SHAPES:
        batches = [forked_episodes(np.random.default_rng(seed), *shape) for seed in range(setting.rounds)]
        for name, keys in {"": packing.KEYS_PER_TOKEN, ", a hybrid": packing.KEYS_PER_TOKEN_OF_HYBRIDS}.items():
            shares = [repeated_share(sequences, budget, keys) for sequences in batches]
            show(f"tokens computed over distinct ones, {shape}{name}", shares, at_most=1.15)
    for template in ("qwen2_5", "qwen3"):
        command = [sys.executable, "-m", "benchmarks.episodes", setting.model, template]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=3600)
        for name, value in json.loads(done.stdout).items():
            show(f"{template}'s template, {name}", [value])


def forked_episodes(chance, prompt, reasoning, answer, observation):
    def tokens(median):
        return chance.integers(10, 50_000, max(2, int(chance.lognormal(np.log(median), 0.5))))

    sequences = []
    for opening in [chance.integers(10, 50_000, prompt) for _ in range(4)]:
        for _ in range(8):
            history = opening
            for _ in range(24):
                said = tokens(answer)
                sequences.append(packing.TokenSequence.of(history, np.concatenate([tokens(reasoning), said]), (), None))
                history = np.concatenate([history, said, tokens(observation)])
    return sequences


def repeated_share(sequences, budget, keys_per_token):
    def computed(indices):
        own = [sequences[index] for index in indices]
        return sum(map(len, own)) - sum(later.shared_with(earlier) for earlier, later in itertools.pairwise(own))

    plan = packing.plan_packed(sequences, 4, budget, 4096, keys_per_token, CONTEXT)
    return sum(map(computed, itertools.chain(*plan))) / computed(packing.sorted_by_tokens(sequences))


def peak_megabytes():
    return peak_bytes() / 2**20


async def measure_memory(folder, model, template):
    thought = "<think>\n" + " ponder that" * 50 + "\n</think>\n\n" if template == "qwen3" else ""
    options = {"data": {"train": "train.jsonl", "chat_template": real_template(template)}, "samples": EPISODES}
    async with scripted(folder, model, None, {"function": "mine.py:play"}, code=CONVERSATION, **options) as fleet:
        reply = np.array(fleet.tokenizer.encode(thought + "So" + " answer thus" * 48 + "<|im_end|>"))
        all_at_the_end = asyncio.Barrier(EPISODES)
        turns = {}

        async def generate(prompt_ids, session_id, **_):
            """As over gRPC, each id and log-probability is a new object."""
            turns[session_id] = turns.get(session_id, 1) + 1
            if session_id and turns[session_id] == TURNS:
                await all_at_the_end.wait()
            spans = [Span(0, len(reply), 0, None, "simulated", False)]
            log_probs = np.full(len(reply), -0.5).tolist()
            text = fleet.tokenizer.decode(reply, skip_special_tokens=True)
            prompt_ids = np.array(prompt_ids).tolist()
            return Generation(uuid.uuid4().hex, reply.tolist(), log_probs, text, "stop", 0, 0, 0, spans, prompt_ids)

        fleet.generate = generate
        figures = {"MB before": peak_megabytes()}
        trajectories = await fleet.play()
    figures["MB that the episodes add"] = peak_megabytes() - figures["MB before"]
    segments = TokenTable(trajectories).batch.segments
    sequences = [packing.TokenSequence.of(segment.prompt_ids, segment.response_ids, (), None) for segment in segments]
    packing.plan_packed(sequences, 4, 4096, 4096, episode_tokens=CONTEXT)
    figures["MB that they add with their batch"] = peak_megabytes() - figures["MB before"]
    return figures | {"tokens in the longest sequence": max(map(len, sequences)), "sequences": len(sequences)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(asyncio.run(measure_memory(Path(scratch), *sys.argv[1:]))))
