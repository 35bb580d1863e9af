"""Episodes on a scripted policy: a simulation of the fleet that answers each prompt with a text of the test's.

It spells each reply letter by letter, so its ids are never those that the tokenizer would choose for that text.
"""

import contextlib
import json
import re
import uuid

from baton import Generation, Span
from baton_launcher.config.run_config import load_config
from baton_trainer.rollouts.inputs import Inputs
from tests.support.runs import write_config


def call(tool, **arguments):
    return f"<tool_call>\n{json.dumps({'name': tool, 'arguments': arguments})}\n</tool_call>"


def in_turns(*replies):
    """A script that gives these replies one after another in each conversation, and then repeats the last."""
    return lambda prompt: replies[min(prompt.count("<|im_start|>assistant"), len(replies)) - 1]


class ScriptedFleet:
    def __init__(self, tokenizer, script, end="<|im_end|>"):
        self.tokenizer, self.script, self.end = tokenizer, script, end
        self.sampled, self.requests = [], []

    def spelled(self, text):
        added = "|".join(map(re.escape, self.tokenizer.get_added_vocab()))
        pieces = re.findall(f"{added}|.", text, re.DOTALL)
        return [token for piece in pieces for token in self.tokenizer.encode(piece, add_special_tokens=False)]

    async def generate(self, prompt_ids, sampling_params, **_):
        whole = self.script(self.tokenizer.decode(prompt_ids))
        stops = [stop for stop in sampling_params.get("stop") or () if stop in whole]
        stop = min(stops, key=whole.index, default="")
        sampled = whole[: whole.index(stop) + len(stop)] if stop else whole + self.end
        token_ids = self.spelled(sampled)
        text = self.tokenizer.decode(token_ids, skip_special_tokens=True).removesuffix(stop)
        span = Span(0, len(token_ids), 0, None, "scripted", False, "structured_outputs" in sampling_params)
        log_probs = [-0.5] * len(token_ids)
        self.requests.append(sampling_params)
        self.sampled.append((list(prompt_ids), token_ids))
        return Generation(uuid.uuid4().hex, token_ids, log_probs, text, "stop", 0, 0, 0, [span], list(prompt_ids))

    def assert_trained_as_sampled(self, trajectories):
        """Every reply is trained once, with its own ids, after exactly the prompt that it was sampled from."""
        trained = []
        for segment in (segment for trajectory in trajectories for segment in trajectory.segments):
            for span in segment.spans:
                assert not span.constrained
                before = segment.prompt_ids + segment.response_ids[: span.start]
                trained.append((before, segment.response_ids[span.start : span.end]))
        assert trained
        assert sorted(trained) == sorted(self.sampled)


@contextlib.asynccontextmanager
async def scripted(folder, model, script, environment, row=None, code="", context=200_000, samples=1, **changes):
    """Yields a fleet whose `play` gives the trajectories of one training group."""
    (folder / "mine.py").write_text(code)
    settings = {"sampling": {"max_tokens": 500}, "batch": {"prompts": 1, "group_size": samples}}
    settings["reward"] = "def score(case): return len(case['response'])"
    path = write_config(
        folder, model, environment=environment, **settings | {"data": {"train": "train.jsonl"}} | changes
    )
    (folder / "train.jsonl").write_text(json.dumps({"prompt": "hello", "answer": "s3cret"} | (row or {})))
    config = load_config(str(path), [])
    async with Inputs.opened(config, config.backend_spec().source_of("policy"), context, training=True) as inputs:
        fleet = ScriptedFleet(inputs.encoder.tokenizer, script)
        [runner] = inputs.environments(config, fleet, {}).values()

        async def play(index=0):
            return (await runner.training_group(config, inputs.train[""][index], 0, 0)).trajectories

        fleet.play, fleet.inputs = play, inputs
        yield fleet
