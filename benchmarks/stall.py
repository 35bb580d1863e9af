"""The longest gap between two tokens of any stream, around one update.

The baseline stops the world, on the same engine and transport. Its load and its second prefill are timed too: `abort`
cannot do without those. On the slow link, the publisher is held to a tenth of the speed that it just reached.
"""

import asyncio
import itertools
import time
from collections import defaultdict

from benchmarks.figures import compare, show
from benchmarks.streams import advance, updater

SLOWER = 10


async def longest_gap(fleet, update):
    async with fleet.streams() as streams:
        began = time.perf_counter()
        await update(streams)
        await advance(streams, 3)
    pairs = itertools.chain.from_iterable(itertools.pairwise(stream.arrivals) for stream in streams)
    return max(later - earlier for earlier, later in pairs if later > began)


async def measure(fleet, found):
    """One round. The order lets most measurements find their prompts in the prefix cache."""

    async def stop_the_world(streams):
        outcome = await fleet.stop_the_world(streams)
        resumed_at = time.perf_counter()
        await advance(streams, 1)
        found["transfer"].append(outcome.stage_seconds)
        found["load"].append(outcome.pause_seconds)
        found["load and second prefill"].append(outcome.pause_seconds + time.perf_counter() - resumed_at)

    def in_the_background(interrupt, slower):
        return lambda _: fleet.update(interrupt, slower * found["transfer"][-1])

    found["stop the world"].append(await longest_gap(fleet, stop_the_world))
    for interrupt in ("abort", "keep"):
        found[interrupt].append(await longest_gap(fleet, in_the_background(interrupt, 0)))
        found[f"{interrupt} on a slow link"].append(await longest_gap(fleet, in_the_background(interrupt, SLOWER)))


def run(setting, folder):
    found = defaultdict(list)
    with updater(setting, folder) as fleet:
        for _ in range(setting.rounds):
            asyncio.run(measure(fleet, found))
    for part in ("transfer", "load"):
        show(f"seconds, {part} alone", found[part])
    compare("seconds", found, "keep", "stop the world", at_most=0.2)
    compare("seconds", found, "abort", "stop the world", at_most=1)
    compare("seconds", found, "abort", "load and second prefill", at_most=1.2)
    for interrupt in ("keep", "abort"):
        compare("seconds", found, f"{interrupt} on a slow link", interrupt)
