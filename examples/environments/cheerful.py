"""A flow through two models: a reward model rates the reply, while a reference says how natural it still is."""

import asyncio
import statistics
from typing import Any


async def play(task: Any, policy: Any, naturalness: float = 0.05) -> dict[str, float]:
    reply = await policy.generate()
    cheer, log_probs = await asyncio.gather(policy.ask("sentiment", reply.text), policy.ask("original", reply))
    fluency = statistics.fmean(log_probs)
    return {"overall": cheer + naturalness * fluency, "cheer": cheer, "fluency": fluency}
