"""What the simulated model writes. Lengths and rewards follow from the prompt and the sample, so all runs get the same.

One token id stands for a block of 16 tokens, which is also the unit of vLLM's KV cache. That keeps a run to seconds.
"""

import math
import random
from dataclasses import dataclass

BLOCK = 16
MAX_RESPONSE_TOKENS = 16_000
GROUP_SIZE = 8
EQUAL_REWARDS = 0.35  # The share of groups that give no gradient.


@dataclass(frozen=True)
class LogNormal:
    """`between` is the sigma of a factor that a prompt's samples share, and `within` that of each one's own."""

    median: float
    between: float = 0.0
    within: float = 0.0

    def draw(self, difficulty: float, chance: random.Random) -> float:
        return self.median * math.exp(self.between * difficulty + self.within * chance.gauss())


@dataclass(frozen=True)
class Turn:
    """A reply, and the wait for a tool and its output that follow. Lengths are in blocks."""

    reply: int
    tool_seconds: float = 0.0
    tool_output: int = 0


@dataclass(frozen=True)
class Episode:
    """All that one sample will do."""

    turns: list[Turn]
    reward: float


@dataclass(frozen=True)
class Traffic:
    """A workload. Lengths are in tokens. A response, with its tools' output, ends at `MAX_RESPONSE_TOKENS`."""

    prompt: int
    reply: LogNormal
    turns: LogNormal = LogNormal(1)
    tool_seconds: LogNormal = LogNormal(0)
    tool_output: LogNormal = LogNormal(0)

    def group(self, seed: int, row: int) -> list[Episode]:
        chance = random.Random(f"{seed}/{row}")
        difficulty = chance.gauss()
        right = 0 if chance.random() < EQUAL_REWARDS else chance.randrange(1, GROUP_SIZE)
        return [Episode(self._turns(difficulty, chance), float(sample < right)) for sample in range(GROUP_SIZE)]

    def _turns(self, difficulty: float, chance: random.Random) -> list[Turn]:
        count = max(round(self.turns.draw(difficulty, chance)), 1)
        left = MAX_RESPONSE_TOKENS // BLOCK
        turns = []
        while True:
            reply = min(math.ceil(self.reply.draw(difficulty, chance) / BLOCK), left)
            output = math.ceil(self.tool_output.draw(difficulty, chance) / BLOCK)
            left -= reply + output
            if left <= 0 or len(turns) + 1 == count:
                return [*turns, Turn(reply)]
            turns.append(Turn(reply, self.tool_seconds.draw(difficulty, chance), output))


WORKLOADS = {
    "maths": Traffic(prompt=256, reply=LogNormal(4000, between=0.5, within=0.35)),
    "tail": Traffic(prompt=256, reply=LogNormal(1500, between=0.85, within=0.7)),
    "agents": Traffic(
        prompt=1536,
        reply=LogNormal(200, within=0.7),
        turns=LogNormal(10, between=0.4, within=0.3),
        tool_seconds=LogNormal(2, within=1.0),
        tool_output=LogNormal(300, within=0.8),
    ),
}
