"""The tokens that the trainer and the replicas both score, and how far apart their scores may be.

A gap is the median, over the tokens, of the distance between two log-probs. So the few tokens at which a mixture
picks another expert do not move it.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from baton.v1 import weights_pb2
from baton_trainer.types import Array, SegmentTokens, TokenBatch

_PROMPT = "Read this and go on:"
_TEXT = """ The river rose for three days, and the people of the town carried their books up the hill. Nobody knew
how long the rain would last. A baker counted 48 loaves and shared them among 16 families, so that each got three.
To solve 2x + 7 = 19, subtract seven from both sides and divide by two, which gives x = 6. In Python, a function
that adds two numbers is written as def add(a, b): return a + b, and a list is sorted with sorted(items). Water boils
at a lower temperature on a mountain, because the air presses on it less. The capital of France is Paris, and the
largest planet is Jupiter. She opened the letter, read it twice, and put it back into her pocket without a word.
If every square is a rectangle, and some rectangles are blue, it does not follow that some squares are blue. The
train leaves at half past nine and reaches the coast before noon. First check the units, then estimate the answer,
and only then do the sum. When the test failed, he looked at the last change and found a missing bracket. Bees
tell each other where the flowers are by dancing. The meeting was moved to Thursday, since two of the guests could
not come earlier. A prime number has exactly two divisors. Thank you for your question; here is a short answer."""
_PROMPT_TOKENS = 8
RESPONSE_TOKENS = 8
ROUTINE_RESPONSES = 8
THOROUGH_RESPONSES = 32

# Two programs may agree bit for bit at the start, and still round differently once the weights have changed.
_LEAST_FLOAT32_NOISE = 0.002
_LEAST_NOISE = 0.01
# On SmolLM2-135M, FP8 gives a gap of 0.15 where bfloat16 gives 0.03.
_QUANTIZED_COARSENESS = 5
# Tokens that are more surprising than this, in nats, have larger rounding errors too.
_ORDINARY_SURPRISE = 5.0


@dataclass(frozen=True)
class FixedTokens:
    """A short prompt, and pieces of one text as its responses. Any first few of them are a sample of the whole."""

    prompt_ids: list[int]
    responses: list[list[int]]

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        token_ids = tokenizer.encode(" ".join(_TEXT.split()), add_special_tokens=False)
        stride = (len(token_ids) - RESPONSE_TOKENS) // THOROUGH_RESPONSES
        responses = []
        for number in range(THOROUGH_RESPONSES):
            start = stride * (number * 13 % THOROUGH_RESPONSES)
            responses.append(token_ids[start : start + RESPONSE_TOKENS])
        return cls(tokenizer.encode(_PROMPT)[:_PROMPT_TOKENS], responses)

    def for_trainer(self, count: int) -> TokenBatch:
        prompt = np.array(self.prompt_ids, np.int32)
        return TokenBatch([SegmentTokens(prompt, np.array(ids, np.int32)) for ids in self.responses[:count]])

    def for_replicas(self, count: int) -> weights_pb2.ScoreRequest:
        request = weights_pb2.ScoreRequest(prompt_ids=self.prompt_ids)
        for token_ids in self.responses[:count]:
            request.responses.add(token_ids=token_ids)
        return request


@dataclass(frozen=True)
class Reading:
    """How one replica's scores compare with the trainer's, on the same weights."""

    replica: str
    version: int
    step: int
    is_quarantined: bool
    is_float32: bool
    coarseness: float  # How many times more noise the replica has than one that does not quantize.
    gap: float
    surprise: float  # The mean negative log-prob of the tokens, by the trainer.

    @classmethod
    def of(cls, scores: weights_pb2.Scores, trainer: Array) -> Self:
        trainer = trainer[: len(scores.log_probs)]
        distances = np.abs(np.array(scores.log_probs) - trainer)
        distances[np.isnan(distances)] = math.inf
        return cls(
            replica=scores.status.id,
            version=scores.status.version,
            step=scores.status.global_steps,
            is_quarantined=bool(scores.status.quarantine),
            is_float32=scores.dtype == "float32",
            coarseness=_QUANTIZED_COARSENESS if scores.status.quantization else 1,
            gap=float(np.median(distances)),
            surprise=float(-trainer.mean()),
        )

    @property
    def comparable_gap(self) -> float:
        """The gap on a scale that holds for all replicas, since a fleet may have some that quantize."""
        return self.gap / self.coarseness


@dataclass(frozen=True)
class Noise:
    """A healthy replica's `comparable_gap`, and how surprising the tokens were when it was measured."""

    gap: float
    surprise: float

    def allowed_gap(self, reading: Reading, tolerance: float) -> float:
        """Training makes a model surer of itself, and the errors grow with the log-probs' size."""
        least = _LEAST_FLOAT32_NOISE if reading.is_float32 else _LEAST_NOISE
        growth = max(reading.surprise / max(self.surprise, 1.0), 1.0)
        return tolerance * max(self.gap, least) * reading.coarseness * growth


def allowed_first_gap(reading: Reading, max_logprob_gap: float | None) -> float:
    """Returns the largest gap that can be called noise."""
    if max_logprob_gap is None:
        return math.inf
    return max_logprob_gap * max(reading.surprise / _ORDINARY_SURPRISE, 1.0)
